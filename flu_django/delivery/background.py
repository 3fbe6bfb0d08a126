"""Runs a sender on a thread of the application, for as long as this process holds the lease and events come.

Every other process only makes sure that somebody sends. A busy one asks on the connection that it has just committed
on, so it needs none of its own. Once it falls quiet, its thread asks until the events that it wrote are gone.
"""

import contextlib
import logging
import math
import threading
import time

from django.db import connections
from django.db.backends.base.base import BaseDatabaseWrapper

from flu_django.conf import Settings
from flu_django.db import unpooled
from flu_django.db.errors import first_line
from flu_django.db.outages import RetriedStep, close_connections
from flu_django.db.raw import unlogged
from flu_django.db.tables import has_table
from flu_django.db.transactions import is_idle
from flu_django.delivery.errands import start_turns
from flu_django.delivery.exiting import Exit
from flu_django.delivery.lease import SenderLease
from flu_django.delivery.retries import SWEEP_SECONDS
from flu_django.delivery.sender import Sender
from flu_django.forks import ForkLock
from flu_django.models.outbox import OutboxEvent
from flu_django.workers import activity

logger = logging.getLogger("flu_django")

# How long the holder goes on polling after the last event. A new holder must connect, and walk all dead rows once.
LINGER_SECONDS = 20.0
# While another process sends: how often commits ask whether it still does, and how soon after that the thread asks.
_ASK_SECONDS, _FOLLOW_UP_SECONDS = 0.25, 0.7
# So long after its last commit, the thread asks only as often as a sweep does.
_EAGER_SECONDS = 10.0
# A sender that works has taken every row that is older than this.
_STALE_SECONDS = 0.3
_EXIT_POLL_SECONDS = 0.03

_inside_sqlite = ForkLock()


