"""The processes that write: what goes into a transaction, and how it ends."""

import contextlib
import signal
import threading
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from random import Random

from django.db import Error, connection, transaction

import flu_django as flu
from benchmarks.soak.app.memos import write_memo
from benchmarks.soak.app.models import Counter, Tag
from benchmarks.soak.app.writes import change_links, raise_counters

# From 1, since MariaDB takes a key of 0 as a request for the next one.
_COUNTERS = range(1, 201)
# Few links, so that writers often meet on one.
_OWNERS, _TAGS = range(1, 4), range(1, 5)
# Left to the long transaction. The idle rows before it keep the others from waiting for it: to update 40 rows of a
# small table, MariaDB scans and locks them all.
LONE_COUNTER = 5000


def create_rows() -> None:
    Tag.objects.bulk_create(Tag(pk=pk) for pk in _TAGS)
    with flu.muted():
        Counter.objects.bulk_create(Counter(pk=pk) for pk in range(_COUNTERS.start, LONE_COUNTER + 1))
    if connection.vendor == "mysql":  # After an early crash it would take the table for empty, and scan it.
        with connection.cursor() as cursor:
            cursor.execute(f"ANALYZE TABLE {Counter._meta.db_table}")


def write(name: str, rate: float) -> None:
    """About `rate` changes a second. SIGINT ends it in order, and SIGTERM at once, as it does any script."""
    chance, stopping = Random(name), _sigint()
    print("Writing.", flush=True)
    while not stopping.is_set():
        plan = _plan_counters if chance.random() < 0.25 else _plan_links
        steps, last_step, size = plan(name, chance)
        try:
            with flu.scope(), transaction.atomic():
                for step in steps:
                    step()
                write_memo(name, chance.choice(_TAGS), chance)
                with contextlib.suppress(InterruptedError), transaction.atomic():
                    last_step()
                    if chance.random() < 0.5:
                        raise InterruptedError
                transaction.set_rollback(chance.random() < 0.1)
        except Error:
            connection.close()
            stopping.wait(0.2)
        stopping.wait(size / rate)


def linger(name: str) -> None:
    """Keeps a change uncommitted until SIGINT. Another connection changes the same row the moment it commits."""
    chance, stopping = Random(name), _sigint()

    def follow() -> None:
        with transaction.atomic():
            raise_counters([LONE_COUNTER], name, chance)

    with ThreadPoolExecutor() as pool:
        with transaction.atomic():
            raise_counters([LONE_COUNTER], name, chance)
            print("The transaction is open.", flush=True)
            stopping.wait()
            follower = pool.submit(follow)
            time.sleep(0.5)  # For it to queue up behind the row's lock.
        follower.result()


# A transaction's steps, one more for a savepoint that changes the same thing again, and about how many changes.
_Plan = tuple[list[Callable[[], None]], Callable[[], None], int]


def _plan_counters(name: str, chance: Random) -> _Plan:
    counters = sorted(chance.sample(_COUNTERS, chance.choice([1, 5, 20, 40])))
    step = partial(raise_counters, process=name, chance=chance)
    return [partial(step, counters)], partial(step, counters[:1]), len(counters)


def _plan_links(name: str, chance: Random) -> _Plan:
    owners = sorted(chance.sample(_OWNERS, chance.randint(1, len(_OWNERS))))
    steps = [
        partial(change_links, owner, sorted(chance.sample(_TAGS, chance.choice([1, 1, 2]))), name, chance)
        for owner in owners
    ]
    return steps, steps[-1], len(owners)


def _sigint() -> threading.Event:
    received = threading.Event()
    signal.signal(signal.SIGINT, lambda *_: received.set())
    return received
