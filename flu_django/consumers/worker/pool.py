"""A worker's handler threads, which all of its queues share."""

import contextlib
import threading
import time
from collections.abc import Callable
from operator import attrgetter
from queue import Empty, SimpleQueue
from typing import Any, Protocol

from django.db import connections

from flu_django.threads import start_thread

# A thread that has had no work for this long closes its database connections.
IDLE_SECONDS = 2.0
# Or a worker with many queues would open a connection on each thread just to find their tables empty.
_MAX_SYNCS = 2
_NEVER = float("inf")
_LOAD = attrgetter("load")


class Source(Protocol):
    """A queue. The pool asks it under its lock, and asks again when it offers or at the time that it has named."""

    # How many threads its handlers have, and how many they may have.
    load: int
    concurrency: int

    def take_run(self, now: float) -> "Work | float":
        """Handlers to call now, or when there will be some on the monotonic clock."""

    def take_sync(self, now: float) -> "Work | float":
        """Likewise, for the short visits to the table of deferred events."""


class Work:
    """`perform(subject)` says whether it succeeded. Then `conclude(subject, succeeded)` is called under the lock."""

    __slots__ = ("conclude", "is_run", "perform", "source", "subject")

    def __init__(
        self, source: Source, subject: Any, perform: Callable[[Any], bool], conclude: Callable[[Any, bool], None]
    ) -> None:
        self.source, self.subject, self.perform, self.conclude = source, subject, perform, conclude
        self.is_run = False


class Pool:
    """A free thread goes to the queue that has the fewest, and among equals to each in turn.

    Threads start as they are needed, and the one that worked last works next, so that the others can stay idle. There
    is one more than `size`, so that events are still deferred and acked while each of the others is in a handler.
    """

    def __init__(self, size: int, fail: Callable[[BaseException], None]) -> None:
        """`fail` is given what a thread raises, which is a fault of the package's own."""
        self.lock = threading.Lock()
        self._fail = fail
        self._free_runs, self._free_syncs, self._unstarted = size, _MAX_SYNCS, size + 1
        self._idle: list[SimpleQueue[Work | None]] = []
        # The sources that may have a run, and those that may have a sync, in the order of their turns.
        self._may_run: dict[Source, None] = {}
        self._may_sync: dict[Source, None] = {}
        self._alarms: dict[Source, float] = {}
        self._alarm_at = _NEVER
        self._alarms_changed = threading.Condition(self.lock)
        self._is_closed = False

    def offer(self, source: Source) -> None:
        """Say, under the lock, that the source may have work."""
        self._may_run[source] = self._may_sync[source] = None
        self._hand_out()

    def replace(self, work: Work) -> None:
        """Start a thread in place of one that will not come back from its run, with this as its first work."""
        work.is_run = True
        self._start(work)

    def keep_time(self, seconds: float) -> None:
        """Ask the sources again at the times that they named, for this long."""
        until = time.monotonic() + seconds
        with self.lock:
            while (now := time.monotonic()) < until:
                for source in [source for source, at in self._alarms.items() if at <= now]:
                    del self._alarms[source]
                    self.offer(source)
                self._alarm_at = min([until, *self._alarms.values()])
                self._alarms_changed.wait(self._alarm_at - now)

    def close(self) -> None:
        with self.lock:
            self._is_closed = True
            while self._idle:
                self._idle.pop().put(None)

    def _hand_out(self) -> None:
        while (self._idle or self._unstarted) and (work := self._next_work()):
            if self._idle:
                self._idle.pop().put(work)
            else:
                self._unstarted -= 1
                self._start(work)

    def _next_work(self) -> Work | None:
        while not self._is_closed:
            if self._may_sync and self._free_syncs:
                source = next(iter(self._may_sync))
                del self._may_sync[source]
                if isinstance(answer := source.take_sync(time.monotonic()), Work):
                    self._free_syncs -= 1
                    return answer
            elif self._may_run and self._free_runs:
                source = min(self._may_run, key=_LOAD)
                del self._may_run[source]
                if isinstance(answer := source.take_run(time.monotonic()), Work):
                    if source.load < source.concurrency:
                        self._may_run[source] = None
                    self._free_runs, answer.is_run = self._free_runs - 1, True
                    return answer
            else:
                break
            if answer < self._alarms.get(source, _NEVER):
                self._alarms[source] = answer
                if answer < self._alarm_at:
                    self._alarm_at = answer
                    self._alarms_changed.notify()
        return None

    def _start(self, work: Work) -> None:
        start_thread("flu-handler", self._serve, work)

    def _serve(self, work: Work | None) -> None:
        mailbox: SimpleQueue[Work | None] = SimpleQueue()
        try:
            while work:
                work = self._perform(work, mailbox) or (None if self._is_closed else _await_work(mailbox))
        except BaseException as error:
            self._fail(error)
        finally:
            connections.close_all()

    def _perform(self, work: Work, mailbox: SimpleQueue[Work | None]) -> Work | None:
        """Returns this thread's next work, or leaves its mailbox with the idle ones."""
        try:
            succeeded = work.perform(work.subject)
        except BaseException as error:  # The worker stops, and must not wait for this work meanwhile.
            succeeded = False
            self._fail(error)
        with self.lock:
            work.conclude(work.subject, succeeded)
            if work.is_run:
                self._free_runs += 1
            else:
                self._free_syncs += 1
            self._may_run[work.source] = self._may_sync[work.source] = None
            if following := self._next_work():
                if self._may_run or self._may_sync:
                    self._hand_out()
            else:
                self._idle.append(mailbox)
            return following


def _await_work(mailbox: SimpleQueue[Work | None]) -> Work | None:
    with contextlib.suppress(Empty):
        return mailbox.get(timeout=IDLE_SECONDS)
    connections.close_all()
    return mailbox.get()
