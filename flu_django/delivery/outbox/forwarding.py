"""One batch of an outbox: read it, publish it, and delete, put off or abandon each row."""

import json
import logging
import time
from collections.abc import Iterable, Mapping, Sequence

from flu_django.broker.publisher import WINDOW_BYTES, Publisher
from flu_django.conf import Settings
from flu_django.db.errors import first_line
from flu_django.delivery import abandonment, retries
from flu_django.delivery.abandonment import Abandoned
from flu_django.delivery.outbox import sequences
from flu_django.delivery.outbox.rows import Row, fault_notes, to_message
from flu_django.delivery.outbox.table import Delay, Head, OutboxTable
from flu_django.events.message import Fault, Message
from flu_django.exceptions import OutageError, RefusedError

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
        self._settings = settings
        self._done: list[int] = []

    def forward_next(self) -> bool:
        """Deal with the oldest window of rows. Says whether more are due already."""
        self._delete_done()  # If deleting keeps failing, the same window must not be sent for ever.
        limit = self.backoff.batch_size
        if not (heads := self.table.heads(limit)):
            return False
        ids = _choose(heads)
        return self.forward(ids) or len(ids) < len(heads) or len(heads) == limit

    def forward(self, ids: Sequence[int]) -> bool:
        """Says whether it left some of these rows for the next batch."""
        if (offset := sequences.reserve(self.table.database, ids)) is None:
            return True
        rows = {to_message(row, offset): row for row in self.table.read(ids)}
        faulty = {message: row for message, row in rows.items() if message.fault}
        try:
            if sound := [message for message in rows if not message.fault]:
                self.in_flight = len(sound)
                outcomes = self.publisher.publish(sound)
                self._note(outcomes.outage)
                self._done += [rows[message].id for message in outcomes.confirmed]
                self._delete_done()
                self._spend_attempts(outcomes.refused, rows, faulty)
        finally:
            self.in_flight = 0
        return bool(faulty) and self._abandon(faulty)

    def forget(self) -> None:
        """Another relay may have been at work, and the ids of rows that were sent may be those of new ones by now."""
        self._done = []
        self.table.forget()

    def stand_down(self) -> None:
        """Let go of the broker."""
        self.publisher.close()
        self._note(None)

    def _note(self, outage: OutageError | None) -> None:
        self.outage = outage
        self.backoff.note(failed=outage is not None)

    def _delete_done(self) -> None:
        if self._done:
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
        self.table.put_off(delays)

    def _abandon(self, faulty: Mapping[Message, Row]) -> bool:
        """The row goes last: until then it is the only record of its event."""
        events = [Abandoned(message, message.fault, row.attempts) for message, row in faulty.items() if message.fault]
        if self._settings.store_abandoned_events:
            unstored = abandonment.store(events)
            for message, error in unstored.items():
                _log_unstored(message, error)
            self.cannot_store = bool(unstored)
            self.table.put_off({faulty[each].id: _delay(STORE_AGAIN_SECONDS, each, faulty[each]) for each in unstored})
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


def _choose(heads: Iterable[Head]) -> list[int]:
    """One window. A retry goes without the unsent rows of its key, which would pass it if it were refused again."""
    ids: list[int] = []
    retried_keys = set()
    size = 0
    for head in heads:
        if head.put_off and head.key is not None:
            retried_keys.add(head.key)
        elif head.key in retried_keys:
            continue
        size += head.size
        if ids and size > WINDOW_BYTES:
            break
        ids.append(head.id)
    return ids


def _delay(seconds: float, message: Message, row: Row) -> Delay:
    notes = {**(row.notes or {}), **fault_notes(message.fault)} if message.fault else row.notes
    return Delay(seconds, row.attempts, json.dumps(notes))


def _log_unstored(message: Message, error: Exception) -> None:
    logger.error(
        "Storing abandoned event %s failed; it stays in the outbox and is tried again in %g s. %s",
        message.id,
        STORE_AGAIN_SECONDS,
        first_line(error),
        extra={"event_id": message.id, "routing_key": message.routing_key},
    )
