"""One call of a handler, and the means that another thread has to end it."""

import asyncio
import contextlib
import sys
import threading
import time
import traceback
from collections.abc import Awaitable, Callable, Iterator, Sequence
from contextvars import ContextVar
from types import FrameType
from typing import Any

from django.db import connections
from django.db.backends.base.base import BaseDatabaseWrapper

from flu_django.consumers.handlers.subscriptions import Subscription
from flu_django.db.sessions import end_session
from flu_django.events.event import Event
from flu_django.exceptions import FluError
from flu_django.threads import start_thread


class OverrunError(FluError):
    """A handler ran for longer than its queue's `timeout`."""

    # A database did not answer the interruption either, so the handler may not be to blame.
    database_was_silent = False


class Call:
    """Python cannot stop a thread. It can cancel a coroutine, and take a thread's database away."""

    def __init__(
        self,
        subscription: Subscription,
        events: Sequence[Event],
        bodies: Sequence[bytes] = (),
        attempt: int = 1,
        timeout: float | None = None,
    ) -> None:
        self.subscription = subscription
        self.events = events
        self.bodies = bodies
        self.attempt = attempt
        self.timeout = timeout
        self.started_at = time.monotonic()
        self.deadline = float("inf")
        # What it fails with, once it has been interrupted.
        self.overrun: OverrunError | None = None
        self._thread = threading.get_ident()
        # While its coroutine runs: the task, and the thread of that task's loop.
        self._task: tuple[asyncio.Task[Any], int] | None = None
        self._connections: Sequence[BaseDatabaseWrapper] = ()
        # Held during an interruption, which must not hit the thread's next call.
        self._interrupting = threading.Lock()
        # Taken for good by whoever decides the outcome: the call's thread, or the one that gives up on it.
        self._deciding = threading.Lock()

    # On the call's own thread.

    def start_clock(self) -> None:
        """Only now, since a wait for a connection or for the inbox is not the handler's fault."""
        if self.timeout:
            self._connections = connections.all()
            for connection in self._connections:
                connection.execute_wrappers.append(self._refuse_late)
            self.deadline = time.monotonic() + self.timeout

    async def follow(self, result: Awaitable[object]) -> None:
        task: Any = asyncio.current_task()
        self._task = task, threading.get_ident()
        await result

    def require_in_time(self) -> None:
        if self.overrun:
            raise self.overrun

    def end(self) -> None:
        with self._interrupting:
            self.deadline = float("inf")
        if not self._deciding.acquire(blocking=False):
            threading.Event().wait()  # Another thread has taken over its events, and the process is about to exit.
        for connection in self._connections:
            connection.execute_wrappers.remove(self._refuse_late)

    def _refuse_late(self, execute: Callable[..., Any], *args: Any) -> Any:
        self.require_in_time()  # Or it could go on writing, on a new connection or in a new transaction.
        return execute(*args)

    # On another thread.

    def stack(self) -> str:
        """Where it is now, as a traceback shows it."""
        thread, awaiting = self._thread, []
        if self._task and not self._task[0].done():
            coroutine: Any = self._task[0].get_coro()
            if coroutine.cr_running:  # It blocks its loop.
                thread = self._task[1]
            else:
                awaiting = traceback.StackSummary.extract(_awaited_frames(coroutine)).format()
        frame = sys._current_frames().get(thread)
        return "".join([*awaiting, *(traceback.format_stack(frame) if frame else ())])

    def interrupt(self, error: OverrunError) -> None:
        """It returns at once, also while a database hangs."""
        self.overrun = error
        start_thread("flu-interrupt", self._interrupt, error)

    def give_up(self) -> bool:
        """Take the outcome out of its thread's hands. False if it has ended after all."""
        return self._deciding.acquire(blocking=False)

    def _interrupt(self, error: OverrunError) -> None:
        with self._interrupting:
            if self.deadline < float("inf"):
                if self._task:
                    with contextlib.suppress(RuntimeError):  # Its loop has closed.
                        self._task[0].get_loop().call_soon_threadsafe(self._task[0].cancel)
                error.database_was_silent = False in list(map(end_session, self._connections))


def _awaited_frames(coroutine: Any) -> Iterator[tuple[FrameType, int]]:
    """`Task.get_stack` has only the outermost frame of a coroutine that waits."""
    while frame := getattr(coroutine, "cr_frame", None):
        yield frame, frame.f_lineno
        coroutine = coroutine.cr_await


active_call: ContextVar[Call | None] = ContextVar("flu_call", default=None)


def current_attempt() -> int | None:
    """Which attempt of the running handler at its event this is, from 1. None outside a handler."""
    return call.attempt if (call := active_call.get()) else None
