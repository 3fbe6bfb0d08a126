"""Starts each contender with a database, an exchange and, for a peer, an environment of its own."""

import contextlib
import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from importlib.metadata import version
from typing import Any

from benchmarks import harness
from benchmarks.servers import BROKER_URL, ON_MARIADB

PEERS = {
    "django-cqrs": "3.1.0",
    "django-jaiminho": "2.2.1",
    "django-celery-outbox": "0.4.3",
    "django-pghistory": "3.9.2",
    "django-simple-history": "3.13.0",
    "django-auditlog": "3.4.3",
    "procrastinate": "3.12.0",
    "django-tasks-db": "0.13.0",
}
# jaiminho's interval is the one that its README gives for keeping order. The other peer runs with its defaults.
RELAYS = {
    "flu outbox": ["flu", "relay"],
    "django-jaiminho": ["events_relay", "--run-in-loop", "--loop-interval", "0.1"],
    "django-celery-outbox": ["celery_outbox_relay"],
}
# A word of its name tells whether a contender stores a row with each write, or sends nothing to the broker.
STORING = {"outbox", "triggers", *PEERS} - {"django-cqrs"}
SILENT = {"untracked", "idle", "memory"}


def python_of(contender: str) -> str:
    if contender not in PEERS:
        return sys.executable
    same = [
        f"{package}=={version(package)}" for package in ("django", "kombu", "psycopg", "psycopg-binary", "gunicorn")
    ]
    wanted = [f"{contender}=={PEERS[contender]}", *same]
    if contender == "django-celery-outbox":
        wanted.append("sentry-sdk<3")  # It fails with 3.
    if contender == "django-tasks-db" and version("django").startswith("5."):
        wanted.append("django-tasks==0.12.0")  # Django has this built in from 6.0.
    folder = harness.ROOT / ".cache/peers" / contender
    if not (stamp := folder / "installed").exists() or stamp.read_text() != " ".join(wanted):
        subprocess.run([sys.executable, "-m", "venv", "--clear", folder], check=True)
        subprocess.run([folder / "bin/pip", "install", "--quiet", *wanted], check=True, cwd=folder)
        stamp.write_text(" ".join(wanted))
    return str(folder / "bin/python")


class Contender:
    def __init__(self, name: str, broker_url: str, stack: contextlib.ExitStack) -> None:
        self.name = name
        self.has_outbox = name in RELAYS
        database = harness.mariadb_database if name.endswith(ON_MARIADB) else harness.database
        self.database = stack.enter_context(database())
        self.sink = stack.enter_context(harness.Sink(self.database))
        self._log = stack.enter_context(tempfile.TemporaryFile("w+"))  # noqa: SIM115 (the stack closes it)
        self._environment = {
            **os.environ,
            "DJANGO_SETTINGS_MODULE": "benchmarks.contenders.settings",
            "FLU_BENCH_CONTENDER": name,
            "FLU_BENCH_NAME": self.database,
            "FLU_BENCH_BROKER": broker_url,
        }
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        self._worker = stack.enter_context(self.started("benchmarks.contenders.work", **pipes))
        self._answer()

    def ask(self, workload: str, size: int) -> Any:
        print(workload, size, file=self._worker.stdin, flush=True)
        return self._answer()

    def write(self, workload: str, size: int) -> Any:
        """Run a workload that writes this many rows, and fail unless each has made its event."""
        answer = self.ask(workload, size)
        self.expect(size)
        return answer

    def expect(self, events: int) -> None:
        """Count the events where this contender puts them, and clear them away for the next round."""
        words = set(self.name.split())
        if words & STORING:
            self.ask("clear_outbox", events)
            return
        self.sink.expect(0 if words & SILENT else events)
        if "history" in words:
            self.ask("clear_history", events)

    def started(self, module: str, *arguments: str, **pipes: Any) -> contextlib.AbstractContextManager[Any]:
        streams = {"stdout": self._log, "stderr": self._log, **pipes}
        return harness.process([python_of(self.name), "-m", module, *arguments], env=self._environment, **streams)

    def relay(self) -> contextlib.AbstractContextManager[Any]:
        return self.started("django", *RELAYS[self.name])

    def _answer(self) -> Any:
        if not (line := self._worker.stdout.readline()):
            self._log.seek(0)
            raise RuntimeError(f"{self.name} failed:\n{self._log.read()[-3000:]}")
        return json.loads(line)


@contextlib.contextmanager
def contenders(*names: str, broker_url: str = BROKER_URL) -> Iterator[dict[str, Contender]]:
    with contextlib.ExitStack() as stack:
        yield {name: Contender(name, broker_url, stack) for name in names}
