"""The process's thread that writes the history, so that nobody else waits for its table."""

import logging
import threading
import time
from collections import deque
from dataclasses import dataclass

from django.db import Error, router

from flu_django.broker.publisher import WINDOW_EVENTS, in_windows, windows
from flu_django.conf import get_settings
from flu_django.db import aside
from flu_django.db.errors import first_line
from flu_django.db.trouble import Trouble, close_connections
from flu_django.delivery.daemon import Daemon
from flu_django.delivery.recording import table
from flu_django.events.message import Message
from flu_django.models.history import RecordedEvent

logger = logging.getLogger("flu_django")

# While the table fails, hangs or is MAX_LAG_SECONDS behind, no more than this waits in memory.
MAX_WAITING_BYTES = 64 * 1024 * 1024
MAX_LAG_SECONDS = 60.0

# While nobody waits, writes are spaced: each commit competes with the application's for the disk.
_SPACING_SECONDS = 0.1
_RETRY_SECONDS = 1.0
# An idle thread holds no connection.
_LINGER_SECONDS = 1.0


@dataclass(slots=True, eq=False)
class Batch:
    bodies: list[bytes]
    size: int
    added_at: float
    # Its events are in a table too, so after a failure it is dropped.
    is_copy: bool
    is_stored: bool = False
    is_settled: bool = False


