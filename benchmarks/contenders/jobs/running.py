"""Gives a contender a database of its own, starts its processes, and reads from the rows what its worker did."""

import contextlib
import json
import os
import statistics
import subprocess
import tempfile
from collections.abc import Iterator
from typing import Any

import kombu
import psycopg
import pymysql

from benchmarks import harness
from benchmarks.contenders.running import python_of
from benchmarks.servers import BROKER_URL, ON_MARIADB, ON_RABBITMQ, POSTGRESQL_URL, database_settings

BATCH = 100
LABELS = {"flu": "PostgreSQL", "flu" + ON_MARIADB: "MariaDB", "flu" + ON_RABBITMQ: "RabbitMQ"}
# No worker logs its jobs.
_WORKERS = {
    "procrastinate": ["procrastinate", "worker"],
    "django-tasks-db": ["db_worker", "--no-startup-delay", "--verbosity", "0"],
}
_WORK = "benchmarks.contenders.jobs.work"
_PATIENCE_SECONDS = 120


class Project:
    def __init__(self, name: str, stack: contextlib.ExitStack) -> None:
        self.name = name
        self.on_mariadb = name.endswith(ON_MARIADB)
        self._database = stack.enter_context((harness.mariadb_database if self.on_mariadb else harness.database)())
        self._log = stack.enter_context(tempfile.TemporaryFile("a+"))  # noqa: SIM115 (the stack closes it)
        self._connection = stack.enter_context(self.connect())
        if name.endswith(ON_RABBITMQ):
            stack.callback(self._remove_queue)
        self.ask("prepare")

    def connect(self) -> Any:
        if not self.on_mariadb:
            return psycopg.connect(f"{POSTGRESQL_URL}/{self._database}", autocommit=True)
        given = database_settings(self._database, on_mariadb=True)
        options = {key.lower(): given[key] for key in ("HOST", "PORT", "USER", "PASSWORD")}
        return pymysql.connect(**options, database=self._database, autocommit=True)

    def query(self, sql: str) -> list[Any]:
        with self._connection.cursor() as cursor:
            cursor.execute(sql)
            return list(cursor.fetchall()) if cursor.description else []

    def ask(self, function: str, *sizes: int) -> Any:
        """Call a function of `work` in a new process, so that no sender stays behind to poll."""
        with self._started(_WORK, function, *map(str, sizes), stdout=subprocess.PIPE) as process:
            answer = process.communicate(timeout=1800)[0]
        if process.returncode:
            raise self._failure()
        return json.loads(answer)

    def worker(self, batch: int = 0) -> contextlib.AbstractContextManager[Any]:
        return self._started("django", *_WORKERS.get(self.name, ["flu", "consume"]), batch=batch)

    def handled(self) -> int:
        """It reads one entry of an index, so asking does not slow the worker."""
        return self.query("SELECT max(id) FROM jobs_effect")[0][0] or 0

    def wait_until_handled(self, count: int) -> None:
        if not harness.wait_while_moving(lambda: self.handled() >= count, self.handled, _PATIENCE_SECONDS, step=0.2):
            raise self._failure()

    def rate(self, first: int, last: int) -> float:
        """Jobs a second between two rows, by the times at which their handlers began."""
        (start,), (end,) = self.query(f"SELECT began FROM jobs_effect WHERE id IN ({first}, {last}) ORDER BY id")
        return (last - first) / (end - start)

    def expect(self, count: int) -> None:
        """Fail unless each job has run exactly once, and empty the table."""
        found = self.query("SELECT count(*), count(DISTINCT number) FROM jobs_effect WHERE number >= 0")
        if found != [(count, count)]:
            raise AssertionError(f"{self.name} made {found} rows and distinct rows, not {count}")
        self.query("TRUNCATE jobs_effect" + ("" if self.on_mariadb else " RESTART IDENTITY"))

    def drain(self, count: int, batch: int = 0) -> float:
        with self.worker(batch):
            return self.await_rate(count)

    def await_rate(self, count: int) -> float:
        """Jobs a second from the first tenth of a backlog to the last, which leaves out the worker's start."""
        self.wait_until_handled(count)
        rate = self.rate(count // 10, count)
        self.expect(count)
        return rate

    def latency(self, count: int, pause: int = 0) -> list[str]:
        """The median and the 95th percentile of the milliseconds from a commit to the start of its handler."""
        commits = self.ask("trickle", count, pause)
        began = dict(self.query("SELECT number, began FROM jobs_effect"))
        self.expect(count)
        waits = [1000 * (began[number] - committed) for number, committed in enumerate(commits)]
        return [f"{statistics.median(waits):,.1f}", f"{statistics.quantiles(waits, n=20, method='inclusive')[-1]:,.1f}"]

    @contextlib.contextmanager
    def lease_held_elsewhere(self) -> Iterator[None]:
        def holders() -> list[Any]:
            return self.query("SELECT holder FROM flu_django_leaserecord WHERE digest LIKE 'sender:%' AND holder <> ''")

        with self._started(_WORK, "hold_lease"):
            harness.wait_for(holders, timeout=60)
            first = holders()
            yield
            if holders() != first:
                raise AssertionError("the sender's lease has changed hands")

    def _started(self, module: str, *arguments: str, batch: int = 0, stdout: Any = None) -> Any:
        environment = os.environ | {
            "DJANGO_SETTINGS_MODULE": "benchmarks.contenders.jobs.settings",
            "FLU_BENCH_CONTENDER": self.name,
            "FLU_BENCH_NAME": self._database,
            "FLU_BENCH_BATCH": str(batch),
        }
        command = [python_of(self.name), "-m", module, *arguments]
        return harness.process(command, env=environment, stdout=stdout or self._log, stderr=self._log)

    def _failure(self) -> RuntimeError:
        self._log.seek(0)
        return RuntimeError(f"{self.name} failed:\n{self._log.read()[-3000:]}")

    def _remove_queue(self) -> None:
        with kombu.Connection(BROKER_URL) as broker:
            broker.default_channel.queue_delete(self._database)
            broker.default_channel.exchange_delete(self._database)


@contextlib.contextmanager
def project(name: str) -> Iterator[Project]:
    with contextlib.ExitStack() as stack:
        yield Project(name, stack)
