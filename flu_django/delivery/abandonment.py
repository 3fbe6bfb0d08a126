"""Gives events up, where an operator sees them: log, row, callback, signal."""

import contextlib
import logging
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from django.db import connections, router, transaction

from flu_django import signals
from flu_django.conf import Settings, resolve
from flu_django.events import wire
from flu_django.events.event import Event
from flu_django.events.message import Fault, Message, failure_depth
from flu_django.events.values import clean_text
from flu_django.exceptions import FluError

logger = logging.getLogger("flu_django")

_MAX_ERROR_LENGTH = 20_000
_STORED_TOGETHER_BYTES = 1024 * 1024


class Abandoned(NamedTuple):
    message: Message
    fault: Fault
    attempts: int = 0


def describe_error(error: BaseException) -> str:
    text = str(error) if isinstance(error, FluError) else f"{type(error).__name__}: {error}"
    return clean_text(text[:_MAX_ERROR_LENGTH])


def log_refusal(message: Message, attempts: int, refusal: Exception, settings: Settings) -> None:
    logger.warning(
        "Broker refused event %s (attempt %d of %d); it will be sent again. %s",
        message.id,
        attempts,
        settings.max_attempts,
        refusal,
        extra={"event_id": message.id, "routing_key": message.routing_key},
    )


def abandon(events: Sequence[Abandoned], settings: Settings) -> None:
    """Take every step for every event. A step that fails is logged, and stops no other."""
    for abandoned in events:
        log(abandoned)
    if settings.store_abandoned_events:
        _store_what_can_be(events)
    for abandoned in events:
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


def store(events: Sequence[Abandoned]) -> None:
    """Write the rows, or raise. An event that is abandoned again keeps one row."""
    from flu_django.models.failures import AbandonedEvent, stored_key

    using = router.db_for_write(AbandonedEvent)
    rows = [
        AbandonedEvent(
            event_id=message.id,
            name=message.routing_key.split(".", 3)[-1][:255],
            key=stored_key(message.key),
            routing_key=message.routing_key,
            queue=message.queue,
            body=message.body,
            reason=fault.reason,
            error=describe_error(fault.error),
            attempts=attempts,
        )
        for message, fault, attempts in events
    ]
    names_conflict = connections[using].features.supports_update_conflicts_with_target
    with transaction.atomic(using):
        AbandonedEvent.objects.using(using).bulk_create(
            rows,
            update_conflicts=True,
            update_fields=["reason", "error", "attempts", "abandoned_at"],
            unique_fields=["event_id"] if names_conflict else None,
        )


def _store_what_can_be(events: Sequence[Abandoned]) -> None:
    if len(events) > 1 and sum(len(event.message.body) for event in events) <= _STORED_TOGETHER_BYTES:
        with contextlib.suppress(Exception):  # Singly, then: one row must not cost the others.
            return store(events)
    for event in events:
        with _logged("Storing", event.message):
            store([event])
    return None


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
    except (Exception, SystemExit):
        logger.exception("%s abandoned event %s failed.", step, message.id, extra={"event_id": message.id})
