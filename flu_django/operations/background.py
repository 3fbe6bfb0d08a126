"""Keeps a caller from hanging on the broker: socket timeouts bound neither DNS nor a trickle of bytes."""

import contextlib
from collections.abc import Callable
from concurrent.futures import Future
from typing import TypeVar

from flu_django.db.outages import close_connections
from flu_django.threads import start_thread

Result = TypeVar("Result")


def in_background(work: Callable[[], Result]) -> Future[Result]:
    """Unlike an executor's, this thread does not hold up the exit of a process that has stopped waiting for it."""
    future: Future[Result] = Future()

    def run() -> None:
        try:
            with contextlib.ExitStack() as afterwards:
                afterwards.callback(close_connections)  # Without a broker, the work uses the database.
                result = work()
            future.set_result(result)
        except Exception as error:
            future.set_exception(error)

    start_thread("flu-operation", run)
    return future
