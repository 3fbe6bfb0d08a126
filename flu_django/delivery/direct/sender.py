"""Direct delivery. One thread owns the broker's connection, so the application only ever waits on a condition."""

import contextlib
import itertools
import logging
import threading
import time
from collections.abc import Callable, Iterator

from flu_django import signals
from flu_django.broker.publisher import WINDOW_EVENTS, Outcomes, Publisher, windows
from flu_django.conf import Settings
from flu_django.delivery.daemon import Daemon
from flu_django.delivery.direct.abandoner import Abandoner
from flu_django.delivery.direct.pending import Buffer, Pending, PendingEvents
from flu_django.delivery.retries import Backoff, delay_after_refusal, log_refusal
from flu_django.events.message import Fault, Message, failure_depth
from flu_django.events.scopes import Tally
from flu_django.exceptions import OutageError

logger = logging.getLogger("flu_django")

# While nobody waits, batches are spaced: the broker's disk syncs compete with the database's.
_BATCH_SPACING_SECONDS = 0.05
_TICK_SECONDS = 1.0
# Enough for a thread that rests between two tries. One that hangs on the broker is left behind.
_JOIN_IN_OUTAGE_SECONDS = 0.2


class Sender:
    """Nothing is logged under its lock, which every writer needs."""

    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self.pending = PendingEvents()
        self._publisher = Publisher(settings, self.pending.note_answer)
        # Reentrant, because a signal handler may publish or exit on a thread that holds it.
        self._lock = threading.RLock()
        self._to_send = threading.Condition(self._lock)
        self._settled = threading.Condition(self._lock)
        self._abandoner = Abandoner(settings, self._lock, self._settled)
        self._thread = Daemon("flu-sender", self._send_for_ever)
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
            taken, in_time = 0, True
            try:
                # In portions, so that other threads' events are not queued behind the whole of a huge commit.
                while len(buffer.queued) + len(messages) - taken > limit and in_time and not self._outage:
                    portion = messages[taken : taken + max(0, limit - len(buffer.queued))]
                    taken += len(portion)
                    self._enqueue(portion, buffer, scope_tally)
                    in_time = self._await(buffer.tally, lambda: len(buffer.queued) <= limit // 2 or self._outage)
            finally:
                self._enqueue(messages[taken:], buffer, scope_tally)
            if scope_tally is None and in_time:
                in_time = self._await_confirms(buffer.tally)
        if not in_time:
            self._suspect_outage()
        if self._stopped:  # By another thread, meanwhile.
            self._abandon_the_rest()
        abandoned = sum(1 for message in messages if message.fault) + self._shed_overflow(buffer)
        # Refused events are abandoned after their commit has returned, so later commits must wait for those.
        if (abandoned or self._abandoner.is_full) and not failure_depth.get():  # A callback would wait for itself.
            self._abandoner.make_room(abandoned)

    def await_confirms(self, tally: Tally) -> None:
        """The wait of a commit or a scope's end: not through an outage, and not for a refused event."""
        if not self._await_confirms(tally):
            self._suspect_outage()

    def flush(self, tally: Tally | None, timeout: float) -> int:
        with self._lock:
            counted = tally or self.pending.own_buffer().tally
            with self._waiting():
                self._settled.wait_for(lambda: not counted.unsettled, min(timeout, threading.TIMEOUT_MAX))
            return counted.unsettled

    def stop(self, *, patient: bool = True) -> None:
        """Deliver what the broker will take, and abandon the rest. If `patient`, wait through a known outage too."""
        if patient:
            self._await(self.pending.tally, self.pending.is_empty)
        else:
            self.await_confirms(self.pending.tally)
        self._abandon_the_rest()
        self._thread.join(_JOIN_IN_OUTAGE_SECONDS if self._outage else self.settings.timeout)

    def _abandon_the_rest(self) -> None:
        with self._lock:
            self._stopped = True
            why = f"The process ended before the broker confirmed the event. {self._outage or ''}"
            self._abandoner.add(self.pending.take_all(), Fault("shutdown", OutageError(why.strip())))
            self._to_send.notify()
            self._settled.notify_all()
        self._abandoner.stop()

    def _enqueue(self, messages: list[Message], buffer: Buffer, scope_tally: Tally | None) -> None:
        for pending in self.pending.add(messages, buffer, scope_tally):
            assert pending.message.fault
            self._abandoner.add([pending], pending.message.fault)
        if self.pending.queued:
            self._thread.ensure_running()
            if self._idle:
                self._to_send.notify()

    def _await_confirms(self, tally: Tally) -> bool:
        return self._await(tally, lambda: not tally.awaited or self._outage)

    def _await(self, tally: Tally, done: Callable[[], object]) -> bool:
        """Wait until `done`. Gives up once TIMEOUT passes with no answer to any event of this tally."""
        started = time.monotonic()
        with self._lock:
            while not done():
                left = max(started, tally.answered_at) + self.settings.timeout - time.monotonic()
                if left <= 0 or self._stopped:
                    return False
                with self._waiting():
                    self._settled.wait(left)
        return True

    @contextlib.contextmanager
    def _waiting(self) -> Iterator[None]:
        self._waiters += 1
        try:
            if self.pending.queued:
                self._thread.ensure_running()
                self._to_send.notify()
            yield
        finally:
            self._waiters -= 1

    def _suspect_outage(self) -> None:
        """After a wait in vain. A broker that is busy with other threads' events is not to blame."""
        with self._lock:
            if self._outage or self._stopped or time.monotonic() < self._publisher.answered_at + self.settings.timeout:
                return
            outage = self._outage = OutageError(f"The broker confirmed nothing in {self.settings.timeout:g} s.")
            self._settled.notify_all()
        _log_outage(outage)

    def _shed_overflow(self, only: Buffer | None = None) -> int:
        if not (outage := self._outage):
            return 0
        limit = self.settings.max_pending_events
        with self._lock:
            if overflow := list(self.pending.take_overflow(limit, only)):
                error = OutageError(f"More than MAX_PENDING_EVENTS ({limit}) events waited out an outage. {outage}")
                self._abandoner.add(overflow, Fault("overflow", error))
        return len(overflow)

    # The sending thread.

    def _send_for_ever(self) -> None:
        self._publisher.drop()  # A thread that died may have left it halfway through a batch.
        while (batch := self._next_batch()) is not None:
            if batch:
                outcomes = self._publisher.publish(batch)
                signals.notify(signals.events_confirmed, messages=outcomes.confirmed)  # Before a flush can return.
                self._record(outcomes)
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
            retried = [
                (pending, refusal)
                for message, refusal in outcomes.refused.items()
                if (pending := self.pending.take(message)) and self._spend_attempt(pending, refusal)
            ]
            earlier_outage, self._outage = self._outage, outcomes.outage
            self._backoff.note(failed=outcomes.outage is not None)
            self._shed_overflow()
            self._settled.notify_all()
        for pending, refusal in retried:
            log_refusal(pending.message, pending.attempts, refusal, self.settings)
        if outcomes.outage and not earlier_outage:
            _log_outage(outcomes.outage)
        elif earlier_outage and not outcomes.outage:
            logger.info("The broker answers again; sending %d waiting events.", len(self.pending.queued))

    def _spend_attempt(self, pending: Pending, refusal: Exception) -> bool:
        """Says whether the event will be sent again."""
        pending.attempts += 1
        if (delay := delay_after_refusal(pending.attempts, self.settings)) is None:
            self._abandoner.add([pending], Fault("refused", refusal))
        else:
            self.pending.retry_at(time.monotonic() + delay, pending)
        return delay is not None


def _log_outage(outage: OutageError) -> None:
    logger.warning("%s Events wait in memory until the broker is back.", outage)
