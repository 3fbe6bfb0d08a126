"""Takes one queue's events from a broker. Its loop goes on while handlers run, and never waits for a database."""

import threading
import time
from collections.abc import Callable, Mapping
from typing import Any

from flu_django.broker.protocol import ConsumerLink
from flu_django.conf import get_settings
from flu_django.consumers.handlers import subscriptions
from flu_django.consumers.intake.base import Intake
from flu_django.consumers.intake.connection import BrokerConnection
from flu_django.consumers.intake.meter import LagMeter
from flu_django.consumers.intake.prefetch import Prefetch
from flu_django.consumers.worker.pool import Pool
from flu_django.consumers.worker.schedule import Schedule
from flu_django.db.outages import RetriedStep
from flu_django.exceptions import OutageError
from flu_django.workers.registry import Worker

# The longest wait for the broker while there may be something to ack.
_TURN_SECONDS = 0.1
_HOLD_SECONDS = 0.5


class BrokerIntake(Intake):
    """A `workers.drain.WorkLoop`."""

    def __init__(self, name: str, worker: Worker, pool: Pool, may_handle: Callable[[], bool]) -> None:
        self.worker = worker
        self._connection = BrokerConnection(name, worker.priority)
        super().__init__(Schedule(name, worker.id, pool, may_handle, self._connection.wake))
        self._prefetch = Prefetch(name, worker.id)
        self._preparing = RetriedStep("Looking up the prefetch of earlier workers")
        self._lag = LagMeter(self._prefetch)
        self._is_ordered = get_settings().queue(name).ordered
        self._hold_until = float("inf")
        self._is_stopping = self._is_released = False
        self._running = threading.Lock()

    @property
    def outage(self) -> OutageError | None:
        return self._connection.outage

    def report_lag(self) -> dict[str, Any] | None:
        return self._lag.report()

    @property
    def has_urgent_notes(self) -> bool:
        return self._prefetch.has_narrowed or not (self.has_ended or self._connection.is_recorded.is_set())

    def write_notes(self) -> None:
        self._connection.write_notes()
        if self._prefetch.has_narrowed:
            self._prefetch.record_narrowing()

    def prepare(self) -> bool:
        if not self._prefetch.is_agreed:
            with self._preparing:
                self._prefetch.agree()
        return self._prefetch.is_agreed

    def stand_by(self) -> None:
        self._prefetch.forget()

    def run(self) -> None:
        with self._running:
            try:
                while not (self._is_released or self._take_turn()):
                    self.turned_at = time.monotonic()
            finally:
                self.schedule.close(for_good=True)
                self.schedule.forget()
                self.has_ended = True
                self._connection.hang_up()

    def stop(self) -> None:
        self.schedule.close(for_good=True)
        if all(subscription.atomic for subscription in subscriptions.registry[self.name]):
            # A slow handler's event then goes back with the others. If it does finish, the inbox skips the repeat.
            self._hold_until = min(self._hold_until, time.monotonic() + _HOLD_SECONDS)
        self._is_stopping = True
        self._connection.wake()

    def stranded(self) -> Mapping[str, int]:
        return {self.name: self.schedule.unfinished}

    def release(self) -> None:
        self._is_released = True
        self._connection.wake()
        with self._running:  # The loop closes its own connection.
            self._connection.close()

    def _take_turn(self) -> bool:
        """Says whether the loop is over."""
        self._connection.clear_wakeups()
        stopping, schedule = self._is_stopping, self.schedule
        if not schedule.may_handle():  # The housekeeper may be waiting for the database.
            schedule.close()
        try:
            if link := self._connection.link or (None if stopping else self._connection.connect()):
                return self._exchange_with(link, stopping=stopping)
        except OutageError as outage:
            schedule.forget()
            self._lag.forget()
            self._connection.lose(outage)
            return False
        if stopping and not schedule.is_busy:
            return True
        time.sleep(_TURN_SECONDS)
        return False

    def _exchange_with(self, link: ConsumerLink, *, stopping: bool) -> bool:
        """Only the link's calls are guarded, since any error there counts as an outage."""
        schedule = self.schedule
        if schedule.is_open:
            self._ack(link)
            if link.consuming and not schedule.holds_deliveries:
                self._prefetch.narrow(link)
            if not link.consuming and schedule.may_handle():  # Connecting may have outlasted the lease.
                self._prefetch.consume(link, self.worker.priority)
            schedule.defer_stale_lanes()
        elif self._withdraw(link) and stopping:
            return True
        if not stopping:
            self._connection.keep_bound(link)
        holds = schedule.holds_deliveries
        if not self._lag.seconds_left(is_active=holds or self.is_paused):
            self._lag.refresh(link, schedule.taken(), may_peek=self.is_paused and not holds and schedule.may_handle())
        with link.guarded():
            deliveries = link.receive(
                _TURN_SECONDS if holds or stopping else self._lag.seconds_left(is_active=self.is_paused)
            )
        if deliveries:
            schedule.add(list(map(self._job_maker.job_of, deliveries)), link.window)
        return False

    def _withdraw(self, link: ConsumerLink) -> bool:
        """Take no more events, and give back those that have not started. Says whether nothing is left to wait for."""
        is_busy = self.schedule.is_busy
        self._ack(link)
        if is_busy and not self._is_ordered:
            unstarted = self.schedule.take_unstarted()
            with link.guarded():
                link.cancel()
                link.give_back(unstarted)
        elif not is_busy or not self.schedule.may_handle() or time.monotonic() > self._hold_until:
            # Order survives only if all go back together: a quorum queue lines events up as they return, and on a
            # cancel it returns those in transit first.
            self.schedule.forget()
            with link.guarded():
                link.start_over()
        return not is_busy

    def _ack(self, link: ConsumerLink) -> None:
        if settled := self.schedule.take_settled():
            with link.guarded():
                link.ack(settled)
