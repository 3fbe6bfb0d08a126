"""Splits the time of a job on PostgreSQL into parts, with timers around the driver's calls."""

import time
from collections import Counter
from collections.abc import Callable
from typing import Any
from unittest import mock

import psycopg

STATEMENT, OUTBOX, COMMIT, PYTHON, WAITING = PARTS = (
    "Django's statement, with any `BEGIN` and `RETURNING`",
    "The outbox's insert",
    "A separate `COMMIT`",
    "Python in the writing thread, outside the driver",
    "Other waits, such as for the sender's thread or a confirm",
)


def parts_of(job: Callable[[], float]) -> dict[str, float]:
    """The seconds of each part. The job returns its own, and the parts add up to those."""
    parts: Counter[str] = Counter(dict.fromkeys(PARTS, 0))

    def timed(call: Callable[..., Any]) -> Callable[..., Any]:
        def run(owner: object, *query: Any, **options: Any) -> Any:
            part = COMMIT if not query else OUTBOX if "outboxevent" in query[0] else STATEMENT
            started_cpu, started = time.thread_time(), time.perf_counter()
            result = call(owner, *query, **options)
            parts[part] += time.perf_counter() - started
            parts[PYTHON] -= time.thread_time() - started_cpu
            return result

        return run

    with (
        mock.patch.object(psycopg.Cursor, "execute", timed(psycopg.Cursor.execute)),
        mock.patch.object(psycopg.Connection, "commit", timed(psycopg.Connection.commit)),
    ):
        started_cpu = time.thread_time()
        seconds = job()
        parts[PYTHON] += time.thread_time() - started_cpu
    parts[WAITING] = seconds - parts.total()
    return parts
