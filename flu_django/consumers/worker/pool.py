"""A worker's handler threads, which all of its queues share."""

import contextlib
import threading
import time
from collections.abc import Callable
from queue import Empty, SimpleQueue
from typing import NamedTuple, Protocol

from django.db import close_old_connections, connections

# A thread that has had no work for this long closes its database connections.
IDLE_SECONDS = 2.0
# On a busy thread, the check after one event is the check before the next.
_FRESH_SECONDS = 0.1
_NEVER = float("inf")


class Source(Protocol):
    """A queue. The pool asks it under its lock."""

    @property
    def load(self) -> int:
        """How many threads its handlers have."""

    def take(self, now: float) -> "Work | float":
        """Something to do now, or when to ask again on the monotonic clock. After any other change it offers."""


class Work(NamedTuple):
    source: Source
    perform: Callable[[], bool]
    # Called under the lock, with the result of `perform`.
    conclude: Callable[[bool], None]


class Pool:
    """A free thread goes to the queue that has the fewest, and among equals to each in turn.

    Threads start as they are needed. The one that worked last works next, so that the others can stay idle.
    """

    def __init__(self, size: int) -> None:
        self.lock = threading.Lock()
        self._unstarted = size
        self._idle: list[SimpleQueue[Work | None]] = []
        self._offering: dict[Source, None] = {}
        self._alarms: dict[Source, float] = {}
        self._alarm_at = _NEVER
        self._alarms_changed = threading.Condition(self.lock)
        self._is_closed = False
        self._failure: BaseException | None = None
        self._thread = threading.local()

    def offer(self, source: Source) -> None:
        """Say, under the lock, that the source may have work."""
        self._offering[source] = None
        while self._offering and (self._idle or self._unstarted) and not self._is_closed:
            if work := self._next_work():
                if self._idle:
                    self._idle.pop().put(work)
                else:
                    self._unstarted -= 1
                    self._start(work)

    def replace(self, work: Work) -> None:
        """Start a thread in place of one that will not come back, with this as its first work."""
        self._start(work)

    def recycle_stale_connections(self) -> None:
        """As before a request. For a thread of the pool."""
        if time.monotonic() > getattr(self._thread, "worked_at", -_NEVER) + _FRESH_SECONDS:
            close_old_connections()

    def keep_time(self, seconds: float) -> None:
        """Ask the sources again at the times that they gave, for this long. Raises what a thread has failed with."""
        until = time.monotonic() + seconds
        with self.lock:
            while not self._failure and (now := time.monotonic()) < until:
                for source in [source for source, at in self._alarms.items() if at <= now]:
                    self._alarms.pop(source, None)
                    self.offer(source)
                self._alarm_at = min([until, *self._alarms.values()])
                self._alarms_changed.wait(self._alarm_at - now)
        if self._failure:
            raise self._failure

    def close(self) -> None:
        with self.lock:
            self._is_closed = True
            while self._idle:
                self._idle.pop().put(None)

    def _next_work(self) -> Work | None:
        source = min(self._offering, key=lambda each: each.load)
        del self._offering[source]
        if isinstance(answer := source.take(time.monotonic()), Work):
            self._offering[source] = None  # At the end of the line.
            return answer
        if answer < _NEVER:
            self._alarms[source] = answer
            if answer < self._alarm_at:
                self._alarm_at = answer
                self._alarms_changed.notify()
        return None

    def _start(self, work: Work) -> None:
        threading.Thread(target=self._serve, args=[work], name="flu-handler", daemon=True).start()

    def _serve(self, work: Work | None) -> None:
        mailbox: SimpleQueue[Work | None] = SimpleQueue()
        try:
            while work:
                self._perform(work, mailbox)
                work = None if self._is_closed else _await_work(mailbox)
        except BaseException as error:
            self._failure = error
        finally:
            connections.close_all()

    def _perform(self, work: Work, mailbox: SimpleQueue[Work | None]) -> None:
        try:
            result = work.perform()
        except BaseException as error:  # A bug of ours. The worker stops, and must not wait for this work meanwhile.
            result, self._failure = False, error
        self._thread.worked_at = time.monotonic()
        with self.lock:
            work.conclude(result)
            self._idle.append(mailbox)
            self.offer(work.source)


def _await_work(mailbox: SimpleQueue[Work | None]) -> Work | None:
    with contextlib.suppress(Empty):
        return mailbox.get(timeout=IDLE_SECONDS)
    connections.close_all()
    return mailbox.get()
