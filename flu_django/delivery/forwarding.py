"""One batch of an outbox: read it, publish it, and delete, put off or abandon each row."""

import json
import logging
import time
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace

from django.db import connections, router, transaction

from flu_django.broker.publisher import WINDOW_BYTES, WINDOW_EVENTS, Publisher, retry_delay
from flu_django.conf import Settings
from flu_django.delivery import abandonment, outbox, packets
from flu_django.delivery.abandonment import Abandoned
from flu_django.delivery.outbox_table import Delay, Head, OutboxTable, Row
from flu_django.events.message import Fault, Message
from flu_django.exceptions import OutageError, RefusedError
from flu_django.models.failures import AbandonedEvent
from flu_django.workers.databases import first_line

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
        # Sent, and not yet deleted or put off. Other threads may read it.
        self.in_flight = 0
        self.cannot_store = False
        self._settings = settings
        self._done: list[int] = []

    def forward_next(self) -> bool:
        """Deal with the oldest window of rows. Says whether more are due already."""
        self._delete_done()  # If deleting keeps failing, the same window must not be sent for ever.
        # After an outage one event probes the broker, so each try repeats one at most.
        limit = 1 if self.outage else WINDOW_EVENTS
        if not (heads := self.table.heads(limit)):
            return False
        ids = _choose(heads)
        return self.forward(ids) or len(ids) < len(heads) or len(heads) == limit

    def forward(self, ids: Sequence[int]) -> bool:
        """Says whether it left some of these rows to be abandoned in the next batch."""
        rows = {outbox.to_message(row): row for row in self.table.read(ids)}
        doomed = {message: row for message, row in rows.items() if message.fault}
        try:
            if sound := [message for message in rows if not message.fault]:
                self.in_flight = len(sound)
                outcomes = self.publisher.publish(sound)
                self.outage = outcomes.outage
                self._done += [rows[message].id for message in outcomes.confirmed]
                self._delete_done()
                self._spend_attempts(outcomes.refused, rows, doomed)
        finally:
            self.in_flight = 0
        return bool(doomed) and self._abandon(doomed)

    def stand_down(self) -> None:
        """Let go of the broker."""
        self.publisher.close()
        self.outage = None

    def _delete_done(self) -> None:
        if self._done:
            self.table.delete(self._done)
            self._done = []

    def _spend_attempts(
        self, refused: Mapping[Message, RefusedError], rows: Mapping[Message, Row], doomed: dict[Message, Row]
    ) -> None:
        delays = {}
        for message, refusal in refused.items():
            row = rows[message]._replace(attempts=rows[message].attempts + 1)
            if row.attempts < self._settings.max_attempts:
                abandonment.log_refusal(message, row.attempts, refusal, self._settings)
                delays[row.id] = _delay(retry_delay(row.attempts), message, row)
            else:
                message.fault, doomed[message] = Fault("refused", refusal), row
                delays[row.id] = _delay(0, message, row)  # Noted, so that whatever happens next it is not sent again.
        self.table.put_off(delays)

    def _abandon(self, doomed: Mapping[Message, Row]) -> bool:
        """The row goes last: until then it is the only record of its event."""
        events = [Abandoned(message, message.fault, row.attempts) for message, row in doomed.items() if message.fault]
        if self._settings.store_abandoned_events:
            unstored = _store(events)
            self.cannot_store = bool(unstored)
            self.table.put_off({doomed[each].id: _delay(STORE_AGAIN_SECONDS, each, doomed[each]) for each in unstored})
            events = [event for event in events if event.message not in unstored]
        until = time.monotonic() + _ANNOUNCING_SECONDS
        announced = 0
        for event in events:
            abandonment.log(event)
            abandonment.announce(event, self._settings)
            self._done.append(doomed[event.message].id)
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
    notes = {**(row.notes or {}), **outbox.fault_notes(message.fault)} if message.fault else row.notes
    return Delay(seconds, row.attempts, json.dumps(notes))


def _store(events: Sequence[Abandoned]) -> set[Message]:
    """Write the events' rows for the operator. Returns the messages whose rows cannot be written."""
    if len(events) > 1:
        # One row must not cost the others.
        return set() if _try_storing(events) is None else {each for event in events for each in _store([event])}
    if (error := _try_storing(events)) is None:
        return set()
    message = events[0].message
    logger.error(
        "Storing abandoned event %s failed; it stays in the outbox and is tried again in %g s. %s",
        message.id,
        STORE_AGAIN_SECONDS,
        first_line(error),
        extra={"event_id": message.id, "routing_key": message.routing_key},
    )
    return {message}


def _try_storing(events: Sequence[Abandoned]) -> Exception | None:
    connection = connections[router.db_for_write(AbandonedEvent)]
    try:
        if packets.fits(connection, sum(len(event.message.body) for event in events)):
            abandonment.store(events)
            return None
        for event in events:
            message = packets.storable(connection, event.message)
            with transaction.atomic(connection.alias):
                abandonment.store([Abandoned(replace(message, body=b""), message.fault or event.fault, event.attempts)])
                row = AbandonedEvent.objects.using(connection.alias).filter(event_id=message.id)
                packets.write_in_pieces(row, message.body)
    except Exception as error:
        return error
    return None
