"""The one sender. Batch by batch it publishes an outbox, and then deletes, puts off or abandons each row."""

import contextlib
import json
import logging
import math
import time
from collections.abc import Callable, Mapping, Sequence
from functools import partial

from django.db import Error, router

from flu_django.broker.publisher import WINDOW_EVENTS
from flu_django.conf import Settings
from flu_django.db.errors import first_line
from flu_django.db.tables import has_table
from flu_django.delivery import abandonment, batches, overtaking, retries
from flu_django.delivery.abandonment import Abandoned
from flu_django.delivery.batches import Batch
from flu_django.delivery.errands import Errand, Runner
from flu_django.delivery.origins import destination_of
from flu_django.delivery.recording.recorder import Recorder
from flu_django.delivery.routing import RoutedPublisher
from flu_django.delivery.rows import Row, fate_notes
from flu_django.delivery.table import Delay, OutboxTable, State
from flu_django.events.message import Fault, Message
from flu_django.exceptions import OutageError, RefusedError
from flu_django.models.failures import AbandonedEvent
from flu_django.workers import activity

logger = logging.getLogger("flu_django")

POLL_SECONDS = 0.02
STORE_AGAIN_SECONDS = 30.0
MAX_REST_SECONDS = 1.0
_TICK_SECONDS = 1.0
# A batch costs the same queries and disk syncs whatever its size. So while events come fast, the next one is left to
# grow, for this long for each event of the last.
_SPACING_SECONDS, _MAX_SPACING_SECONDS = 0.005, 0.05


