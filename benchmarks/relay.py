"""The relay beside bare py-amqp, its latency and idle load, and its cost under a large backlog."""

import contextlib
import random
import signal
import statistics
import time
from collections.abc import Iterator
from typing import Any

import amqp
import kombu
import psycopg
from django.conf import settings
from django.core.management import call_command
from django.db import connection
from django.db.backends.signals import connection_created

import flu_django as flu
from benchmarks import harness
from benchmarks.memory import memory_mb
from benchmarks.servers import BROKER_URL, POSTGRESQL_URL
from flu_django.broker.publisher import WINDOW_EVENTS
from flu_django.conf import get_settings
from flu_django.delivery.sender import Sender
from flu_django.models import OutboxEvent
from flu_django.workers.registry import list_workers
from testproject.shop.models import Product

TABLE = "flu_django_outboxevent"
COPY = """
INSERT INTO flu_django_outboxevent (event_id, routing_key, key, body, size)
SELECT event_id, routing_key, 'product:' || n, body, size FROM flu_django_outboxevent, generate_series(2, %s) AS n
"""


def run_relay(count_queries: bool = False) -> int:
    queries = []
    if count_queries:
        count = lambda execute, *arguments: (queries.append(time.monotonic()), execute(*arguments))[1]  # noqa: E731
        connection_created.connect(lambda connection, **_: connection.execute_wrappers.append(count), weak=False)
    call_command("flu", "relay", verbosity=0)
    return sum(queries[-1] - 5 < moment <= queries[-1] - 1 for moment in queries) // 4


@contextlib.contextmanager
def relay(count_queries: bool = False) -> Iterator[Any]:
    with harness.child(run_relay, count_queries, DELIVERY="outbox") as started:
        yield started


def fill(count: int, text: str = "", dead: int = 0) -> bytes:
    """Copies of one real event, after `dead` that have been deleted. Returns its body."""
    with connection.cursor() as cursor:
        cursor.execute(f"TRUNCATE {TABLE}")
        if text:
            flu.publish("large", {"text": text})
        else:
            Product.objects.create(name="Espresso beans", price="9.50")
        if dead:
            cursor.execute(COPY, [dead + 1])
            cursor.execute(f"DELETE FROM {TABLE} WHERE id < (SELECT max(id) FROM {TABLE})")
        cursor.execute(COPY, [count])
        cursor.execute(f"ANALYZE {TABLE}")
        cursor.execute("CHECKPOINT")  # Or the disk would still be busy with these rows while the relay is timed.
    return bytes(OutboxEvent.objects.values_list("body", flat=True).first())


def publish_bare(count: int, size: int) -> None:
    """py-amqp with pipelined confirms, in windows as large as ours, with no database."""
    with kombu.Connection(BROKER_URL) as broker:
        channel, confirmed = broker.channel(), [0]
        channel.confirm_select()
        channel.events["basic_ack"].add(lambda tag, multiple: confirmed.append(max(tag, confirmed.pop())))
        for number in range(1, count + 1):
            message = amqp.Message(b"x" * size, content_type="application/json", delivery_mode=2, message_id="0" * 36)
            channel.basic_publish(message, settings.FLU["EXCHANGE"], "new.shop.entity_change.create product")
            while number % WINDOW_EVENTS == 0 and confirmed[0] < number:
                broker.drain_events()


@contextlib.contextmanager
def old_snapshot() -> Iterator[None]:
    """While it is open, PostgreSQL keeps every row that is deleted."""
    with psycopg.connect(f"{POSTGRESQL_URL}/{connection.settings_dict['NAME']}") as other:
        other.execute("SET TRANSACTION ISOLATION LEVEL REPEATABLE READ")
        other.execute("SELECT 1")
        yield


def rates(sink: harness.Sink, count: int, dead: int, rounds: int) -> dict[str, list[float]]:
    """The relay's, and its ratios. In two series, so that the dead rows weigh on no round with py-amqp."""
    size = len(fill(1))

    def rate_of(sending: contextlib.AbstractContextManager[object]) -> float:
        with sending:
            rate = sink.rate(count)
        sink.expect(count)
        return rate

    def ours(dead: int = 0) -> float:
        with old_snapshot() if dead else contextlib.nullcontext():
            fill(count, dead=dead)
            return rate_of(relay())

    def bare() -> float:
        return rate_of(harness.child(publish_bare, count, size))

    first = harness.paired({"relay": ours, "bare": bare}, 4 * rounds)  # They are close, and these rounds are short.
    second = harness.paired({"usual": ours, "dead": lambda: ours(dead)}, rounds)
    return {
        "relay": first["relay"],
        "over bare": harness.ratios(first["relay"], first["bare"]),
        "past dead rows": harness.ratios(second["dead"], second["usual"]),
    }


