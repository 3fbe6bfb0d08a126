"""Who is running: each worker's entry, its heartbeat, and the list of them all."""

import os
import socket
import threading
import time
import uuid
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, Literal, Protocol

from django.db.models import QuerySet

from flu_django.db.outages import RetriedStep
from flu_django.db.tables import own_rows
from flu_django.models.clock import UtcNow, age_of
from flu_django.models.workers import WorkerRecord
from flu_django.workers import activity

Role = Literal["relay", "consumer"]

HEARTBEAT_SECONDS = 2.0
DEAD_AFTER_SECONDS = 10.0
# Long enough for an operator to see that a worker died.
FORGOTTEN_AFTER_SECONDS = 3600.0
_SWEEP_SECONDS = 300.0


def healthy_records() -> QuerySet[WorkerRecord]:
    return own_rows(WorkerRecord).filter(heartbeat_at__gt=UtcNow() - timedelta(seconds=DEAD_AFTER_SECONDS))


class LeaseState(Protocol):
    """What a worker needs to know of its leases."""

    @property
    def lacking(self) -> list[str]: ...

    @property
    def unreachable(self) -> bool: ...

    def release(self) -> None: ...


class Worker:
    """This process's side of one entry. Making it costs no query: the first `beat` registers it."""

    def __init__(self, role: Role, serves: Iterable[str], priority: int = 0) -> None:
        self.id = uuid.uuid4().hex
        self.role = role
        self.serves = list(serves)
        self.priority = priority
        self.leases: LeaseState | None = None
        # When its loop last came round, on the monotonic clock. The liveness probe reads it.
        self.alive_at = time.monotonic()
        self.has_left = False
        # Only a new process can mend it, so the probe fails from now on.
        self.is_broken = False
        self.failure: BaseException | None = None
        self._beat_at = self._swept_at = float("-inf")
        self._duties: dict[str, list[str]] = {}
        self._writing = threading.Lock()
        self._trouble = RetriedStep(f"The {role}'s heartbeat")

    def beat(self, report: Callable[[], Mapping[str, Any]] = dict) -> None:
        """Call it on every turn of the work loop, never from a timer, so that a stuck worker looks dead.

        It writes only when a heartbeat is due, and only then calls `report`, whose JSON goes into the entry.
        It never raises over the database. Call it outside any transaction.
        """
        now = self.alive_at = time.monotonic()
        if self.leases and self.leases.unreachable:
            return  # It cannot work, so it must not outrank a worker that can.
        duties = {"serves": self.serves, "standing_by": self.leases.lacking if self.leases else []}
        if now < self._beat_at + HEARTBEAT_SECONDS and duties == self._duties:
            return
        self._beat_at, self._duties = now, duties
        news = {**duties, "report": dict(report()), "heartbeat_at": UtcNow()}
        with self._writing, self._trouble:  # A beat that overtook `leave` would bring the entry back.
            if not self.has_left:
                self._write(news)
                self._sweep(now)
        activity.save_soon()

    def fail(self, error: BaseException) -> None:
        """Have it shut down. Unlike a loop that raises, each of its loops is still there to drain."""
        self.failure = self.failure or error

    def leave(self) -> None:
        """Give up its leases and its entry, for good. `drain.serve` calls it."""
        self.has_left = True
        if self.leases:
            self.leases.release()
        with self._writing, self._trouble:
            _delete(own_rows(WorkerRecord).filter(id=self.id))
        activity.save_soon()
        activity.finish()

    def _write(self, news: dict[str, Any]) -> None:
        if not own_rows(WorkerRecord).filter(id=self.id).update(**news):
            own_rows(WorkerRecord).create(
                id=self.id,
                host=socket.gethostname()[:255],
                pid=os.getpid(),
                role=self.role,
                priority=self.priority,
                started_at=UtcNow(),
                **news,
            )

    def _sweep(self, now: float) -> None:
        if now >= self._swept_at + _SWEEP_SECONDS:
            self._swept_at = now
            horizon = UtcNow() - timedelta(seconds=FORGOTTEN_AFTER_SECONDS)
            _delete(own_rows(WorkerRecord).filter(heartbeat_at__lt=horizon))


def _delete(rows: QuerySet[WorkerRecord]) -> None:
    """Without the transaction of `delete()`, in which a worker that froze would hold the others up."""
    rows._raw_delete(rows.db)


@dataclass(frozen=True)
class WorkerStatus:
    id: str
    host: str
    pid: int
    role: str
    # Database aliases for a relay, queue names for a consumer.
    serves: list[str]
    # Those among them that it leaves to another worker.
    standing_by: list[str]
    priority: int
    report: dict[str, Any]
    # In seconds, on the database's clock.
    uptime: float
    heartbeat_age: float

    @property
    def slow_calls(self) -> list[dict[str, Any]]:
        """A consumer's handlers that have been running for too long."""
        return list(self.report.get("slow", ()))

    @property
    def state(self) -> Literal["active", "standby", "dead"]:
        if self.heartbeat_age >= DEAD_AFTER_SECONDS:
            return "dead"
        return "standby" if set(self.serves) <= set(self.standing_by) else "active"


def list_workers() -> list[WorkerStatus]:
    """Every entry, by role and then by falling priority, in one query."""
    rows = own_rows(WorkerRecord).order_by("role", "-priority", "started_at")
    return [
        WorkerStatus(
            row.id,
            row.host,
            row.pid,
            row.role,
            row.serves,
            row.standing_by,
            row.priority,
            row.report,
            row.uptime.total_seconds(),
            row.heartbeat_age.total_seconds(),
        )
        for row in rows.annotate(uptime=age_of("started_at"), heartbeat_age=age_of("heartbeat_at"))
    ]