class Recorder:
    """Instants are on the monotonic clock. Nothing is logged under its lock."""

    def __init__(self) -> None:
        self._changed = threading.Condition(threading.RLock())
        self._thread = Daemon("flu-history", self._work)
        self._trouble = Trouble("Recording events in the history")
        # Those being written stay at its front until they are stored.
        self._batches: deque[Batch] = deque()
        self._waiting_bytes = 0
        self._waiters = 0
        self._dropped = 0
        self._writing_since: float | None = None
        self._written_at = float("-inf")
        self._is_idle = self._is_stopping = self._is_connected = False
        self._database = _database_name()

    @property
    def trouble(self) -> str | None:
        """Why the last write failed, or that the present one hangs."""
        if (since := self._writing_since) and (seconds := time.monotonic() - since) > get_settings().timeout:
            return f"A write has taken {seconds:.0f} s so far."
        return first_line(error) if (error := self._trouble.error) else None

    def start(self) -> None:
        """Ahead of the first confirm, which may come during the exit, when Python 3.12 starts no thread."""
        with self._changed:
            self._thread.ensure_running()

    def add(self, messages: list[Message]) -> None:
        """Keep these in memory until they are recorded. It never waits."""
        with self._changed:
            self._database = _database_name()
            is_first_drop = False
            if self._is_full():
                is_first_drop, self._dropped = not self._dropped, self._dropped + len(messages)
            else:
                for window in windows(messages):
                    self._append([message.body for message in window], is_copy=False)
            if self._thread.ensure_running() and self._is_idle:
                self._changed.notify_all()
        if is_first_drop:
            logger.error("The history cannot keep up, so further events are delivered without being recorded.")

    def offer(self, bodies: list[bytes]) -> Batch:
        """Try once to record events of which the caller keeps a copy. It never waits."""
        with self._changed:
            self._database = _database_name()
            batch = self._append(bodies, is_copy=True)
            self._thread.ensure_running()
            self._changed.notify_all()
            return batch

    def wait(self, batch: Batch, timeout: float) -> None:
        """Until it is settled, which is once it is stored or, as a copy, has failed."""
        with self._changed:
            self._waiters += 1
            try:
                self._changed.notify_all()
                self._changed.wait_for(lambda: batch.is_settled, timeout)
            finally:
                self._waiters -= 1

    def flush(self, timeout: float) -> None:
        """Wait for what has been added so far, unless there is trouble."""
        deadline = time.monotonic() + timeout
        with self._changed:
            last = self._batches[-1] if self._batches else None
            while last and not (last.is_settled or self.trouble) and (left := deadline - time.monotonic()) > 0:
                self.wait(last, min(left, _SPACING_SECONDS))

    def stop(self) -> None:
        """Wait for as long as each write takes less than TIMEOUT, and say what is lost."""
        with self._changed:
            self._is_stopping = True
            self._changed.notify_all()
            has_no_thread = self._batches and not self._thread.ensure_running()
        if has_no_thread:  # Python 3.12 starts none at exit.
            self._work()
        while True:
            written_at = self._written_at
            self._thread.join(get_settings().timeout)
            if self._written_at == written_at or not self._batches:
                break
        with self._changed:
            lost = self._dropped + sum(len(batch.bodies) for batch in self._batches if not batch.is_copy)
            self._dropped = 0
        _log_lost(lost)

    def _append(self, bodies: list[bytes], *, is_copy: bool) -> Batch:
        batch = Batch(bodies, sum(map(len, bodies)), time.monotonic(), is_copy)
        self._batches.append(batch)
        self._waiting_bytes += batch.size
        return batch

    def _is_full(self) -> bool:
        return self._waiting_bytes > MAX_WAITING_BYTES and (
            bool(self.trouble) or time.monotonic() > self._batches[0].added_at + MAX_LAG_SECONDS
        )

    # The thread.

    def _work(self) -> None:
        while True:
            is_last, batches = self._is_stopping, self._next_batches()
            if self._database != _database_name():
                self._settle(batches)
            elif batches:
                self._write(batches)
            is_last = is_last and (not self._batches or self._trouble.error is not None)
            self._is_connected = bool(batches) and not is_last
            if not self._is_connected:
                close_connections()
            if is_last:
                return

    def _next_batches(self) -> list[Batch]:
        """Waits until something is due. It gives none if that is to close the connection."""
        with self._changed:
            while not self._is_stopping and (left := self._due_at() - time.monotonic()) > 0:
                self._is_idle = not self._batches
                self._changed.wait(min(left, threading.TIMEOUT_MAX))
                self._is_idle = False
            return next(in_windows((batch, batch.size) for batch in self._batches), [])

    def _due_at(self) -> float:
        if self._batches:
            if any(batch.is_copy for batch in self._batches):  # The relay spaces its own tries.
                return self._written_at
            is_hurried = self._waiters or sum(len(batch.bodies) for batch in self._batches) >= WINDOW_EVENTS
            return self._written_at + (_RETRY_SECONDS if self._trouble.error else 0 if is_hurried else _SPACING_SECONDS)
        return self._written_at + _LINGER_SECONDS if self._is_connected else float("inf")

    def _write(self, batches: list[Batch]) -> None:
        self._writing_since = time.monotonic()
        with self._trouble.survived():
            try:
                with aside.apart(router.db_for_write(RecordedEvent)):
                    table.store([body for batch in batches for body in batch.bodies])
            except Error:
                raise
            except Exception as error:  # Such as a router's. The events must wait just the same.
                raise Error(first_line(error)) from error
            for batch in batches:
                batch.is_stored = True
        self._writing_since, self._written_at = None, time.monotonic()
        with self._changed:  # After a failure, copies that were waiting behind these are given up too.
            failed = [batch for batch in self._batches if batch.is_copy and self._trouble.error]
        self._settle(failed if self._trouble.error else batches)

    def _settle(self, batches: list[Batch]) -> None:
        with self._changed:
            for batch in batches:
                batch.is_settled = True
                self._batches.remove(batch)
                self._waiting_bytes -= batch.size
            lost = 0 if self._batches else self._dropped
            self._dropped -= lost
            self._changed.notify_all()
        _log_lost(lost)


def _database_name() -> object:
    return aside.database_name(router.db_for_write(RecordedEvent))


def _log_lost(count: int) -> None:
    if count:
        logger.error("%d events were delivered, but are missing from the history, which could not take them.", count)
