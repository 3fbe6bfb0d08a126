"""Sends abandoned and parked events again, with the id and the bytes that they had."""

import time
from collections.abc import Generator, Iterator
from concurrent.futures import Future, wait
from itertools import groupby
from typing import Any, NamedTuple

from django.db import connections, transaction
from django.db.models.functions import Length

from flu_django.broker.publisher import WINDOW_BYTES, Outcomes, Publisher
from flu_django.conf import Settings, get_settings, require_enabled
from flu_django.db.tables import own_rows
from flu_django.delivery.outbox import storing
from flu_django.events import wire
from flu_django.events.message import HANDLER_HEADER, PARKED_HEADER, Fault, Message
from flu_django.exceptions import OutageError
from flu_django.models.failures import AbandonedEvent, FailedEvent, ParkedEvent
from flu_django.operations.background import in_background
from flu_django.operations.failures import Rows, in_batches

_READ_TOGETHER = 500
_MAX_MESSAGE_ID_BYTES = 255


class Retried(NamedTuple):
    row: FailedEvent
    # Why the row stays. None once the event is confirmed, or back in the outbox.
    error: Exception | None


def retry(rows: Rows) -> Generator[list[Retried], None, None]:
    """In batches, oldest first. Raises OutageError where the broker stops answering, and leaves the rest alone."""
    require_enabled()
    publisher = _TimedPublisher(get_settings())
    try:
        for batch in _read(rows):
            messages = {_to_message(row): row for row in batch}
            faulty = {message: fault.error for message, row in messages.items() if (fault := _fault(message, row))}
            sound = [message for message in messages if message not in faulty]
            if uses_outbox(rows.model):
                outcomes = Outcomes(confirmed=sound)
                with transaction.atomic(using := own_rows(rows.model).db):
                    removed = _remove([messages[message] for message in sound])
                    storing.store(connections[using], [message for message in sound if messages[message].pk in removed])
            else:
                outcomes = publisher.publish(sound)
                _remove([messages[message] for message in outcomes.confirmed])
            errors: dict[Message, Exception | None] = {
                **dict.fromkeys(outcomes.confirmed),
                **outcomes.refused,
                **faulty,
            }
            yield [Retried(row, errors[message]) for message, row in messages.items() if message in errors]
            if outcomes.outage:
                raise outcomes.outage
    finally:
        publisher.close()


def uses_outbox(model: type[FailedEvent]) -> bool:
    """A parked message never does: it came from the broker, and need not be an event that a relay could abandon."""
    settings = get_settings()
    return model is AbandonedEvent and settings.delivery == "outbox" and not settings.inline


def _read(rows: Rows) -> Iterator[list[Any]]:
    """Runs of rows whose bodies fit in memory together."""
    table = own_rows(rows.model).order_by("pk")
    for batch in in_batches(rows, _READ_TOGETHER):
        runs: list[list[int]] = [[]]
        size = 0
        for number, length in table.filter(pk__in=batch).values_list("pk", Length("body")):
            if runs[-1] and size + length > WINDOW_BYTES:
                runs.append([])
                size = 0
            runs[-1].append(number)
            size += length
        for run in runs:
            yield list(table.filter(pk__in=run).defer("error"))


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


class _TimedPublisher:
    """The publisher, on a thread that is left behind if the broker goes quiet."""

    def __init__(self, settings: Settings) -> None:
        self._publisher = Publisher(settings)
        # Enough for the publisher to give up on each URL by itself, which makes for a better message.
        self._patience = settings.timeout * len(settings.broker_urls) + 1
        self._last: Future[Outcomes] | None = None

    def publish(self, messages: list[Message]) -> Outcomes:
        total = Outcomes()
        # A queue at a time: one event may be parked by several, and a return names only the event.
        for _, group in groupby(sorted(messages, key=lambda message: message.queue), lambda message: message.queue):
            outcomes = self._await(list(group))
            total.confirmed += outcomes.confirmed
            total.refused |= outcomes.refused
            if outcomes.outage:
                total.outage = outcomes.outage
                break
        return total

    def close(self) -> None:
        if (last := self._last) is None:
            return
        if last.done() and not last.result().outage:
            wait([in_background(self._publisher.close)], self._patience)
        else:
            last.add_done_callback(lambda _: in_background(self._publisher.close))

    def _await(self, messages: list[Message]) -> Outcomes:
        started = time.monotonic()
        self._last = future = in_background(lambda: self._publisher.publish(messages))
        while (left := max(started, self._publisher.answered_at) + self._patience - time.monotonic()) > 0:
            if wait([future], left).done:
                return future.result()
        return Outcomes(outage=OutageError(f"The broker confirmed nothing in {self._patience:g} s."))
