"""Abandons the sender's events in the background, with bounded memory however slow the application's callback is.

One thread records events: it logs and stores them. Another announces them to the callback and the signal.
"""

import logging
import threading
import time
from collections import deque
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from functools import partial

from django.db import connections

from flu_django.conf import Settings
from flu_django.db.trouble import close_connections
from flu_django.delivery import abandonment
from flu_django.delivery.abandonment import Abandoned
from flu_django.delivery.daemon import Daemon
from flu_django.delivery.direct.pending import Pending
from flu_django.events.message import Fault

logger = logging.getLogger("flu_django")

# How many events may wait for a step that cannot keep up, before further ones go without it.
MAX_WAITING = 10_000
_RECORDED_TOGETHER = 100


@dataclass(slots=True, eq=False)
class _Entry:
    pending: Pending
    fault: Fault
    # It has its row, or its callback has run. Until then this entry is the only copy of the event.
    is_safe: bool = False

    @property
    def abandoned(self) -> Abandoned:
        return Abandoned(self.pending.message, self.fault, self.pending.attempts)


class Abandoner:
    """It shares the sender's lock, and notifies `settled` once it is done with an event."""

    def __init__(self, settings: Settings, lock: threading.RLock, settled: threading.Condition) -> None:
        self._settings = settings
        self._lock = lock
        self._settled = settled
        self._changed = threading.Condition(lock)
        self._to_record: deque[_Entry] = deque()
        self._to_announce: deque[_Entry] = deque()
        self._recorder = Daemon("flu-recorder", partial(self._work, self._to_record, self._record_some))
        self._announcer = Daemon("flu-announcer", partial(self._work, self._to_announce, self._announce_next))
        # These count the events in a thread's hands too.
        self._unrecorded = self._unsafe = self._unsettled = 0
        self._made_safe = 0
        # When an event was last recorded, and when one last became safe, on the monotonic clock.
        self._recorded_at = self._moved_at = 0.0
        self._stopped = False
        if abandonment.has_listeners(settings):
            self._announcer.ensure_running()  # Python 3.12 starts none at exit, when a callback could hang the caller.

    @property
    def is_full(self) -> bool:
        return self._unsafe > MAX_WAITING

    def add(self, events: Iterable[Pending], fault: Fault) -> None:
        with self._lock:
            if not self._unsafe:
                self._moved_at = time.monotonic()
            for pending in events:
                pending.stop_awaiting()
                self._to_record.append(_Entry(pending, fault))
                self._unrecorded += 1
                self._unsafe += 1
                self._unsettled += 1
            if self._to_record:
                self._recorder.ensure_running()
                self._changed.notify_all()

    def make_room(self, added: int) -> None:
        """Slow down a writer that has `added` events faster than they become safe. Call it without the lock.

        It waits for TIMEOUT at most, or while as many as it added become safe. It does not wait for a step that hangs.
        """
        timeout = self._settings.timeout
        with self._lock:
            started, own_share = time.monotonic(), self._made_safe + added
            while self._unsafe > self._settings.max_pending_events:
                since = self._moved_at if self._made_safe < own_share else min(started, self._moved_at)
                if (left := since + timeout - time.monotonic()) <= 0:
                    break
                self._changed.wait(left)
            is_stuck = self._unsafe and time.monotonic() >= self._moved_at + timeout
        if is_stuck:
            self._give_up_past(MAX_WAITING, "abandoning has been stuck for TIMEOUT")

    def stop(self) -> None:
        """Finish what can be finished in a bounded time, and log the rest."""
        started = time.monotonic()
        while step := self._await_threads(started):
            step()
        with self._lock:
            self._stopped, is_stuck = True, self._unsettled > 0
            self._changed.notify_all()
        self._give_up_past(0, "the process is ending")
        if not is_stuck:
            for thread in (self._recorder, self._announcer):
                thread.join(self._settings.timeout)

    def _await_threads(self, started: float) -> Callable[[], bool] | None:
        """Returns a step that the caller must take itself, because no thread can be started as Python exits."""
        stages = [
            (self._to_record, self._recorder, self._record_some),
            (self._to_announce, self._announcer, self._announce_next),
        ]
        with self._lock:
            while self._unsettled:
                # Storing may take as long as it keeps moving. Callbacks get longer while they are the only record.
                since = max(started, self._recorded_at) if self._unrecorded else started
                patience = max(self._settings.timeout, self._settings.shutdown_timeout if self._unsafe else 0)
                if (left := since + patience - time.monotonic()) <= 0:
                    break
                for queue, thread, step in stages:
                    if queue and (self._stopped or not thread.ensure_running()):
                        return step
                self._changed.wait(min(left, threading.TIMEOUT_MAX))
        return None

    def _give_up_past(self, limit: int, why: str) -> None:
        with self._lock:
            unrecorded, unannounced = _take_past(self._to_record, limit), _take_past(self._to_announce, limit)
            self._unrecorded -= len(unrecorded)
        for entry in unrecorded:
            abandonment.log(entry.abandoned)
        self._skip([*unrecorded, *unannounced], why)

    def _work(self, queue: deque[_Entry], step: Callable[[], bool]) -> None:
        while not self._stopped:
            with self._lock:
                self._changed.wait_for(lambda: queue or self._stopped)
            while step():
                if any(each.errors_occurred for each in connections.all(initialized_only=True)):
                    close_connections()
            close_connections()

    def _record_some(self) -> bool:
        with self._lock:
            entries = [self._to_record.popleft() for _ in range(min(len(self._to_record), _RECORDED_TOGETHER))]
        if not entries:
            return False
        try:
            stored = abandonment.record([entry.abandoned for entry in entries], self._settings)
        except BaseException:
            with self._lock:
                self._to_record.extendleft(reversed(entries))
            raise
        has_listeners, too_many = abandonment.has_listeners(self._settings), []
        with self._lock:
            self._unrecorded, self._recorded_at = self._unrecorded - len(entries), time.monotonic()
            for entry in entries:
                if entry.pending.message in stored:
                    self._mark_safe(entry)
                if not has_listeners:
                    self._settle(entry)
                elif entry.is_safe and len(self._to_announce) >= MAX_WAITING:
                    too_many.append(entry)
                else:
                    self._queue_announcement(entry)
            self._changed.notify_all()
        self._skip(too_many, f"{MAX_WAITING:,} wait for it already")
        return True

    def _queue_announcement(self, entry: _Entry) -> None:
        if entry.is_safe and len(self._to_announce) >= self._settings.max_pending_events:
            entry.pending.message = replace(entry.pending.message, body=b"")  # It is read back from its row.
        self._to_announce.append(entry)
        self._announcer.ensure_running()

    def _announce_next(self) -> bool:
        with self._lock:
            if not self._to_announce:
                return False
            entry = self._to_announce.popleft()
        try:
            abandonment.announce(entry.abandoned, self._settings)
        finally:
            with self._lock:
                self._settle(entry)
        return True

    def _skip(self, entries: list[_Entry], why: str) -> None:
        if entries:
            with self._lock:
                stored = sum(entry.is_safe for entry in entries)
                for entry in entries:
                    self._settle(entry, is_progress=False)
            logger.error(
                "%d abandoned events are not passed to ON_PUBLICATION_FAILURE or event_abandoned, because %s. "
                "All are in the log, and %d are stored.",
                len(entries),
                why,
                stored,
            )

    def _mark_safe(self, entry: _Entry, *, is_progress: bool = True) -> None:
        if not entry.is_safe:
            entry.is_safe, self._unsafe = True, self._unsafe - 1
            if is_progress:
                self._made_safe, self._moved_at = self._made_safe + 1, time.monotonic()

    def _settle(self, entry: _Entry, *, is_progress: bool = True) -> None:
        self._mark_safe(entry, is_progress=is_progress)
        entry.pending.settle()
        self._unsettled -= 1
        self._changed.notify_all()
        self._settled.notify_all()


def _take_past(queue: deque[_Entry], limit: int) -> list[_Entry]:
    return [queue.pop() for _ in range(len(queue) - limit)][::-1]
