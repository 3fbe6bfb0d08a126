"""Direct delivery. One thread owns the broker's connection, so the application only ever waits on a condition."""

import contextlib
import itertools
import logging
import threading
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator

from django.db import connections

from flu_django import signals
from flu_django.broker.publisher import WINDOW_EVENTS, Outcomes, Publisher, windows
from flu_django.conf import Settings
from flu_django.delivery.abandonment import Abandoned, abandon
from flu_django.delivery.direct.pending import Buffer, Pending, PendingEvents
from flu_django.delivery.retries import Backoff, delay_after_refusal, log_refusal
from flu_django.events.message import Fault, Message
from flu_django.events.scopes import Tally
from flu_django.exceptions import OutageError

logger = logging.getLogger("flu_django")

# While nobody waits, batches are spaced: the broker's disk syncs compete with the database's.
_BATCH_SPACING_SECONDS = 0.05
_TICK_SECONDS = 1.0
_ABANDONED_TOGETHER = 100


class Sender:
    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self.pending = PendingEvents()
        self._publisher = Publisher(settings)
        # Reentrant, because a signal handler may publish or exit on a thread that holds it.
        self._lock = threading.RLock()
        self._to_send = threading.Condition(self._lock)
        self._to_abandon = threading.Condition(self._lock)
        self._settled = threading.Condition(self._lock)
        self._doomed: deque[tuple[Pending, Fault]] = deque()
        self._threads: dict[str, threading.Thread] = {}
        self._outage: OutageError | None = None
        self._backoff = Backoff()
        self._last_batch_at = float("-inf")
        self._waiters = 0
        self._idle = False
        self._stopped = False

    # The application's side.

    def submit(self, messages: list[Message], scope_tally: Tally | None) -> None:
        """Take committed events. Outside a scope, wait for their confirms."""
        limit = self.settings.max_pending_events
        with self._lock:
            buffer = self.pending.own_buffer()
            taken = 0
            try:
                # In portions, so that other threads' events are not queued behind the whole of a huge commit.
                while len(buffer.queued) + len(messages) - taken > limit and not self._outage:
                    portion = messages[taken : taken + max(0, limit - len(buffer.queued))]
                    taken += len(portion)
                    self._enqueue(portion, buffer, scope_tally)
                    self._await(lambda: len(buffer.queued) <= limit // 2)
            finally:
                self._enqueue(messages[taken:], buffer, scope_tally)
            if scope_tally is None:
                self.await_confirms(buffer.tally)
            if self._outage:
                self._shed_overflow(buffer)

    def await_confirms(self, tally: Tally) -> None:
        """The wait of a commit or a scope's end: not through an outage, and not for a refused event."""
        with self._lock:
            self._await(lambda: not tally.awaited)

    def flush(self, tally: Tally | None, timeout: float) -> int:
        with self._lock:
            counted = tally or self.pending.own_buffer().tally
            with self._waiting():
                self._settled.wait_for(lambda: not counted.unsettled, min(timeout, threading.TIMEOUT_MAX))
            return counted.unsettled

    def stop(self, *, patient: bool = True) -> None:
        """Deliver what the broker will take, and abandon the rest. If `patient`, wait through a known outage too."""
        tally = self.pending.tally
        with self._lock:
            if patient:
                self._await_progress(lambda: not tally.unsettled)
            else:
                self._await(lambda: not tally.awaited)
            self._stopped = True
            error = OutageError(
                f"The process ended before the broker confirmed the event. {self._outage or ''}".strip()
            )
            self._doomed += [(pending, Fault("shutdown", error)) for pending in self.pending.take_all()]
            self._to_send.notify()
            self._to_abandon.notify()
        while self._abandon_some():  # On this thread: at exit, no other is sure to run.
            pass
        for thread in self._threads.values():
            if thread is not threading.current_thread() and not (thread.name == "flu-sender" and self._outage):
                thread.join(self.settings.timeout)

    def _enqueue(self, messages: list[Message], buffer: Buffer, scope_tally: Tally | None) -> None:
        for pending in self.pending.add(messages, buffer, scope_tally):
            assert pending.message.fault
            self._doom([pending], pending.message.fault)
        if self.pending.queued:
            self._start("flu-sender", self._send_for_ever)
            if self._idle:
                self._to_send.notify()

    def _await(self, done: Callable[[], bool]) -> None:
        if not self._await_progress(lambda: done() or self._outage is not None):
            self._begin_outage(OutageError(f"The broker confirmed nothing in {self.settings.timeout:g} s."))

    def _await_progress(self, done: Callable[[], bool]) -> bool:
        """Wait until `done`, for as long as the broker keeps answering."""
        if done():
            return True
        started = time.monotonic()
        with self._waiting():
            while not done():
                left = max(started, self._publisher.answered_at) + self.settings.timeout - time.monotonic()
                if left <= 0:
                    return False
                self._settled.wait(left)
        return True

    @contextlib.contextmanager
    def _waiting(self) -> Iterator[None]:
        self._waiters += 1
        self._to_send.notify()
        try:
            yield
        finally:
            self._waiters -= 1

    def _start(self, name: str, work: Callable[[], None]) -> None:
        if name not in self._threads:
            thread = threading.Thread(target=work, name=name, daemon=True)
            # Python refuses new threads once it is exiting; `stop` then abandons what is left.
            with contextlib.suppress(RuntimeError):
                thread.start()
                self._threads[name] = thread

    # The sending thread.

    def _send_for_ever(self) -> None:
        while (batch := self._next_batch()) is not None:
            if batch:
                self._record(self._publisher.publish(batch))
            else:
                self._publisher.tick()
            signals.notify(signals.pending_counted, count=self.pending.tally.unsettled)
        signals.notify(signals.pending_counted, count=0)
        self._publisher.close()

    def _next_batch(self) -> list[Message] | None:
        """Wait for events to send. Gives none when a heartbeat is due, and None after `stop`."""
        with self._lock:
            tick_at = time.monotonic() + _TICK_SECONDS
            while not self._stopped:
                now = time.monotonic()
                wake_at = min(tick_at, self.pending.requeue_retries(now) or tick_at)
                if queued := self.pending.queued:
                    hurried = self._waiters or len(queued) >= WINDOW_EVENTS // 2
                    pause = self._backoff.seconds or (0 if hurried else _BATCH_SPACING_SECONDS)
                    send_at = self._last_batch_at + pause
                    if send_at <= now:
                        return next(windows(itertools.islice(queued, self._backoff.batch_size)))
                    wake_at = min(wake_at, send_at)
                if tick_at <= now:
                    return []
                self._idle = not queued
                self._to_send.wait(wake_at - now)
                self._idle = False
        return None

    def _record(self, outcomes: Outcomes) -> None:
        with self._lock:
            self._last_batch_at = time.monotonic()
            for message in outcomes.confirmed:
                if pending := self.pending.take(message):
                    pending.settle()
            for message, refusal in outcomes.refused.items():
                if pending := self.pending.take(message):
                    self._spend_attempt(pending, refusal)
            self._backoff.note(outage=outcomes.outage is not None)
            if outcomes.outage:
                self._begin_outage(outcomes.outage)
                self._shed_overflow()
            elif self._outage:
                self._outage = None
                logger.info("The broker answers again; sending %d waiting events.", len(self.pending.queued))
            self._settled.notify_all()

    def _spend_attempt(self, pending: Pending, refusal: Exception) -> None:
        pending.attempts += 1
        if (delay := delay_after_refusal(pending.attempts, self.settings)) is None:
            self._doom([pending], Fault("refused", refusal))
            return
        log_refusal(pending.message, pending.attempts, refusal, self.settings)
        self.pending.retry_at(time.monotonic() + delay, pending)

    def _begin_outage(self, outage: OutageError) -> None:
        first, self._outage = self._outage is None, outage
        self._settled.notify_all()
        if first:
            logger.warning("%s Events wait in memory until the broker is back.", outage)

    def _shed_overflow(self, only: Buffer | None = None) -> None:
        limit = self.settings.max_pending_events
        if overflow := list(self.pending.take_overflow(limit, only)):
            error = OutageError(f"More than MAX_PENDING_EVENTS ({limit}) events waited out an outage. {self._outage}")
            self._doom(overflow, Fault("overflow", error))

    # The abandoning thread, apart so that a slow callback stalls no delivery.

    def _doom(self, events: Iterable[Pending], fault: Fault) -> None:
        for pending in events:
            pending.stop_awaiting()
            self._doomed.append((pending, fault))
        self._start("flu-abandoner", self._abandon_for_ever)
        self._to_abandon.notify()

    def _abandon_for_ever(self) -> None:
        while not self._stopped:
            with self._lock:
                self._to_abandon.wait_for(lambda: self._doomed or self._stopped)
            while self._abandon_some():
                pass
            connections.close_all()

    def _abandon_some(self) -> bool:
        with self._lock:
            taken = [self._doomed.popleft() for _ in range(min(len(self._doomed), _ABANDONED_TOGETHER))]
        abandon([Abandoned(pending.message, fault, pending.attempts) for pending, fault in taken], self.settings)
        with self._lock:
            for pending, _ in taken:
                pending.settle()
            self._settled.notify_all()
        return bool(taken)
