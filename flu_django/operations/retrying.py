"""Sends abandoned and parked events again, with the id and the bytes that they had."""

import contextlib
from collections.abc import Generator
from typing import Any, NamedTuple

from django.db import connections, transaction
from django.db.models.functions import Length

from flu_django.broker.publisher import Outcomes, in_windows
from flu_django.conf import get_settings, require_enabled
from flu_django.db.tables import own_rows
from flu_django.delivery.pending import buffer_of
from flu_django.events import wire
from flu_django.events.message import HANDLER_HEADER, PARKED_HEADER, Fault, Message
from flu_django.exceptions import FluError, OutageError
from flu_django.models.failures import AbandonedEvent, FailedEvent, ParkedEvent
from flu_django.operations.failures import Rows, in_batches
from flu_django.operations.publishing import TimedPublisher
from flu_django.workers import claims

_READ_TOGETHER = 500
_MAX_MESSAGE_ID_BYTES = 255
# How long the rows of a retry that was killed are left alone, besides the time that a silent broker is given.
_CLAIM_SECONDS = 30.0
_UNDER_WAY = "Another retry is sending it just now."


class UnderWayError(FluError):
    """Two retries met, as after a double click."""


class Retried(NamedTuple):
    row: FailedEvent
    # Why the row stays. None once the event is confirmed, or back in the outbox.
    error: Exception | None


def retry(rows: Rows) -> Generator[list[Retried], None, None]:
    """In batches, oldest first. Raises OutageError where the broker stops answering, and leaves the rest alone."""
    require_enabled()
    table = own_rows(rows.model).order_by("pk").defer("error")
    with contextlib.closing(TimedPublisher(get_settings())) as publisher:
        for batch in in_batches(rows, _READ_TOGETHER):
            for window in in_windows(table.filter(pk__in=batch).values_list("pk", Length("body"))):
                names = {f"{rows.model._meta.label} {number}": number for number in window}
                with claims.held(names, _CLAIM_SECONDS + 2 * publisher.patience) as ours:
                    # Read only now: whoever had a row before may have sent it and deleted it.
                    retried, outage = _send(list(table.filter(pk__in=[names[name] for name in ours])), publisher)
                others = table.filter(pk__in=[names[name] for name in names.keys() - ours]).defer("body")
                yield retried + [Retried(row, UnderWayError(_UNDER_WAY)) for row in others]
                if outage:
                    raise outage


def what_follows(model: type[FailedEvent]) -> str:
    """After a retry that was sent."""
    if model is ParkedEvent:
        return "Each is back in its queue, where its handler runs next. One that fails again is parked again."
    return "Each is back in the outbox, to be sent next. One that is refused again is abandoned again."


def _send(rows: list[Any], publisher: TimedPublisher) -> tuple[list[Retried], OutageError | None]:
    if not rows:
        return [], None
    model, messages = type(rows[0]), {_to_message(row): row for row in rows}
    faulty = {message: fault.error for message, row in messages.items() if (fault := _fault(message, row))}
    sound = [message for message in messages if message not in faulty]
    if model is AbandonedEvent:  # A parked message came from the broker, and need not be an event at all.
        outcomes = Outcomes(confirmed=sound)
        with transaction.atomic(using := own_rows(model).db):
            removed = _remove([messages[message] for message in sound])
            if kept := [message for message in sound if messages[message].pk in removed]:
                buffer_of(connections[using]).add(kept)
    else:
        outcomes = publisher.publish(sound)
        _remove([messages[message] for message in outcomes.confirmed])
    errors: dict[Message, Exception | None] = {**dict.fromkeys(outcomes.confirmed), **outcomes.refused, **faulty}
    return [Retried(row, errors[message]) for message, row in messages.items() if message in errors], outcomes.outage


def _to_message(row: Any) -> Message:
    fits = 0 < len(row.event_id.encode()) <= _MAX_MESSAGE_ID_BYTES
    message_id = row.event_id if fits else f"parked-{row.pk}"
    body = bytes(row.body)
    headers = wire.headers_of(body)
    if isinstance(row, ParkedEvent):
        headers |= {PARKED_HEADER: str(row.pk), HANDLER_HEADER: row.handler}
    return Message(message_id, row.routing_key, body, row.key or None, headers, row.queue, repeat=True)


def _fault(message: Message, row: FailedEvent) -> Fault | None:
    # Our limits do not bind a parked message, which the broker has carried once already.
    return wire.find_fault(message) if isinstance(row, AbandonedEvent) else None


def _remove(rows: list[Any]) -> set[int]:
    """Delete the rows, but for one that records a new failure by now. Returns the numbers of those deleted."""
    if not rows:
        return set()
    table, as_read = own_rows(type(rows[0])), {row.pk: row.failed_at for row in rows}
    with transaction.atomic(table.db):
        locked = table.filter(pk__in=as_read).order_by("pk").select_for_update()
        unchanged = {number for number, at in locked.values_list("pk", rows[0].TIME_FIELD) if at == as_read[number]}
        table.filter(pk__in=unchanged).only("pk").delete()
    return unchanged
