"""Sets messages aside, where an operator sees them: row, log, signal."""

import logging
import traceback
from typing import Any

from django.db import connections, transaction
from django.db.models import QuerySet

from flu_django import signals
from flu_django.advice import command
from flu_django.db import packets
from flu_django.db.tables import own_rows_of
from flu_django.delivery.overtaking import FailedKeys
from flu_django.events.event import Event, key_of_event
from flu_django.events.values import clean_text
from flu_django.exceptions import FluError
from flu_django.models.failures import ParkedEvent, stored_key

logger = logging.getLogger("flu_django")

_MAX_TRACEBACK_LENGTH = 20_000

parked_keys = FailedKeys(ParkedEvent.with_retried)


class UnmatchedError(FluError):
    """No handler of its queue wants an event."""


class CrashedError(FluError):
    """Worker after worker died while a handler ran for this event."""


def park(
    queue: str,
    body: bytes,
    event: Event | None,
    reason: ParkedEvent.Reason,
    error: BaseException,
    replaces: int = 0,
    **fields: Any,
) -> None:
    """Raises if the row cannot be stored, and then the message must not be acked.

    `event` is None for a message that cannot be decoded. `fields` are further fields of the row.
    """
    text = describe(error) if reason == ParkedEvent.Reason.FAILED else clean_text(str(error))
    row = make_row(queue, body, event, reason, text, **fields)
    store(row, replaces)
    announce(row, event, error)


def make_row(queue: str, body: bytes, event: Event | None, reason: str, error: str, **fields: Any) -> ParkedEvent:
    row = ParkedEvent(queue=queue, body=body, reason=reason, error=error, **fields)
    if event:
        row.event_id, row.name, row.key = event.id, event.name[:255], stored_key(key_of_event(event))
    row.routing_key = event.routing_key if event else clean_text(row.routing_key)
    return row


def announce(row: ParkedEvent, event: Event | None, error: BaseException) -> None:
    queue, handler, reason = row.queue, row.handler, str(row.reason)
    logger.error(
        "Parked message %r (%r) of queue %r as %s; %s hands it back.",
        row.reference,
        row.routing_key,
        queue,
        reason,
        command("parked", "retry", row.reference, "--queue", queue),
        exc_info=error,
        extra={"event_id": row.event_id, "routing_key": row.routing_key, "queue": queue, "reason": reason},
    )
    signals.notify(signals.message_parked, queue=queue, reason=reason)
    try:
        signals.event_parked.send_robust(Event, event=event, error=error, queue=queue, handler=handler)
    except SystemExit:
        logger.exception("Signalling parked message %r failed.", row.event_id)


def store(row: ParkedEvent, replaces: int = 0) -> None:
    """`replaces` is the row whose retry this was."""
    rows, body = own_rows_of(ParkedEvent.with_retried), bytes(row.body)
    same = rows.filter(event_id=row.event_id, queue=row.queue, handler=row.handler)
    # A new row takes the place of an earlier one: a retry that is under way deletes that by its id.
    earlier = [each for each in same.only("body", "overtaken_by") if bytes(each.body) == body] if row.event_id else []
    earlier += rows.filter(pk=replaces, event_id=row.event_id).only("overtaken_by") if replaces else ()
    row.overtaken_by = max(each.overtaken_by for each in (row, *earlier))

    def insert(start: bytes) -> QuerySet[ParkedEvent]:
        row.body = start
        row.save(using=rows.db)
        return rows.filter(pk=row.pk)

    with transaction.atomic(rows.db):
        packets.write_in_pieces(connections[rows.db], body, insert)
        rows.filter(pk__in=[each.pk for each in earlier]).delete()
    parked_keys.expire()


def describe(error: BaseException) -> str:
    """Its traceback, as a row keeps it."""
    text = "".join(traceback.format_exception(error))
    if len(text) > _MAX_TRACEBACK_LENGTH:
        half = _MAX_TRACEBACK_LENGTH // 2
        text = f"{text[:half]}\n[...]\n{text[-half:]}"
    return clean_text(text)
