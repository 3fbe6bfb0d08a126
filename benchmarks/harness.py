"""What every benchmark shares: a database and an exchange of its own, processes, paired rounds, and a table."""

import contextlib
import json
import os
import re
import statistics
import subprocess
import sys
import time
import uuid
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

import django
import kombu
import psycopg
import pymysql
from django.core.management import call_command
from django.test.utils import override_settings

from benchmarks.servers import BROKER_URL, MARIADB_URL, POSTGRESQL_URL

ROOT = Path(__file__).resolve().parent.parent


@contextlib.contextmanager
def database() -> Iterator[str]:
    name = f"flu_bench_{uuid.uuid4().hex[:12]}"
    with psycopg.connect(f"{POSTGRESQL_URL}/postgres", autocommit=True) as server:
        server.execute(f"CREATE DATABASE {name}")
        try:
            yield name
        finally:
            server.execute(f"DROP DATABASE {name} WITH (FORCE)")


@contextlib.contextmanager
def mariadb_database() -> Iterator[str]:
    name, url = f"flu_bench_{uuid.uuid4().hex[:12]}", urlsplit(MARIADB_URL)
    with pymysql.connect(host=url.hostname, port=url.port, user=url.username, password=url.password or "") as server:
        server.query(f"CREATE DATABASE {name} CHARACTER SET utf8mb4")
        try:
            yield name
        finally:
            server.query(f"DROP DATABASE {name}")


@contextlib.contextmanager
def project() -> Iterator[None]:
    """Django with the benchmarks' settings, on a new database. Child processes find both in the environment."""
    with database() as name:
        os.environ.update(DJANGO_SETTINGS_MODULE="benchmarks.settings", FLU_BENCH_NAME=name)
        django.setup()
        call_command("migrate", verbosity=0)
        yield


@contextlib.contextmanager
def process(command: Sequence[str], **options: Any) -> Iterator[subprocess.Popen[str]]:
    with subprocess.Popen(command, cwd=ROOT, text=True, **options) as started:
        try:
            yield started
        finally:
            started.terminate()
            with contextlib.suppress(subprocess.TimeoutExpired):
                started.wait(5)
            started.kill()


def child(
    function: Callable[..., object], *arguments: object, **keys: object
) -> contextlib.AbstractContextManager[Any]:
    """Call a function in a process of its own, with these keys of FLU. What it returns is printed as JSON."""
    code = (
        f"import django, json; django.setup(); from {function.__module__} import {function.__name__} as run; "
        f"print(json.dumps(run(*{arguments!r})), flush=True)"
    )
    environment = {**os.environ, "FLU_BENCH_KEYS": json.dumps(keys)}
    return process([sys.executable, "-c", code], env=environment, stdout=subprocess.PIPE)


def in_child(function: Callable[..., object], *arguments: object, **keys: object) -> Any:
    with child(function, *arguments, **keys) as started:
        return json.loads(started.communicate()[0].splitlines()[-1])


def wait_for(condition: Callable[[], object], timeout: float = 600, tolerated: Any = (), step: float = 0.01) -> None:
    deadline = time.monotonic() + timeout
    while time.monotonic() < deadline:
        with contextlib.suppress(tolerated):
            if condition():
                return
        time.sleep(step)
    raise TimeoutError(f"still waiting after {timeout} s")


def wait_while_moving(
    condition: Callable[[], object], progress: Callable[[], object], patience: float, step: float, rest: float = 0
) -> bool:
    """Like `wait_for`, for up to half an hour. False once `progress` has stayed the same for `patience` seconds.

    The condition counts only once `progress` has stayed the same for `rest` seconds.
    """
    before, moved_at, is_met = progress(), time.monotonic(), False

    def is_over() -> bool:
        nonlocal before, moved_at, is_met
        holds = bool(condition())  # Asked first, so that a move while it is asked is seen.
        if (now := progress()) != before:
            before, moved_at = now, time.monotonic()
        rested = time.monotonic() - moved_at
        is_met = holds and rested >= rest
        return is_met or rested > patience

    wait_for(is_over, timeout=1800, step=step)
    return is_met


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
        self.queue.exchange.delete()
        self._connection.release()

    def count(self) -> int:
        return self.queue.queue_declare(passive=True).message_count

    def take(self) -> list[bytes]:
        return [message.body for message in iter(lambda: self.queue.get(no_ack=True), None)]

    def rate(self, count: int) -> float:
        """Events a second, from the first tenth of `count` to the last, which leaves out a process's start."""
        wait_for(lambda: self.count() >= count // 10)
        started, early = time.perf_counter(), self.count()
        wait_for(lambda: self.count() >= count)
        return (count - early) / (time.perf_counter() - started)

    def expect(self, count: int, timeout: float = 60) -> None:
        """Fail unless exactly this many events have arrived, and empty the queue."""
        with contextlib.suppress(TimeoutError):
            wait_for(lambda: self.count() >= count, timeout)
        if (arrived := self.queue.purge()) != count:
            raise AssertionError(f"{arrived} events arrived, not {count}")


def timed(work: Callable[[], object]) -> float:
    started = time.perf_counter()
    work()
    return time.perf_counter() - started


def paired(
    contenders: Mapping[str, Callable[[], float]], rounds: int, *, warm_up: bool = True
) -> dict[str, list[float]]:
    """Run every contender once in each round, in rotating order, after a round of warming up."""
    names = list(contenders)
    results: dict[str, list[float]] = {name: [] for name in names}
    for number in range(rounds + warm_up):
        for name in names[number % len(names) :] + names[: number % len(names)]:
            results[name].append(contenders[name]())
    return {name: values[-rounds:] for name, values in results.items()}


def ratios(values: Sequence[float], baseline: Sequence[float]) -> list[float]:
    return [value / base for value, base in zip(values, baseline, strict=True)]


def summary(values: Sequence[float], digits: int = 2) -> str:
    """The median, and the quartiles."""
    low, median, high = statistics.quantiles(values, method="inclusive")
    return f"{median:,.{digits}f} ({low:,.{digits}f} to {high:,.{digits}f})"


def table(header: Sequence[str], rows: Sequence[Sequence[object]]) -> str:
    lines = [header, ["---"] * len(header), *rows]
    return "\n".join(f"| {' | '.join(map(str, line))} |" for line in lines)


def rewrite(section: str, text: str) -> None:
    """Replace what stands between a section's two marks on the manual's page of figures."""
    page = ROOT / "docs/explanation/performance.md"
    before, _, after = re.split(f"<!-- /?{section} -->", page.read_text())
    page.write_text(f"{before}<!-- {section} -->\n{text}\n<!-- /{section} -->{after}")
