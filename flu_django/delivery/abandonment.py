"""Gives events up, where an operator sees them: row, log, callback, signal."""

import contextlib
import logging
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, NamedTuple

from django.db import connections, transaction
from django.db.models import QuerySet

from flu_django import signals
from flu_django.conf import Settings, resolve
from flu_django.db import packets
from flu_django.db.tables import own_rows
from flu_django.events import wire
from flu_django.events.event import Event
from flu_django.events.message import Fault, Message, failure_depth
from flu_django.events.values import clean_text
from flu_django.exceptions import FluError

if TYPE_CHECKING:
    from flu_django.models.failures import AbandonedEvent

logger = logging.getLogger("flu_django")

_MAX_ERROR_LENGTH = 20_000
_STORED_TOGETHER_BYTES = 1024 * 1024


class Abandoned(NamedTuple):
    message: Message
    fault: Fault
    attempts: int = 0


def describe_error(error: BaseException) -> str:
    text = str(error) if isinstance(error, FluError) else f"{type(error).__name__}: {error}"
    if isinstance(error, BaseExceptionGroup):
        text += f": {'; '.join(map(describe_error, error.exceptions))}"
    return clean_text(text[:_MAX_ERROR_LENGTH])


def abandon(events: Sequence[Abandoned], settings: Settings) -> None:
    """Take every step at once, for events that are in no outbox. A step that fails is logged, and stops no other."""
    for message, error in store(events).items() if settings.store_abandoned_events else ():
        _log_failure("Storing", message, error)
    for abandoned in events:
        log(abandoned)
        announce(abandoned, settings)


def log(abandoned: Abandoned) -> None:
    message, fault, _ = abandoned
    logger.error(
        "Abandoned event %s (%r) as %s: %s",
        message.id,
        message.routing_key,
        fault.reason,
        describe_error(fault.error),
        extra={"event_id": message.id, "routing_key": message.routing_key, "reason": fault.reason},
    )
    signals.notify(signals.message_abandoned, reason=fault.reason)


def store(events: Sequence[Abandoned]) -> dict[Message, Exception]:
    """Write a row for each. Returns the messages whose row cannot be written, and why."""
    if len(events) > 1 and sum(len(event.message.body) for event in events) <= _STORED_TOGETHER_BYTES:
        with contextlib.suppress(Exception):  # Singly, then: one row must not cost the others.
            _upsert(events)
            return {}
    failures = {}
    for event in events:
        try:
            _store_whatever_its_size(event)
        except Exception as error:
            failures[event.message] = error
    return failures


def _store_whatever_its_size(event: Abandoned) -> None:
    connection = connections[_rows().db]
    message = packets.storable(connection, event.message)
    fault = event.fault if message is event.message else message.fault or event.fault

    def insert(start: bytes) -> "QuerySet[AbandonedEvent]":
        _upsert([Abandoned(replace(message, body=start), fault, event.attempts)])
        return _rows().filter(event_id=message.id)

    packets.write_in_pieces(connection, message.body, insert)


def _rows() -> "QuerySet[AbandonedEvent]":
    from flu_django.models.failures import AbandonedEvent  # Not at the top: this module is imported as apps load.

    return own_rows(AbandonedEvent)


def _upsert(events: Sequence[Abandoned]) -> None:
    """An event that is abandoned again keeps one row."""
    from flu_django.models.failures import stored_key

    table = _rows()
    rows = [
        table.model(
            event_id=message.id,
            name=message.routing_key.split(".", 3)[-1][:255],
            key=stored_key(message.key),
            routing_key=message.routing_key,
            queue=message.queue,
            body=message.body,
            reason=fault.reason,
            error=describe_error(fault.error),
            attempts=attempts,
            overtaken_by=message.overtaken_by,
        )
        for message, fault, attempts in events
    ]
    names_conflict = connections[table.db].features.supports_update_conflicts_with_target
    with transaction.atomic(table.db):
        table.bulk_create(
            rows,
            update_conflicts=True,
            update_fields=["body", "reason", "error", "attempts", "abandoned_at"],
            unique_fields=["event_id"] if names_conflict else None,
        )


def has_listeners(settings: Settings) -> bool:
    return bool(settings.on_publication_failure or signals.event_abandoned.has_listeners(Event))


def announce(abandoned: Abandoned, settings: Settings) -> None:
    """Tell the application. What it publishes in return cannot come back to it for ever."""
    message, fault, _ = abandoned
    callback = settings.on_publication_failure if message.failure_depth == 0 else None
    signalled = message.failure_depth <= 1 and signals.event_abandoned.has_listeners(Event)
    token = failure_depth.set(message.failure_depth + 1)
    try:
        if callback:
            with _logged("ON_PUBLICATION_FAILURE for", message):
                resolve(callback)(wire.decode(message.body), fault.error)
        if signalled:
            with _logged("Signalling", message):
                signals.event_abandoned.send_robust(Event, event=wire.decode(message.body), error=fault.error)
    finally:
        failure_depth.reset(token)


@contextlib.contextmanager
def _logged(step: str, message: Message) -> Iterator[None]:
    try:
        yield
    except (Exception, SystemExit) as error:
        _log_failure(step, message, error)


def _log_failure(step: str, message: Message, error: BaseException) -> None:
    logger.error("%s abandoned event %s failed.", step, message.id, exc_info=error, extra={"event_id": message.id})
