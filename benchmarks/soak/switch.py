"""The two ways from the database broker to RabbitMQ. Both begin with a backlog, so that there is something to pass."""

import signal
from random import Random

from benchmarks.harness import wait_for
from benchmarks.soak.faults import await_commit, sender
from benchmarks.soak.stage import Stage


def switch_while_running(stage: Stage, chance: Random) -> None:
    """A relay that is set to RabbitMQ sends for everybody, while the other processes are restarted one by one."""
    _leave_backlog(stage)
    relays = [stage.end(name, signal.SIGTERM) for name in stage.named("relay")]
    _set_broker(stage)
    started = [stage.start(*role) for role in relays or [["relay"]]]
    wait_for(lambda: stage.lease_holder("relay"), step=0.2)
    stage.note_backlog()
    for name in (*stage.named("consume"), *stage.named("replicate")):
        stage.start(*stage.end(name, signal.SIGTERM))
    for name in stage.named("write"):
        stage.start(*stage.end(name, signal.SIGINT))
    if not relays:
        stage.wait_until_sent()
        stage.end(started[0], signal.SIGTERM)


def switch_by_restart(stage: Stage, chance: Random) -> None:
    """Every process is killed. The writers come back first, so that new events are in RabbitMQ before old ones move."""
    _leave_backlog(stage)
    roles = [stage.end(sender(stage), signal.SIGKILL)]
    await_commit(stage)  # Its lease keeps this one in the outbox.
    roles += [stage.end(name, signal.SIGKILL) for name in list(stage.running)]
    stage.note_backlog()
    _set_broker(stage)
    for role in roles:
        if role[0] == "write":
            stage.start(*role)
    await_commit(stage)
    for role in roles:
        if role[0] != "write":
            stage.start(*role)


def _leave_backlog(stage: Stage) -> None:
    """Nobody takes the queues over until the leases of their killed consumers have run out."""
    for role in ("replicate", "consume"):
        if name := stage.lease_holder(role):
            stage.start(*stage.end(name, signal.SIGKILL))
    await_commit(stage)
    stage.wait_until_sent()


def _set_broker(stage: Stage) -> None:
    stage.has_broker = True
    stage.finish(stage.start("declare-replica"))  # A sender declares only its own project's queues.


SWITCHES = {"rolling": switch_while_running, "restart": switch_by_restart}
