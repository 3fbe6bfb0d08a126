"""A source and its replica: two databases, an exchange and a queue of their own, and the processes of each side."""

import contextlib
import json
import os
import subprocess
import tempfile
from collections.abc import Callable, Iterator
from typing import IO, Any, NamedTuple

import kombu
import psycopg

from benchmarks import harness
from benchmarks.contenders.running import python_of
from benchmarks.memory import memory_mb
from benchmarks.servers import BROKER_URL, POSTGRESQL_URL


class Finished(NamedTuple):
    """The times are of the system's monotonic clock, and leave out Django's start-up."""

    started: float
    ended: float
    memory_mb: float
    status: int
    output: str

    @property
    def seconds(self) -> float:
        return self.ended - self.started


class Side:
    def __init__(self, contender: str, environment: dict[str, str], stack: contextlib.ExitStack) -> None:
        name = stack.enter_context(harness.database())
        self.database = stack.enter_context(psycopg.connect(f"{POSTGRESQL_URL}/{name}", autocommit=True))
        self._python, self._environment = python_of(contender), {**environment, "FLU_BENCH_NAME": name}

    @contextlib.contextmanager
    def job(self, *arguments: object, stdin: Any = subprocess.DEVNULL, status: int = 0) -> Iterator[tuple[Any, Any]]:
        """Yields the process, and a function that waits for its end."""
        with self._started("benchmarks.contenders.catalogue.work", arguments, stdin, subprocess.PIPE) as (process, log):

            def finish() -> Finished:
                output = process.stdout.read()
                if process.wait() or (done := Finished(*json.loads(_end_of(log)[-1]), output)).status != status:
                    raise RuntimeError("\n".join([f"{arguments} did not exit with {status}:", output, *_end_of(log)]))
                return done

            yield process, finish

    def run(self, *arguments: object, status: int = 0) -> Finished:
        with self.job(*arguments, status=status) as (_, finish):
            return finish()

    @contextlib.contextmanager
    def serving(self, *command: str) -> Iterator[subprocess.Popen[str]]:
        with self._started("django", command, subprocess.DEVNULL, None) as (process, log):
            try:
                yield process
            except Exception:
                print(f"{' '.join(command)} said:", *_end_of(log), sep="\n")
                raise

    @contextlib.contextmanager
    def _started(self, module: str, arguments: tuple[object, ...], stdin: Any, stdout: Any) -> Iterator[Any]:
        command = [self._python, "-m", module, *map(str, arguments)]
        with (
            tempfile.TemporaryFile("a+") as log,
            harness.process(command, env=self._environment, stdin=stdin, stdout=stdout or log, stderr=log) as process,
        ):
            yield process, log


class Pair:
    def __init__(self, contender: str, broker_url: str, stack: contextlib.ExitStack) -> None:
        self.is_ours = contender == "flu"
        self._exchange = f"{os.environ['FLU_BENCH_NAME']}.{os.urandom(4).hex()}"
        self.queue = f"{self._exchange}.catalogue"
        self._channel = stack.enter_context(kombu.Connection(BROKER_URL)).channel()
        stack.callback(self._remove)
        environment = {
            **os.environ,
            "DJANGO_SETTINGS_MODULE": "benchmarks.contenders.catalogue.settings",
            "FLU_BENCH_CONTENDER": contender,
            "FLU_BENCH_BROKER": broker_url,
            "FLU_BENCH_EXCHANGE": self._exchange,
            "FLU_BENCH_QUEUE": self.queue,
        }
        self.source = Side(contender, environment | {"FLU_BENCH_SIDE": "source"}, stack)
        self.replica = Side(contender, environment | {"FLU_BENCH_SIDE": "replica"}, stack)
        self.databases = self.source.database, self.replica.database
        with self.source.job("prepare") as (_, finish):
            self.replica.run("prepare")
            finish()
        if not self.is_ours:  # As its consumer would on its first start.
            kombu.Queue(self.queue, kombu.Exchange(self._exchange, "topic"), "product")(self._channel).declare()

    def waiting(self) -> int:
        return self._channel.queue_declare(self.queue, passive=True).message_count

    def relay(self) -> contextlib.AbstractContextManager[Any]:
        return self.source.serving("flu", "relay") if self.is_ours else contextlib.nullcontext()

    @contextlib.contextmanager
    def consumer(self) -> Iterator[Callable[[], float]]:
        """Yields once it has subscribed: a function that reads its peak memory."""
        with self.replica.serving(*(["flu", "consume"] if self.is_ours else ["cqrs_consume"])) as process:
            harness.wait_for(lambda: self._channel.queue_declare(self.queue, passive=True).consumer_count, 60)
            yield lambda: memory_mb(process.pid, peak=True)

    def _remove(self) -> None:
        channel = self._channel.connection.channel()  # A failed call closes the other.
        for queue in (self.queue, f"dead_letter_{self.queue}"):
            channel.queue_delete(queue)
        channel.exchange_delete(self._exchange)


def _end_of(log: IO[str]) -> list[str]:
    log.seek(0)
    return log.read().splitlines()[-30:]


@contextlib.contextmanager
def pair(contender: str, broker_url: str = BROKER_URL) -> Iterator[Pair]:
    with contextlib.ExitStack() as stack:
        yield Pair(contender, broker_url, stack)
