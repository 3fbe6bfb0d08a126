"""Splits the time of a job on PostgreSQL into parts, with timers around the driver's calls."""

import threading
import time
from collections import Counter
from collections.abc import Callable
from typing import Any
from unittest import mock

import psycopg

from flu_django.delivery import storing

STATEMENT, OUTBOX, PYTHON, WAITING = PARTS = (
    "Django's statement, with any `BEGIN` and `RETURNING`",
    "The outbox's insert, and any `COMMIT`",
    "Python in the writing thread, outside the driver",
    "Other waits, such as for the sender's thread or a confirm",
)


def parts_of(job: Callable[[], float]) -> dict[str, float]:
    """The seconds of each part. The job returns its own, and the parts add up to those."""
    parts: Counter[str] = Counter(dict.fromkeys(PARTS, 0))

    def timed(call: Callable[..., Any], part_of: Callable[..., str] = lambda *_: OUTBOX) -> Callable[..., Any]:
        def run(*arguments: Any, **options: Any) -> Any:
            if threading.current_thread() is not threading.main_thread():
                return call(*arguments, **options)
            started_cpu, started = time.thread_time(), time.perf_counter()
            result = call(*arguments, **options)
            parts[part_of(*arguments)] += time.perf_counter() - started
            parts[PYTHON] -= time.thread_time() - started_cpu
            return result

        return run

    with (
        mock.patch.object(psycopg.Cursor, "execute", timed(psycopg.Cursor.execute, _part_of_statement)),
        mock.patch.object(psycopg.Connection, "commit", timed(psycopg.Connection.commit)),
        mock.patch.object(storing, "copy_rows", timed(storing.copy_rows)),
    ):
        started_cpu = time.thread_time()
        seconds = job()
        parts[PYTHON] += time.thread_time() - started_cpu
    parts[WAITING] = seconds - parts.total()
    return parts


def _part_of_statement(cursor: object, query: str, *parameters: Any) -> str:
    return OUTBOX if "flu_django_" in query else STATEMENT
