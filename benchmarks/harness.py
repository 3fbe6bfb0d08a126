"""What every benchmark shares: a database and an exchange of its own, paired rounds, and a table."""

import contextlib
import os
import statistics
import time
import uuid
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path

import django
import kombu
from django.db import connection
from django.test.utils import override_settings

BROKER_URL = os.environ.get("FLU_TEST_RABBITMQ", "amqp://guest:guest@127.0.0.1:5672//")


@contextlib.contextmanager
def project() -> Iterator[None]:
    """Django with the benchmarks' settings, on a new database. Child processes find both in the environment."""
    name = f"flu_bench_{uuid.uuid4().hex[:12]}"
    os.environ.update(DJANGO_SETTINGS_MODULE="benchmarks.settings", FLU_BENCH_NAME=name)
    django.setup()
    connection.creation.create_test_db(verbosity=0)
    try:
        yield
    finally:
        with flu_settings(ENABLED=False):  # Stops the sender, which would declare the exchange again.
            connection.close()
            with connection._nodb_cursor() as cursor:
                cursor.execute(f"DROP DATABASE {name} WITH (FORCE)")
            with kombu.Connection(BROKER_URL) as broker:
                broker.channel().exchange_delete(name)


def flu_settings(**keys: object) -> override_settings:
    return override_settings(FLU={**django.conf.settings.FLU, **keys})


class Sink:
    """A durable queue that takes every event of an exchange, to count what really arrives."""

    def __init__(self, exchange: str | None = None) -> None:
        self.exchange = kombu.Exchange(exchange or os.environ["FLU_BENCH_NAME"], "topic")
        self._connection = kombu.Connection(BROKER_URL)
        self.queue = kombu.Queue(f"{self.exchange.name}.sink", self.exchange, "#")(self._connection.channel())
        self.queue.declare()

    def __enter__(self) -> "Sink":
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.queue.delete()
        self._connection.release()

    def count(self) -> int:
        return self.queue.queue_declare(passive=True).message_count

    def expect(self, count: int, timeout: float = 60) -> None:
        """Fail unless exactly this many events have arrived, and empty the queue."""
        deadline = time.monotonic() + timeout
        while self.count() < count and time.monotonic() < deadline:
            time.sleep(0.01)
        if (arrived := self.queue.purge()) != count:
            raise AssertionError(f"{arrived} events arrived, not {count}")


def timed(work: Callable[[], object]) -> float:
    started = time.perf_counter()
    work()
    return time.perf_counter() - started


def paired(contenders: Mapping[str, Callable[[], float]], rounds: int) -> dict[str, list[float]]:
    """Run every contender once in each round, in rotating order, after a round of warming up."""
    names = list(contenders)
    results: dict[str, list[float]] = {name: [] for name in names}
    for number in range(rounds + 1):
        for name in names[number % len(names) :] + names[: number % len(names)]:
            results[name].append(contenders[name]())
    return {name: values[1:] for name, values in results.items()}


def ratios(values: Sequence[float], baseline: Sequence[float]) -> list[float]:
    return [value / base for value, base in zip(values, baseline, strict=True)]


def summary(values: Sequence[float], digits: int = 2) -> str:
    """The median, and the quartiles."""
    low, median, high = statistics.quantiles(values, method="inclusive")
    return f"{median:,.{digits}f} ({low:,.{digits}f} to {high:,.{digits}f})"


def table(header: Sequence[str], rows: Sequence[Sequence[object]]) -> str:
    lines = [header, ["---"] * len(header), *rows]
    return "\n".join(f"| {' | '.join(map(str, line))} |" for line in lines)


def memory_mb(pid: int | str = "self", *, peak: bool = False) -> float:
    """A process's resident memory, on Linux."""
    fields = dict(line.split(":", 1) for line in Path(f"/proc/{pid}/status").read_text().splitlines())
    return int(fields["VmHWM" if peak else "VmRSS"].split()[0]) / 1024
