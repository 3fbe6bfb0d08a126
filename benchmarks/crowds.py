"""A consumer with a long line behind one failing key, and one with many queues."""

import contextlib
import os
import time
from collections.abc import Iterator, Sequence
from pathlib import Path

import kombu
from django.conf import settings
from django.core.management import call_command
from django.db import connection

import flu_django as flu
from benchmarks import harness
from benchmarks.memory import memory_mb
from benchmarks.servers import BROKER_URL
from flu_django.broker.publisher import Publisher
from flu_django.conf import get_settings
from flu_django.consumers.handlers import subscriptions
from flu_django.events import wire
from flu_django.models.consumers import HandledEvent
from flu_django.models.deferred import DeferredEvent

QUEUES = 120


def queue_name(number: int) -> str:
    return f"{settings.FLU['EXCHANGE']}.crowd{number}"


def handle(event: flu.Event) -> None:
    if event.data.get("fails") and flu.current_attempt() == 1:
        raise flu.Retry(after=86400)
    time.sleep(event.data.get("work", 0))


def subscribe(queues: int) -> None:
    for number in range(queues):
        flu.subscribe(queue_name(number), name=f"work {number}")(handle)


def consume(queues: int) -> None:
    subscribe(queues)
    call_command("flu", "consume", verbosity=0)


@contextlib.contextmanager
def declared(queues: int) -> Iterator[None]:
    subscribe(queues)
    try:
        with open(os.devnull, "w") as nowhere:
            call_command("flu", "declare", stdout=nowhere)
        yield
    finally:
        subscriptions.registry.clear()
        HandledEvent.objects.all().delete()
        with kombu.Connection(BROKER_URL) as broker:
            for number in range(queues):
                broker.default_channel.queue_delete(queue_name(number))
            broker.default_channel.exchange_delete(settings.FLU["EXCHANGE"])


def send(publisher: Publisher, queues: Sequence[int], key: str, **data: object) -> str:
    """One event to each of these queues. Returns the id of the last."""
    messages = [wire.encode(f"work {number}", "manual", "shop", data, {}, key=key) for number in queues]
    assert len(publisher.publish(messages).confirmed) == len(messages)
    return messages[-1].id


def healthy_latencies(publisher: Publisher) -> list[float]:
    """From the publication to the inbox row, in milliseconds."""
    latencies = []
    for _ in range(41):
        time.sleep(0.05)
        before, started = HandledEvent.objects.count(), time.perf_counter()
        send(publisher, [0], "healthy")
        harness.wait_for(lambda before=before: HandledEvent.objects.count() > before, step=0.001)
        latencies.append(1000 * (time.perf_counter() - started))
    return latencies[1:]


def measure_line(publisher: Publisher, count: int) -> list[list[str]]:
    options = {queue_name(0): {"concurrency": 4}}
    with declared(1), harness.child(consume, 1, QUEUES=options) as worker:
        usual, early = healthy_latencies(publisher), memory_mb(worker.pid)
        call_command("flu", "pause", queue_name(0))
        time.sleep(2)
        send(publisher, [0], "failing", fails=True)
        send(publisher, [0] * count, "failing")
        send(publisher, [0], "healthy")
        before = HandledEvent.objects.count()
        call_command("flu", "resume", queue_name(0))
        harness.wait_for(DeferredEvent.objects.exists)
        lining_up = harness.timed(lambda: harness.wait_for(lambda: HandledEvent.objects.count() > before, step=0.1))
        crowded = healthy_latencies(publisher)
        assert DeferredEvent.objects.count() == count + 1
        with harness.flu_settings(QUEUES=options):
            call_command("flu", "deferred", "run", "--reason", "retry")
        draining = harness.timed(lambda: harness.wait_for(lambda: not DeferredEvent.objects.exists(), step=0.5))
        late = memory_mb(worker.pid)
    return [
        ["A healthy key's event, from publication to commit, ms", harness.summary(usual, 1)],
        [f"The same while {count:,} events wait behind a failing key, ms", harness.summary(crowded, 1)],
        ["Events a second that move from the broker to that line", f"{count / lining_up:,.0f}"],
        ["Events a second that are handled from it, with the inbox", f"{count / draining:,.0f}"],
        ["The worker's memory before and after", f"{early:.0f} MB, then {late:.0f} MB"],
    ]


def sessions() -> int:
    """Apart from this one."""
    with connection.cursor() as cursor:
        cursor.execute(
            "SELECT count(*) - 1 FROM pg_stat_activity"
            " WHERE datname = current_database() AND backend_type = 'client backend'"
        )
        return cursor.fetchone()[0]


def cpu_seconds(pid: int) -> float:
    fields = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()
    return (int(fields[11]) + int(fields[12])) / os.sysconf("SC_CLK_TCK")


def measure_queues(publisher: Publisher, seconds: float) -> list[list[str]]:
    with declared(QUEUES), contextlib.ExitStack() as stack:
        send(publisher, [*range(QUEUES)] * 10, "key", work=0.05)
        active, counts = stack.enter_context(harness.child(consume, QUEUES)), []
        harness.wait_for(lambda: counts.append(sessions()) or HandledEvent.objects.count() == 10 * QUEUES)
        time.sleep(5)
        idle, standby = sessions(), stack.enter_context(harness.child(consume, QUEUES))
        time.sleep(10)
        before = [cpu_seconds(each.pid) for each in (active, standby)]
        time.sleep(seconds)
        shares = [
            (cpu_seconds(each.pid) - used) / seconds for each, used in zip((active, standby), before, strict=True)
        ]
    return [
        [f"Database connections of a worker with {QUEUES} queues: at most, and idle", f"{max(counts)}, {idle}"],
        ["Its share of a core when idle, and that of its standby", f"{shares[0]:.1%}, {shares[1]:.1%}"],
    ]


def measure(quick: bool) -> dict[str, str]:
    with contextlib.closing(Publisher(get_settings())) as publisher:
        rows = measure_line(publisher, 10_000 if quick else 100_000)
    with contextlib.closing(Publisher(get_settings())) as publisher:
        rows += measure_queues(publisher, 10 if quick else 30)
    return {"crowds": harness.table(["Measure", "Result"], rows)}
