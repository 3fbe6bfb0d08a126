"""What can go wrong. Each fault lasts a few seconds, and mends itself."""

import signal
import time
from random import Random

from benchmarks.harness import wait_for, wait_while_moving
from benchmarks.soak.stage import Stage

# Longer than a lease lasts.
_PAST_A_LEASE = 12
# Handlers that are idle for this long have stalled. It is well below the 50 s after which MariaDB ends a lock wait.
_STALL = 15
# Changes that pass a long transaction. On PostgreSQL the sender moves the start of its polls once in 1,000 ids.
_OVERTAKERS = 1200
# For what the product does by itself within seconds, on a machine that may be very busy.
_PATIENCE = 120


def _working(stage: Stage, chance: Random, role: str) -> str:
    """The process of this role that holds the lease, else any."""
    anyone = chance.choice(stage.named(role))
    return stage.lease_holder(role) or anyone


def _consumers(stage: Stage, chance: Random) -> list[str]:
    """One of the replica's, and one of the source's."""
    return [_working(stage, chance, role) for role in ("replicate", "consume")]


def sender(stage: Stage) -> str:
    """The process that holds the lease on the outbox: a relay, or else a writer or a consumer."""
    deadline = time.monotonic() + _PATIENCE
    while not (name := stage.sender()):
        assert time.monotonic() < deadline, "no process has taken the lease on the outbox"
        time.sleep(0.2)
    print(f"The sender is {name}.")
    return name


def await_commit(stage: Stage, writer: str = "%") -> None:
    count = f"SELECT count(*) FROM app_entry WHERE kind = 'committed' AND process LIKE '{writer}'"
    before = stage.query(count)
    wait_for(lambda: stage.query(count) > before, _PATIENCE, step=0.1)


def _events_flow(stage: Stage, patience: float) -> bool:
    """Waits until a change that is made from now on has been handled. False once the handlers are idle for too long."""
    newest = stage.query("SELECT max(id) FROM app_entry")
    handled = f"SELECT 1 FROM app_entry WHERE id > {newest} GROUP BY stamp HAVING count(DISTINCT kind) = 2 LIMIT 1"
    return wait_while_moving(lambda: stage.query(handled), lambda: stage.count("handled"), patience, step=0.5)


def _end_writer(stage: Stage, chance: Random, number: signal.Signals) -> None:
    """On RabbitMQ, it dies with events that it has committed, and that nobody can have sent."""
    name = chance.choice(stage.named("write"))
    for link in stage.links:
        link.hang()
    await_commit(stage, name)
    stage.start(*stage.end(name, number))
    for link in stage.links:
        link.heal()


def kill_writer(stage: Stage, chance: Random) -> None:
    _end_writer(stage, chance, signal.SIGKILL)


def terminate_writer(stage: Stage, chance: Random) -> None:
    _end_writer(stage, chance, signal.SIGTERM)


def freeze_writer(stage: Stage, chance: Random) -> None:
    """It may be in a transaction, and hold rows that the other writers want."""
    stage.send_signal(name := chance.choice(stage.named("write")), signal.SIGSTOP)
    time.sleep(chance.uniform(2, _PAST_A_LEASE))
    stage.send_signal(name, signal.SIGCONT)


def kill_sender(stage: Stage, chance: Random) -> None:
    stage.start(*stage.end(sender(stage), signal.SIGKILL))


def freeze_sender(stage: Stage, chance: Random) -> None:
    """It wakes up once its lease has run out, and another process has sent what waited."""
    stage.send_signal(name := sender(stage), signal.SIGSTOP)
    wait_for(lambda: stage.sender() != name, _PATIENCE, step=0.2)
    stage.wait_until_sent()
    stage.send_signal(name, signal.SIGCONT)


def kill_consumers(stage: Stage, chance: Random) -> None:
    for name in _consumers(stage, chance):
        stage.start(*stage.end(name, signal.SIGKILL))


def freeze_consumers(stage: Stage, chance: Random) -> None:
    for name in (names := _consumers(stage, chance)):
        stage.send_signal(name, signal.SIGSTOP)
    time.sleep(_PAST_A_LEASE)
    for name in names:
        stage.send_signal(name, signal.SIGCONT)


