"""What can go wrong. Each fault lasts a few seconds, and mends itself."""

import signal
import time
from random import Random

from benchmarks.harness import wait_while_moving
from benchmarks.soak.stage import Stage

# Longer than a lease lasts.
_PAST_A_LEASE = 12
# Handlers that are idle for this long have stalled. It is well below the 50 s after which MariaDB ends a lock wait.
_STALL = 15
# Changes that pass a long transaction. On PostgreSQL the relay moves the start of its polls once in 1,000 ids.
_OVERTAKERS = 1200


def _working(stage: Stage, chance: Random, role: str) -> str:
    """The process of this role that holds the lease, else any."""
    pid = stage.query(
        "SELECT pid FROM flu_django_workerrecord JOIN flu_django_leaserecord ON holder = id "
        f"WHERE role = '{'relay' if role == 'relay' else 'consumer'}' AND expires_at > now()",
        of_replica=role == "replicate",
    )
    anyone = chance.choice(stage.named(role))
    return next((name for name in stage.named(role) if stage.running[name][0].pid == pid), anyone)


def _workers(stage: Stage, chance: Random) -> list[str]:
    """One of the replica's, and one of the source's."""
    of_source = chance.choice([role for role in ("relay", "consume") if stage.named(role)])
    return [_working(stage, chance, role) for role in ("replicate", of_source)]


def _events_flow(stage: Stage, patience: float) -> bool:
    """Waits until a change that is made from now on has been handled. False once the handlers are idle for too long."""
    newest = stage.query("SELECT max(id) FROM app_entry")
    handled = f"SELECT 1 FROM app_entry WHERE id > {newest} GROUP BY stamp HAVING count(DISTINCT kind) = 2 LIMIT 1"
    return wait_while_moving(lambda: stage.query(handled), lambda: stage.count("handled"), patience, step=0.5)


def kill_writer(stage: Stage, chance: Random) -> None:
    stage.start(*stage.end(chance.choice(stage.named("write")), signal.SIGKILL))


def kill_relay(stage: Stage, chance: Random) -> None:
    stage.start(*stage.end(_working(stage, chance, "relay"), signal.SIGKILL))


def kill_consumer(stage: Stage, chance: Random) -> None:
    for role in ("replicate", "consume"):
        stage.start(*stage.end(_working(stage, chance, role), signal.SIGKILL))


def redeploy_worker(stage: Stage, chance: Random) -> None:
    for name in _workers(stage, chance):
        stage.start(*stage.end(name, signal.SIGTERM))


def freeze_worker(stage: Stage, chance: Random) -> None:
    for name in (names := _workers(stage, chance)):
        stage.send_signal(name, signal.SIGSTOP)
    time.sleep(_PAST_A_LEASE)
    for name in names:
        stage.send_signal(name, signal.SIGCONT)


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
    for database in (stage.replica_database, stage.database):  # In turn, so that each is at work when it crashes.
        database.crash()
        time.sleep(chance.uniform(0, 2))
        database.start()


def hold_transaction_open(stage: Stage, chance: Random) -> None:
    assert _events_flow(stage, patience=300), "the handlers did not recover from the faults before"
    stage.wait_for_output(name := stage.start("linger"), "The transaction is open.")
    flowing, until, enough = True, time.monotonic() + _PAST_A_LEASE, stage.count("committed") + _OVERTAKERS
    while flowing and (time.monotonic() < until or stage.count("committed") < enough):
        flowing = _events_flow(stage, _STALL)
    # Twice more, since a standby that takes over from a stuck relay sends one batch before it is stuck too.
    if not (flowing and _events_flow(stage, _STALL) and _events_flow(stage, _STALL)):
        stage.stalled += 1
        # Equal counts mean that it was the writers who waited.
        print(f"Stalled: {stage.count('committed'):,} committed, {stage.count('handled'):,} handled")
    stage.send_signal(name, signal.SIGTERM)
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
    kill_relay,
    kill_consumer,
    crash_database,
    cut_links,
    hang_broker_links,
    raise_memory_alarm,
    kill_node,
    redeploy_worker,
    freeze_worker,
    hang_database_link,
    hold_transaction_open,
]