class Sender:
    """Whoever runs it holds a lease. Its methods raise over the outbox's database, and never over the broker.

    Unless it `takes_all`, it leaves the rows that were written for another broker or exchange.
    """

    def __init__(self, database: str, settings: Settings, *, takes_all: bool = False, has_threads: bool = True) -> None:
        self.table = OutboxTable(database, None if takes_all else destination_of(settings))
        self.publisher = RoutedPublisher(settings)
        self.outage: OutageError | None = None
        # Sent, and not yet deleted or put off. Other threads may read it.
        self.in_flight = 0
        self.cannot_store = False
        # As of the last turn: whether further rows are due already, and how long the next batch should be left to grow.
        self.has_more = False
        self.spacing = 0.0
        self._settings = settings
        self._backoff = retries.Backoff()
        self._send_at = self._tick_at = -math.inf
        self._had_rows = self._knows_leftovers = False
        # Confirmed or abandoned, which the table does not say yet.
        self._settled: list[int] = []
        # Confirmed, and yet to mark the abandoned events that they have passed.
        self._passing: list[Message] = []
        self._read_ahead: Batch | None = None
        self._recorder = Recorder(self.table, settings, has_thread=has_threads)
        self._abandoned_keys = overtaking.FailedKeys(AbandonedEvent.objects)
        self._announcing = Errand("Passing abandoned events to the failure callback")
        self._announcer = Runner("flu-announcer" if has_threads else None)

    @property
    def is_idle(self) -> bool:
        return not (self._had_rows or self.table.has_put_off) and self._announcing.is_done and self._recorder.is_done

    @property
    def history_trouble(self) -> str | None:
        return self._recorder.trouble

    def take_turn(self, may_go_on: Callable[[], bool] = lambda: True) -> float:
        """Returns how long to rest. `may_go_on` tells another thread whether the lease is still held."""
        if (now := time.monotonic()) >= self._tick_at:
            self._tick_at = now + _TICK_SECONDS
            self.publisher.tick()
        if not self._knows_leftovers:  # Those of an earlier sender.
            self._announcing.is_due = self._recorder.is_due = self.table.has_settled()
            self._knows_leftovers = True
        if now >= self._send_at:
            self.send_next()
            self._send_at = time.monotonic() + self._backoff.seconds
            if self.outage:
                self._abandon_overflow()
            # Events that the broker keeps waiting belong in the history all the same.
            self._recorder.is_due |= self._settings.keeps_history and bool(self.outage or self.table.has_put_off)
        self.run_errands(may_go_on)
        if self.has_more and not self.outage:
            return 0.0
        # Looking past many rows that wait takes time, and is done more rarely.
        return min(max(POLL_SECONDS, 2 * self.table.poll_seconds), MAX_REST_SECONDS)

    def send_next(self) -> bool:
        """Deal with the oldest window of rows. Says whether more are due already."""
        batch, self._read_ahead = self._read_ahead, None
        self._finish_settled()  # If that keeps failing, the same window must not be sent for ever.
        batch = batch or batches.read_oldest(self.table, self._backoff.batch_size)
        self._had_rows, self.has_more = bool(batch.rows), batch.has_more
        self.spacing = 0.0 if batch.has_more else min(_SPACING_SECONDS * (len(batch.rows) - 1), _MAX_SPACING_SECONDS)
        if not (batch.rows or batch.has_more):
            self._note(None, is_news=False)  # Nothing waits for the broker any more.
        self._send(batch)
        return batch.has_more

    def send(self, ids: Sequence[int]) -> None:
        if ids:
            self._send(batches.read(self.table, ids))

    def run_errands(self, may_go_on: Callable[[], bool] = lambda: True) -> None:
        announce = partial(self._announce_some, may_go_on)
        self._recorder.is_due |= self._announcing.poll(lambda: self._announcer.submit(announce))
        self._recorder.poll()

    def forget(self) -> None:
        """Another sender may have been at work, and the ids of rows that were sent may be those of new ones by now."""
        self._settled, self._read_ahead, self._knows_leftovers = [], None, False
        self.table.forget()
        self._abandoned_keys.expire()

    def stand_down(self) -> None:
        """Let go of the broker, and of the connections of idle threads."""
        self.publisher.close()
        self._note(None, is_news=False)
        self._announcer.rest(POLL_SECONDS)
        self._recorder.rest(POLL_SECONDS)

    def _send(self, batch: Batch) -> None:
        rows = batch.rows
        faulty = {message: row for message, row in rows.items() if message.fault}
        following = None

        def read_following() -> None:
            nonlocal following
            # The error is not the broker's. It is met again when that batch is read in its turn.
            with contextlib.suppress(Exception):
                following = batches.read_oldest(self.table, WINDOW_EVENTS, besides={row.id for row in rows.values()})

        self._recorder.offer(rows)
        try:
            if sound := [message for message in rows if not message.fault]:
                self.in_flight = len(sound)
                reads_ahead = batch.has_more and not self.outage
                outcomes = self.publisher.publish(sound, meanwhile=read_following if reads_ahead else None)
                self._note(outcomes.outage)
                if self._settings.store_abandoned_events:
                    passed = overtaking.mark_left_behind(rows, outcomes.confirmed)
                    self._put_off({rows[each].id: _delay(0, each, rows[each]) for each in passed}, rows)
                    self._passing += outcomes.confirmed
                self._settled += [rows[message].id for message in outcomes.confirmed]
                activity.note("published", len(outcomes.confirmed))
                self._finish_settled()
                self._spend_attempts(outcomes.refused, rows, faulty)
                if len(outcomes.confirmed) == len(rows):  # Otherwise it would overtake those that are left.
                    self._read_ahead = following
        finally:
            self.in_flight = 0
        if faulty:
            self._abandon(faulty)

    def _note(self, outage: OutageError | None, *, is_news: bool = True) -> None:
        if outage and not self.outage:
            # As text, since a handler may keep the record, and the error's traceback holds the batch.
            logger.warning("%s Events wait in the outbox of %r.", str(outage), self.table.database)
        elif self.outage and not outage and is_news:
            logger.info("The broker answers again; sending the outbox of %r.", self.table.database)
        self.outage = outage
        self._backoff.note(failed=outage is not None)

    def _mark_abandoned(self) -> None:
        """Before the rows of those that passed are deleted, so that neither an error nor a crash loses a mark."""
        try:
            overtaking.mark_abandoned(self._abandoned_keys, self._passing)
        except Error:
            if has_table(AbandonedEvent, router.db_for_write(AbandonedEvent)):
                raise
        self._passing = []

    def _finish_settled(self) -> None:
        if self._passing:
            self._mark_abandoned()
        if self._settled:
            self._recorder.finish(self._settled)
            self._settled = []

    def _spend_attempts(
        self, refused: Mapping[Message, RefusedError], rows: Mapping[Message, Row], faulty: dict[Message, Row]
    ) -> None:
        delays = {}
        for message, refusal in refused.items():
            row = rows[message]._replace(attempts=rows[message].attempts + 1)
            if (seconds := retries.delay_after_refusal(row.attempts, self._settings)) is not None:
                retries.log_refusal(message, row.attempts, refusal, self._settings)
                delays[row.id] = _delay(seconds, message, row)
            else:
                message.fault, faulty[message] = Fault("refused", refusal), row
                delays[row.id] = _delay(0, message, row)  # Noted, so that whatever happens next it is not sent again.
        self._put_off(delays, rows)

    def _put_off(self, delays: Mapping[int, Delay], rows: Mapping[Message, Row]) -> None:
        self.table.save([row for row in rows.values() if row.is_unsaved and row.id in delays])
        self.table.put_off(delays)

    def _abandon_overflow(self) -> None:
        if (limit := self._settings.max_pending_events) is None:
            return
        error = OutageError(f"More than MAX_PENDING_EVENTS ({limit}) events waited out an outage. {self.outage}")
        until = time.monotonic() + MAX_REST_SECONDS  # The lease must be renewed in between.
        while time.monotonic() < until and (heads := self.table.overflow(limit)):
            rows = batches.read(self.table, batches.choose(heads)).rows
            for message in rows:
                message.fault = message.fault or Fault("overflow", error)
            self._put_off({row.id: _delay(0, message, row) for message, row in rows.items()}, rows)
            self._abandon(rows)
            if self.cannot_store:
                break

    def _abandon(self, faulty: Mapping[Message, Row]) -> None:
        """The row stays until the application has been told, and the history has it."""
        events = [Abandoned(message, message.fault, row.attempts) for message, row in faulty.items() if message.fault]
        if self._settings.store_abandoned_events:
            unstored = abandonment.store(events)
            self._abandoned_keys.expire()
            for message, error in unstored.items():
                _log_unstored(message, error)
            self.cannot_store = bool(unstored)
            delays = {faulty[each].id: _delay(STORE_AGAIN_SECONDS, each, faulty[each]) for each in unstored}
            self._put_off(delays, faulty)
            events = [event for event in events if event.message not in unstored]
        for event in events:
            abandonment.log(event)
        rows = [faulty[event.message] for event in events]
        if rows and abandonment.has_listeners(self._settings):
            self.table.save([row for row in rows if row.is_unsaved])
            self.table.set_state([row.id for row in rows], State.ABANDONED)
            self._announcing.is_due = True
        else:
            self._settled += [row.id for row in rows]
            self._finish_settled()

    def _announce_some(self, may_go_on: Callable[[], bool]) -> bool:
        """On the announcer's thread. Says whether more may be left."""
        table = OutboxTable(self.table.database, self.table.destination)
        if not (heads := table.abandoned()):
            return False
        for message, row in batches.read(table, batches.choose(heads)).rows.items():
            if not may_go_on():
                return False
            if message.fault:
                abandonment.announce(Abandoned(message, message.fault, row.attempts), self._settings)
            table.set_state([row.id], State.SETTLED)
        return True


def _delay(seconds: float, message: Message, row: Row) -> Delay:
    notes = json.dumps({**(row.notes or {}), **news}) if (news := fate_notes(message)) else None
    return Delay(seconds, row.attempts, notes)


def _log_unstored(message: Message, error: Exception) -> None:
    logger.error(
        "Storing abandoned event %s failed; it stays in the outbox and is tried again in %g s. %s",
        message.id,
        STORE_AGAIN_SECONDS,
        first_line(error),
        extra={"event_id": message.id, "routing_key": message.routing_key},
    )