def redeploy(stage: Stage, chance: Random) -> None:
    """The sender and the working consumers end in order."""
    for name in dict.fromkeys([sender(stage), *_consumers(stage, chance)]):
        stage.start(*stage.end(name, signal.SIGINT if name in stage.named("write") else signal.SIGTERM))


def lose_exchange(stage: Stage, chance: Random) -> None:
    """The product must bind its queues again and report the gap. The soak then does what `flu status` says."""
    bindings, safe = stage.bindings(), stage.committed_ids()
    assert {queue for queue, _ in bindings} == {"work", "replica"}, bindings
    stage.wait_until_sent()
    stage.delete_exchange()
    await_commit(stage)  # So that the checker's queue, at least, is sure to miss something.
    stage.wait_until_sent()
    wait_for(stage.bind_own_queue, _PATIENCE, step=0.2)
    wait_for(lambda: stage.bindings() == bindings, _PATIENCE, step=1)
    stage.gaps |= stage.committed_ids() - safe

    deadline = time.monotonic() + _PATIENCE
    while not (advice := stage.problems().get("routing_lost")):
        assert time.monotonic() < deadline, "the exchange was lost, and flu status does not say so"
    stage.replay_as_advised(advice)
    assert "routing_lost" not in stage.problems(), "flu status still reports the gap after the replay that it advised"


def cut_links(stage: Stage, chance: Random) -> None:
    for link in (stage.replica_link, *stage.links, stage.database_link):
        link.cut()
        time.sleep(chance.uniform(0, 0.5))


def hang_broker_links(stage: Stage, chance: Random) -> None:
    links = chance.sample(stage.links, chance.randint(1, len(stage.links)))
    for link in links:
        link.hang()
    time.sleep(chance.uniform(3, 7))
    for link in links:
        link.heal()


def hang_database_link(stage: Stage, chance: Random) -> None:
    for link in (links := (stage.replica_link, stage.database_link)):
        link.hang()
    time.sleep(chance.uniform(2, _PAST_A_LEASE))
    for link in links:
        link.heal()


def crash_database(stage: Stage, chance: Random) -> None:
    # In turn, so that each is at work when it crashes.
    for database in dict.fromkeys([stage.replica_database, stage.database]):
        database.crash()
        time.sleep(chance.uniform(0, 2))
        database.start()


def hold_transaction_open(stage: Stage, chance: Random) -> None:
    assert _events_flow(stage, patience=300), "the handlers did not recover from the faults before"
    stage.wait_for_output(name := stage.start("linger"), "The transaction is open.")
    flowing, until, enough = True, time.monotonic() + _PAST_A_LEASE, stage.count("committed") + _OVERTAKERS
    while flowing and (time.monotonic() < until or stage.count("committed") < enough):
        flowing = _events_flow(stage, _STALL)
    # Once more for each, since a process that takes over from a stuck sender sends one batch before it is stuck too.
    if not (flowing and all(_events_flow(stage, _STALL) for _ in stage.possible_senders())):
        stage.stalled += 1
        # Equal counts mean that it was the writers who waited.
        print(f"Stalled: {stage.count('committed'):,} committed, {stage.count('handled'):,} handled")
    stage.send_signal(name, signal.SIGINT)
    stage.finish(name)


def raise_memory_alarm(stage: Stage, chance: Random) -> None:
    node = chance.choice(stage.nodes)
    node.control("set_vm_memory_high_watermark", "0.0001")
    time.sleep(chance.uniform(2, 5))
    node.control("set_vm_memory_high_watermark", "0.4")


def kill_node(stage: Stage, chance: Random) -> None:
    (node := chance.choice(stage.nodes)).kill()
    time.sleep(chance.uniform(2, 5))
    node.start()
    stage.require_one_cluster(node)


ALL = [
    kill_writer,
    terminate_writer,
    kill_sender,
    freeze_sender,
    kill_consumers,
    freeze_consumers,
    redeploy,
    lose_exchange,
    crash_database,
    cut_links,
    hang_broker_links,
    raise_memory_alarm,
    kill_node,
    hang_database_link,
    hold_transaction_open,
]
_OF_RABBITMQ = lose_exchange, hang_broker_links, raise_memory_alarm, kill_node
WITHOUT_BROKER = [*(kind for kind in ALL if kind not in _OF_RABBITMQ), freeze_writer]
