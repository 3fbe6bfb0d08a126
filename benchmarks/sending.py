"""The application's own processes as senders, on default settings: latency, hand-overs, connections and idle load."""

import contextlib
import multiprocessing
import random
import signal
import sys
import threading
import time
from collections.abc import Iterator
from typing import Any

import kombu
from django.db import connection

from benchmarks import harness
from flu_django.delivery import lease
from flu_django.delivery.process import stop_sending
from testproject.shop.models import Product

WORKERS = 16


def create() -> None:
    Product.objects.create(name="Espresso beans", price="9.50")


def hold_the_lease() -> None:
    signal.signal(signal.SIGTERM, lambda *_: sys.exit())
    create()
    time.sleep(3600)


@contextlib.contextmanager
def another_sender(sink: harness.Sink) -> Iterator[Any]:
    stop_sending()
    with harness.child(hold_the_lease) as started:
        sink.expect(1)
        yield started


def latencies(sink: harness.Sink, count: int) -> list[float]:
    """From the return of a commit until a consumer has its event, in ms."""
    chance, found = random.Random(1), []
    with kombu.Consumer(sink.queue.channel, [sink.queue], no_ack=True, on_message=lambda message: None) as consumer:
        for _ in range(count):
            time.sleep(chance.uniform(0.03, 0.06))
            create()
            found.append(1000 * harness.timed(consumer.connection.drain_events))
    return found


def takeover_seconds(sink: harness.Sink, number: signal.Signals) -> float:
    """From the end of the sending process until an event that another commits just then has arrived."""
    with another_sender(sink) as sender:
        create()
        sink.expect(1)
        sender.send_signal(number)
        harness.wait_for(lambda: sender.poll() is not None or not lease.is_any_held("default"), step=0.001)
        return harness.timed(lambda: (create(), sink.expect(1)))


def ask(sql: str) -> Any:
    with connection.cursor() as cursor:
        cursor.execute(sql)
        return cursor.fetchone()[0]


def count_others() -> int:
    others = "datname = current_database() AND pid <> pg_backend_pid() AND backend_type = 'client backend'"
    return ask(f"SELECT count(*) FROM pg_stat_activity WHERE {others}")


def keep_workers_busy(seconds: float) -> int:
    """Returns how many events they made."""
    forking = multiprocessing.get_context("fork")
    ready, made = forking.Barrier(WORKERS), forking.Value("i")

    def work() -> None:
        connection.ensure_connection()
        ready.wait()
        until = time.monotonic() + seconds
        while time.monotonic() < until:
            create()
            with made.get_lock():
                made.value += 1

    workers = [forking.Process(target=work) for _ in range(WORKERS)]
    for step in ("start", "join"):
        for worker in workers:
            getattr(worker, step)()
    return made.value


def added_connections(sink: harness.Sink, seconds: float, **keys: object) -> int:
    """The most that were seen at once, beyond the workers' own, while those were busy."""
    stop_sending()
    harness.wait_for(lambda: not count_others())
    with harness.child(keep_workers_busy, seconds, **keys) as started:
        harness.wait_for(lambda: count_others() >= WORKERS)
        most, until = 0, time.monotonic() + seconds - 1
        while time.monotonic() < until:
            most = max(most, count_others())
            time.sleep(0.005)
        sink.expect(int(started.communicate()[0]))
    return most - WORKERS


def seconds_until_silent(sink: harness.Sink) -> float:
    """From the last event until the process has no thread of ours, and so no connection and no query."""
    create()
    sink.expect(1)
    return harness.timed(lambda: harness.wait_for(lambda: threading.active_count() == 1 and not count_others()))


def measure(quick: bool) -> dict[str, str]:
    count, seconds = (50, 4) if quick else (200, 12)
    with harness.Sink() as sink:
        own = latencies(sink, count)
        with another_sender(sink):
            others = latencies(sink, count)
        takeovers = {
            number: max(takeover_seconds(sink, number) for _ in range(3)) for number in (signal.SIGTERM, signal.SIGKILL)
        }
        added = [added_connections(sink, seconds, HISTORY_DAYS=days) for days in (0, 30)]
        rows = [
            ["Commit to consumer, in the process that sends, ms", harness.summary(own, 1)],
            ["The same in another process, ms", harness.summary(others, 1)],
            ["Takeover after an orderly exit, s", f"{takeovers[signal.SIGTERM]:.1f}"],
            ["Takeover after SIGKILL, s", f"{takeovers[signal.SIGKILL]:.1f}"],
            [
                f"Connections that {WORKERS} busy workers add, without the history and with it",
                "{} and {}".format(*added),
            ],
            ["From the last event until the last query, s", f"{seconds_until_silent(sink):.0f}"],
        ]
    return {"sending": harness.table(["By default", ""], rows)}
