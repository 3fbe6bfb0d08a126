"""Splits the time of a job on PostgreSQL into parts, with timers around the driver's calls."""

import threading
import time
from collections import Counter
from collections.abc import Callable
from typing import Any
from unittest import mock

import psycopg

STATEMENT, OUTBOX, PYTHON, WAITING = PARTS = (
    "Django's statement, with any `BEGIN` and `RETURNING`",
    "The outbox's insert, and any `COMMIT`",
    "Python in the writing thread, outside the driver",
    "Other waits, such as for the sender's thread or a confirm",
)


def parts_of(job: Callable[[], float]) -> dict[str, float]:
    """The seconds of each part. The job returns its own, and the parts add up to those."""
    parts: Counter[str] = Counter(dict.fromkeys(PARTS, 0))
    # A commit stores its events, and those calls are inside its own time.
    is_timing: list[str] = []

    def timed(call: Callable[..., Any]) -> Callable[..., Any]:
        def run(owner: object, *query: Any, **options: Any) -> Any:
            if is_timing or threading.current_thread() is not threading.main_thread():
                return call(owner, *query, **options)
            is_timing.append(part := STATEMENT if query and "flu_django_" not in query[0] else OUTBOX)
            started_cpu, started = time.thread_time(), time.perf_counter()
            result = call(owner, *query, **options)
            is_timing.clear()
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