def idle_share_of_a_core(sink: harness.Sink, dead: int, seconds: float) -> float:
    """How much of the time the database is running an idle relay's statements."""

    def busy_seconds() -> float:
        with connection.cursor() as cursor:
            cursor.execute("SELECT active_time / 1000 FROM pg_stat_database WHERE datname = current_database()")
            return cursor.fetchone()[0]

    with old_snapshot():
        fill(1, dead=dead)
        with relay():
            sink.expect(1)
            busy_seconds()  # This session reports the time of its own last statements only now.
            time.sleep(5)
            before = busy_seconds()
            time.sleep(seconds)
            return (busy_seconds() - before) / seconds


def latency_and_idle_load(sink: harness.Sink) -> tuple[list[float], int]:
    fill(1)
    chance, latencies = random.Random(1), []
    with relay(count_queries=True) as started:
        sink.expect(1)
        with kombu.Consumer(sink.queue.channel, [sink.queue], no_ack=True, on_message=lambda message: None) as consumer:
            for _ in range(200):
                time.sleep(chance.uniform(0.03, 0.06))
                Product.objects.create(name="Espresso beans", price="9.50")
                latencies.append(1000 * harness.timed(consumer.connection.drain_events))
        time.sleep(6)
        started.terminate()
        return latencies, int(started.communicate()[0])


def takeover_seconds(sink: harness.Sink, number: signal.Signals) -> float:
    """From the signal to the active relay until the standby has delivered an event."""
    with relay() as first:
        fill(1)
        sink.expect(1)
        with relay() as second:
            harness.wait_for(lambda: any(worker.pid == second.pid for worker in list_workers()))
            started = time.perf_counter()
            first.send_signal(number)
            harness.wait_for(lambda: first.poll() is not None or all(each.pid != first.pid for each in list_workers()))
            fill(1)
            sink.expect(1)
            return time.perf_counter() - started


def batch_milliseconds(sink: harness.Sink, backlog: int) -> float:
    fill(backlog)
    sender = Sender("default", get_settings())
    with contextlib.closing(sender.publisher):
        batches = [harness.timed(sender.send_next) for _ in range(20)]
    sink.expect(20 * WINDOW_EVENTS)
    return 1000 * statistics.median(batches)


def memory(sink: harness.Sink, count: int, text: str = "") -> str:
    """After the first tenth of the events, and after all."""
    fill(count, text)
    arrived, readings = [0], []

    def reached(goal: int) -> bool:
        arrived[0] += sink.queue.purge()
        return arrived[0] >= goal

    with relay() as started:
        for goal in (count // 10, count):
            harness.wait_for(lambda goal=goal: reached(goal), step=0.2)
            readings.append(memory_mb(started.pid, peak=True))
    return "{:.0f} MB, then {:.0f} MB".format(*readings)


def measure(quick: bool) -> dict[str, str]:
    large = 100_000 if quick else 1_000_000
    with harness.flu_settings(DELIVERY="outbox"), harness.Sink() as sink:
        rate = rates(sink, 30_000, large, 3 if quick else 5)
        latencies, queries = latency_and_idle_load(sink)
        few, many = (batch_milliseconds(sink, backlog) for backlog in (20_000, large))
        text = random.Random(1).randbytes(4 * 1024 * 1024 - 500).hex()
        rows = [
            ["Events a second", harness.summary(rate["relay"], 0)],
            ["Over bare py-amqp with pipelined confirms", harness.summary(rate["over bare"])],
            ["Commit to consumer when idle, ms", harness.summary(latencies, 1)],
            ["Queries a second when idle", queries],
            [f"Rate past {large:,} dead rows, over the usual", harness.summary(rate["past dead rows"])],
            [
                "The database's busy time for an idle relay: usually, and with those rows",
                ", ".join(f"{idle_share_of_a_core(sink, dead, 10 if quick else 60):.1%}" for dead in (0, large)),
            ],
            ["A standby's takeover after SIGTERM, s", f"{takeover_seconds(sink, signal.SIGTERM):.1f}"],
            ["A standby's takeover after SIGKILL, s", f"{takeover_seconds(sink, signal.SIGKILL):.1f}"],
            [f"A batch's time with {large:,} rows waiting, over that with 20,000", f"{many / few:.2f}"],
            [f"Peak memory after a tenth of {large:,} events, and after all", memory(sink, large)],
            ["The same for 100 events of 8 MiB", memory(sink, 100, text)],
        ]
    return {"relay": harness.table(["Relay", ""], rows)}
