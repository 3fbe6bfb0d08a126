"""One batch of an outbox: publish it, and delete, put off or abandon each row."""

import contextlib
import json
import logging
import time
from collections.abc import Mapping, Sequence

from flu_django.broker.publisher import WINDOW_EVENTS, Publisher
from flu_django.conf import Settings
from flu_django.db.errors import first_line
from flu_django.delivery import abandonment, retries
from flu_django.delivery.abandonment import Abandoned
from flu_django.delivery.outbox import batches
from flu_django.delivery.outbox.batches import Batch
from flu_django.delivery.outbox.history import OutboxHistory
from flu_django.delivery.outbox.rows import Row, fault_notes
from flu_django.delivery.outbox.table import Delay, OutboxTable
from flu_django.events.message import Fault, Message
from flu_django.exceptions import OutageError, RefusedError
from flu_django.workers import activity

logger = logging.getLogger("flu_django")

STORE_AGAIN_SECONDS = 30.0
# Slow failure callbacks get this long in each batch, so that the lease is renewed between them.
_ANNOUNCING_SECONDS = 0.5


class Forwarder:
    """Its methods raise over the outbox's database, and never over the broker."""

    def __init__(self, database: str, settings: Settings) -> None:
        self.table = OutboxTable(database)
        self.publisher = Publisher(settings)
        self.outage: OutageError | None = None
        self.backoff = retries.Backoff()
        # Sent, and not yet deleted or put off. Other threads may read it.
        self.in_flight = 0
        self.cannot_store = False
        self.history = OutboxHistory(database) if settings.keeps_history else None
        self._settings = settings
        self._done: list[int] = []
        # Those among the done that were confirmed, until the history has them.
        self._unrecorded: list[Message] = []
        self._read_ahead: Batch | None = None

    def forward_next(self) -> bool:
        """Deal with the oldest window of rows. Says whether more are due already."""
        batch, self._read_ahead = self._read_ahead, None
        self._delete_done()  # If deleting keeps failing, the same window must not be sent for ever.
        return self._forward(batch or batches.read_oldest(self.table, self.backoff.batch_size))

    def forward(self, ids: Sequence[int]) -> bool:
        """Says whether it left some of these rows for the next batch."""
        return self._forward(batches.read(self.table, ids))

    def forget(self) -> None:
        """Another relay may have been at work, and the ids of rows that were sent may be those of new ones by now."""
        self._done, self._unrecorded, self._read_ahead = [], [], None
        self.table.forget()
        if self.history:
            self.history.look_again()

    def stand_down(self) -> None:
        """Let go of the broker."""
        self.publisher.close()
        self._note(None)

    def _forward(self, batch: Batch) -> bool:
        rows = batch.rows
        faulty = {message: row for message, row in rows.items() if message.fault}
        following = None

        def read_following() -> None:
            nonlocal following
            # The error is not the broker's. It is met again when that batch is read in its turn.
            with contextlib.suppress(Exception):
                following = batches.read_oldest(self.table, WINDOW_EVENTS, besides={row.id for row in rows.values()})

        try:
            if sound := [message for message in rows if not message.fault]:
                self.in_flight = len(sound)
                reads_ahead = batch.has_more and not self.outage
                outcomes = self.publisher.publish(sound, meanwhile=read_following if reads_ahead else None)
                self._note(outcomes.outage)
                self._done += [rows[message].id for message in outcomes.confirmed]
                self._unrecorded += outcomes.confirmed
                activity.note("published", len(outcomes.confirmed))
                self._delete_done()
                self._spend_attempts(outcomes.refused, rows, faulty)
                if len(outcomes.confirmed) == len(rows):  # Otherwise it would overtake those that are left.
                    self._read_ahead = following
        finally:
            self.in_flight = 0
        return (bool(faulty) and self._abandon(faulty)) or batch.has_more

    def _note(self, outage: OutageError | None) -> None:
        self.outage = outage
        self.backoff.note(failed=outage is not None)

    def _delete_done(self) -> None:
        if self._done:
            if self.history:
                self.history.keep(self._unrecorded)
            self._unrecorded = []
            self.table.delete(self._done)
            self._done = []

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

    def _abandon(self, faulty: Mapping[Message, Row]) -> bool:
        """The row goes last: until then it is the only record of its event."""
        events = [Abandoned(message, message.fault, row.attempts) for message, row in faulty.items() if message.fault]
        if self._settings.store_abandoned_events:
            unstored = abandonment.store(events)
            for message, error in unstored.items():
                _log_unstored(message, error)
            self.cannot_store = bool(unstored)
            delays = {faulty[each].id: _delay(STORE_AGAIN_SECONDS, each, faulty[each]) for each in unstored}
            self._put_off(delays, faulty)
            events = [event for event in events if event.message not in unstored]
        until = time.monotonic() + _ANNOUNCING_SECONDS
        announced = 0
        for event in events:
            abandonment.log(event)
            abandonment.announce(event, self._settings)
            self._done.append(faulty[event.message].id)
            announced += 1
            if time.monotonic() > until:
                break
        self._delete_done()
        return announced < len(events)


def _delay(seconds: float, message: Message, row: Row) -> Delay:
    notes = json.dumps({**(row.notes or {}), **fault_notes(message.fault)}) if message.fault else None
    return Delay(seconds, row.attempts, notes)


def _log_unstored(message: Message, error: Exception) -> None:
    logger.error(
        "Storing abandoned event %s failed; it stays in the outbox and is tried again in %g s. %s",
        message.id,
        STORE_AGAIN_SECONDS,
        first_line(error),
        extra={"event_id": message.id, "routing_key": message.routing_key},
    )
