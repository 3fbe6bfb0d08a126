"""Sends abandoned and parked events again, with the id that they had, and their bytes under today's masks."""

import contextlib
import time
from collections.abc import Collection
from typing import Any

from django.db import connections, transaction
from django.db.models import Max
from django.db.models.functions import Length
from django.utils import timezone

from flu_django.broker.publisher import Outcomes, in_windows
from flu_django.capture.build.lookup import is_ours
from flu_django.capture.remasking import remasked
from flu_django.conf import get_settings, require_enabled
from flu_django.consumers.queue.late import OvertakenError, could_undo
from flu_django.db.tables import chunks, own_rows
from flu_django.delivery import backlog, batches
from flu_django.delivery.overtaking import FailedKeys, events_in
from flu_django.delivery.pending import buffer_of
from flu_django.delivery.table import OutboxTable
from flu_django.events import wire
from flu_django.events.event import Event
from flu_django.events.message import HANDLER_HEADER, OVERTAKEN_HEADER, PARKED_HEADER, Message
from flu_django.exceptions import OutageError
from flu_django.models.failures import AbandonedEvent, FailedEvent, ParkedEvent
from flu_django.operations.publishing import TimedPublisher
from flu_django.operations.selections import Selection, Step, Steps
from flu_django.workers import claims

OVERTAKEN = "A later event of the same key has gone ahead, and a retry could undo that one."

_READ_TOGETHER = 500
_MAX_MESSAGE_ID_BYTES = 255
# How long the rows of a retry that was killed are left alone, besides the time that a silent broker is given.
_CLAIM_SECONDS = 30.0
_POLL_SECONDS = 0.05


def retry(selection: Selection, *, overtaken: bool = False) -> Steps:
    """Oldest first. Raises OutageError where the broker stops answering, and leaves the rest alone.

    While another retry has some of the rows, it waits, and its steps are empty. To go on would break their order.
    """
    require_enabled()
    model = selection.table.model
    outboxes = [OutboxTable(each) for each in backlog.migrated_outboxes()] if model is AbandonedEvent else []
    for outbox in outboxes:
        batches.build_all(outbox)
    with contextlib.closing(TimedPublisher(get_settings())) as publisher:
        for batch in selection.batches(_READ_TOGETHER):
            sizes = dict(selection.rows(batch).values_list("pk", Length("body")))
            for window in in_windows((number, sizes.get(number, 0)) for number in batch):
                names = [f"{model._meta.label} {number}" for number in window]
                while True:
                    with claims.held(names, _CLAIM_SECONDS + 2 * publisher.patience) as ours:
                        if len(ours) == len(names):
                            _mark_by_waiting_events(selection.rows(window).values_list("key", flat=True), outboxes)
                            step, outage = _send(selection, window, publisher, overtaken=overtaken)
                            break
                    time.sleep(_POLL_SECONDS)
                    yield Step()
                yield step
                if outage:
                    raise outage


def what_follows(model: type[FailedEvent]) -> str:
    """After a retry that was sent."""
    if model is ParkedEvent:
        return "Each is back in its queue. One that fails again is deferred, if its queue allows a second attempt."
    return "Each is back in the outbox, to be sent next. One that is refused again is abandoned again."


def _mark_by_waiting_events(keys: Collection[str], outboxes: list[OutboxTable]) -> None:
    """An abandoned event would join the outbox behind those."""
    abandoned = FailedKeys(AbandonedEvent.objects)
    for outbox in outboxes:
        waiting = outbox.waiting().filter(key__in=set(keys)).values_list("key", "routing_key")
        for newest in chunks(number for _, _, number in waiting.annotate(Max("id")).order_by()):
            abandoned.mark(event for _, event in events_in(outbox.rows().filter(pk__in=newest)))


def _send(
    selection: Selection, window: list[int], publisher: TimedPublisher, *, overtaken: bool
) -> tuple[Step, OutageError | None]:
    # Read only now: whoever had a row before may have sent it and deleted it.
    events = {row: wire.decode_or_none(bytes(row.body)) for row in selection.rows(window).order_by("pk").defer("error")}
    kept: dict[Any, Exception] = {
        row: OvertakenError(OVERTAKEN) for row in events if row.overtaken_by and not overtaken
    }
    rows = {_to_message(row, events[row], overtaken=overtaken): row for row in _in_order(events) if row not in kept}
    if selection.table.model is AbandonedEvent:
        kept |= {row: fault.error for message, row in rows.items() if (fault := wire.find_fault(message))}
        outcomes = _put_in_outbox({message: row for message, row in rows.items() if row not in kept})
    else:  # Our limits do not bind a parked message, which the broker has carried once already.
        outcomes = publisher.publish(list(rows))
        kept |= {rows[message]: refusal for message, refusal in outcomes.refused.items()}
        sent = [rows[message] for message in outcomes.confirmed]
        _unpark(
            sent, watched=[row for row in sent if not overtaken and (event := events[row]) and could_undo(row, event)]
        )
    done = [rows[message].pk for message in outcomes.confirmed]
    unsent = len(events) - len(done) - len(kept) if outcomes.outage else 0
    return Step(len(window) - unsent, done, kept), outcomes.outage


def _in_order(events: dict[Any, Event | None]) -> list[Any]:
    """An event that has failed twice has a newer row than those that came after it."""
    sequences = {row: event.sequence for row, event in events.items() if event and event.sequence}
    by_sequence = iter(sorted(sequences, key=sequences.__getitem__))
    return [next(by_sequence) if row in sequences else row for row in events]


def _to_message(row: Any, event: Event | None, *, overtaken: bool) -> Message:
    fits = 0 < len(row.event_id.encode()) <= _MAX_MESSAGE_ID_BYTES
    message_id = row.event_id if fits else f"parked-{row.pk}"
    body, is_parked = bytes(row.body), isinstance(row, ParkedEvent)
    if event and (not is_parked or is_ours(event)):  # What another service may show is for that service to say.
        body = remasked(body)
    headers = wire.headers_of(body)
    if is_parked:
        headers |= {PARKED_HEADER: str(row.pk), HANDLER_HEADER: row.handler}
        headers |= {OVERTAKEN_HEADER: row.overtaken_by} if overtaken else {}
    key = row.key or None
    return Message(
        message_id, row.routing_key, body, key, headers, row.queue, repeat=True, overtaken_by=row.overtaken_by
    )


def _put_in_outbox(rows: dict[Message, AbandonedEvent]) -> Outcomes:
    table = own_rows(AbandonedEvent)
    with transaction.atomic(table.db):
        locked = table.filter(pk__in=[row.pk for row in rows.values()]).order_by("pk").select_for_update()
        present = set(locked.values_list("pk", flat=True))
        table.filter(pk__in=present).only("pk").delete()
        if messages := [message for message, row in rows.items() if row.pk in present]:
            buffer_of(connections[table.db]).add(messages)
    return Outcomes(confirmed=messages)


def _unpark(sent: list[ParkedEvent], watched: list[ParkedEvent]) -> None:
    """The rows of those that are watched stay out of sight. An event that has failed again has a new row by now."""
    table = own_rows(ParkedEvent)
    table.filter(pk__in=[row.pk for row in watched]).update(retried_at=timezone.now())
    table.filter(pk__in=[row.pk for row in sent]).only("pk").delete()