class BackgroundSender:
    """For one database. Instants are on the monotonic clock, and no method raises over the database or the broker."""

    def __init__(self, database: str, settings: Settings, *, has_threads: bool = True) -> None:
        self._database = database
        self._settings = settings
        self._database_name = unpooled.database_name(database)
        self.sender = Sender(database, settings, has_threads=has_threads)
        self.lease = SenderLease(database, self.sender.table.destination or "")
        self._trouble = RetriedStep(f"Sending the outbox of {database!r}")
        # Reentrant, because a signal handler may publish or exit on a thread that holds it.
        self._lock = threading.RLock()
        self._thread: threading.Thread | None = None
        self._has_news, self._is_hurried = threading.Event(), threading.Event()
        self._turn_ended = threading.Event()
        self._committed_at = self._asked_at = self._busy_at = -math.inf
        self._look_at = math.inf
        # None until that is known. A sweep also meets databases that were never meant to have one.
        self._has_outbox: bool | None = None
        self._exit: Exit | None = None

    # The application's side.

    def note_commit(self, connection: BaseDatabaseWrapper) -> None:
        now = self._committed_at = time.monotonic()
        self._has_outbox = self._has_outbox or None  # It may have been migrated since.
        if not self.lease.is_held and now >= self._asked_at + _ASK_SECONDS and self._ask(connection, has_rows=True):
            self._look_at = math.inf  # It has just been asked, so the thread need not yet.
        self._look_by(now + _FOLLOW_UP_SECONDS)
        if self.lease.is_held and not self._has_news.is_set():
            self._has_news.set()

    def sweep(self, connection: BaseDatabaseWrapper) -> None:
        now = time.monotonic()
        if self._has_outbox is False or self.lease.is_held or now < self._asked_at + _ASK_SECONDS:
            return
        if not self._ask(connection, has_rows=False) or self.lease.is_held:
            self._look_by(now)
        elif self.lease.is_taken:  # Perhaps by a dead process. The next sweep comes first, unless this was the last.
            if now > self._committed_at + _EAGER_SECONDS:
                self._look_at = math.inf
            self._look_by(now + 1.5 * SWEEP_SECONDS)

    def follow_up(self) -> None:
        self._look_by(time.monotonic() + _FOLLOW_UP_SECONDS)

    def hurry(self) -> threading.Event:
        """Somebody waits, so the next batch is not held back to let it grow. Returns what the end of a turn sets."""
        if not self._is_hurried.is_set():
            self._is_hurried.set()
        return self._turn_ended

    def pause(self) -> None:
        """Give the lease up, since the process may be frozen from now on. A commit takes it again."""
        self.lease.release()

    def stop(self, *, patient: bool) -> None:
        self._exit = Exit(self.sender, self.lease, self._settings, patient=patient)
        if self._thread:
            self._look_by(time.monotonic())
        self._is_hurried.set()
        self._has_news.set()

    def join(self, deadline: float) -> None:
        """A thread that hangs on the broker is left behind, without its lease."""
        assert self._exit
        while (thread := self._thread) and thread is not threading.current_thread():
            if (left := min(self._exit.hangs_at, deadline) - time.monotonic()) <= 0:
                self._exit.give_up()
                self.lease.release(for_good=True)
                break
            thread.join(min(left, 0.1))
        activity.finish()

    def run_here(self, connection: BaseDatabaseWrapper) -> None:
        """In the place of `note_commit` and the exit, where no thread may be left behind."""
        self._has_outbox, self._thread = True, threading.current_thread()
        self.stop(patient=False)
        with unlogged(connection):
            while self._take_turn():
                pass

    def _ask(self, connection: BaseDatabaseWrapper, *, has_rows: bool) -> bool:
        """Take the lease if nobody has it. False if this connection cannot be used for that."""
        if not is_idle(connection):
            return False
        self._asked_at = time.monotonic()
        try:
            with unlogged(connection):
                if not self.lease.look() and (has_rows or self.sender.table.oldest_age() is not None):
                    self.lease.take()
        except Exception:  # The thread meets it too, and reports it.
            return False
        self._has_outbox = True
        if self.lease.is_held:
            self._has_news.set()
        return True

    def _look_by(self, moment: float) -> None:
        with self._lock:
            is_sooner, self._look_at = moment < self._look_at, min(self._look_at, moment)
            if self._thread is None:
                self._thread = start_turns("flu-sender", self._take_turn)
            elif is_sooner and not self.lease.is_held:
                self._has_news.set()

    # The thread's side.

    def _take_turn(self) -> bool:
        """Says whether there is to be another."""
        self._has_news.clear()
        self._is_hurried.clear()
        rest, is_over = 1.0, unpooled.database_name(self._database) != self._database_name
        if not is_over and (self.lease.is_held or self._exit or time.monotonic() >= self._look_at):
            try:
                with self._own_connection(), self._trouble:
                    rest = self._work()
            except BaseException:
                self.sender.publisher.drop()  # It may be halfway through a batch.
                raise
            ended, self._turn_ended = self._turn_ended, threading.Event()
            ended.set()
            if self._trouble.error:
                self._look_by(time.monotonic() + rest)
        if is_over or (self._exit and self._exit.is_over(has_failed=self._trouble.error is not None)):
            return self._end(for_good=True)
        if self.lease.is_held:
            self._is_hurried.wait(0 if self._exit else self.sender.spacing)
            self._has_news.wait(rest)
            return True
        return self._stand_by()

    def _own_connection(self) -> contextlib.AbstractContextManager[None]:
        return unpooled.connected(self._database, lock=_inside_sqlite)

    def _work(self) -> float:
        """Returns how long to rest, if the lease is held."""
        if not self.lease.keep():
            self._look()
        rest = 0.0
        if self.lease.is_held:
            self._look_by(time.monotonic())  # Should the lease run out in a slow turn, the thread must not just end.
            if self.lease.take_is_new():
                self.sender.forget()
                self._busy_at = time.monotonic()
            rest = self.sender.take_turn(may_go_on=lambda: self.lease.is_held)
            activity.save_soon()
            if "ACCESS_REFUSED" in str(self.sender.outage) and time.monotonic() > self._committed_at + _EAGER_SECONDS:
                self._make_way()
            elif not self.sender.is_idle:
                self._busy_at = time.monotonic()
            elif time.monotonic() > self._busy_at + LINGER_SECONDS:
                self.lease.release()
                self._look()  # Another process may have counted on this one until now.
        if self._exit:
            self._exit.count() if self._has_outbox else self._exit.expect_none()
        return rest

    def _make_way(self) -> None:
        """A process that writes nothing, such as a consumer, may log in as a user who may not publish."""
        self._asked_at = self._look_at = time.monotonic() + 2 * SWEEP_SECONDS
        self.lease.release()

    def _look(self) -> None:
        with self._lock:
            now, self._look_at = time.monotonic(), math.inf
        if not self._find_outbox():
            return
        age = self.sender.table.oldest_age()
        if age is None or (not self.lease.look() and self.lease.take()):
            return
        if age > _STALE_SECONDS or now < self._committed_at + _STALE_SECONDS:
            self._look_by(now + (_FOLLOW_UP_SECONDS if now < self._committed_at + _EAGER_SECONDS else SWEEP_SECONDS))

    def _find_outbox(self) -> bool:
        if self._has_outbox is None:
            try:
                self._has_outbox = has_table(OutboxEvent, self._database) or self._has_outbox or False
            except Exception as error:  # Nothing has been written there, and a test may forbid its use.
                logger.debug("Database %r cannot be asked for an outbox: %s", self._database, first_line(error))
        return bool(self._has_outbox)

    def _stand_by(self) -> bool:
        self.sender.stand_down()
        if self._exit:
            time.sleep(_EXIT_POLL_SECONDS)
            return True
        close_connections()
        if (left := self._look_at - time.monotonic()) == math.inf:
            return self._end(for_good=False)
        self._has_news.wait(left)
        return True

    def _end(self, *, for_good: bool) -> bool:
        if for_good:
            if unpooled.database_name(self._database) == self._database_name:
                with self._own_connection():
                    self.lease.release(for_good=True)
            self.sender.stand_down()
            connections[self._database].close()
        with self._lock:
            if for_good or (self._look_at == math.inf and not self.lease.is_held):
                self._thread = None
            return self._thread is not None
