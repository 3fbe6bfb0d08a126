"""A message as a row of the outbox, and back."""

import json
from typing import Any, NamedTuple

from flu_django.delivery.abandonment import describe_error
from flu_django.events import wire
from flu_django.events.message import Fault, Message
from flu_django.exceptions import FluError, InvalidEventError, OutageError, RefusedError

# Those that `to_values` fills. The database fills the rest.
COLUMNS = ("event_id", "routing_key", "key", "body", "size", "notes", "origin")

_SHORT_KEY = 200  # Spares the usual write an import.
_ERRORS = {"refused": RefusedError, "oversized": InvalidEventError, "overflow": OutageError}


class Row(NamedTuple):
    id: int
    event_id: str
    routing_key: str
    key: str | None
    body: bytes
    attempts: int
    notes: dict[str, Any] | None
    is_recorded: bool = False
    # The table still has what a trigger wrote in its place.
    is_unsaved: bool = False


def to_values(message: Message) -> tuple[Any, ...]:
    body = message.body
    return message.id, message.routing_key, _key_of(message), body, len(body), _notes_of(message), message.origin


def to_parameters(message: Message, body: bytes) -> tuple[Any, ...]:
    """The same for an INSERT, which takes JSON as text. `body` may be only the start of the message's."""
    event_id, routing_key, key, _, size, notes, origin = to_values(message)
    return event_id, routing_key, key, body, size, notes and json.dumps(notes), origin


def is_unbuilt(row: Row) -> bool:
    """Whether it is as a trigger wrote it."""
    return not row.event_id


def as_built(row: Row, message: Message) -> Row:
    """A trigger's row, as it would be if the application had stored its event."""
    notes = _notes_of(message)
    if row.notes and "sequence" in row.notes:
        notes = {"sequence": row.notes["sequence"], **(notes or {})}
    key = _key_of(message)
    return Row(row.id, message.id, message.routing_key, key, message.body, 0, notes, row.is_recorded, is_unsaved=True)


def _notes_of(message: Message) -> dict[str, Any] | None:
    notes: dict[str, Any] = fate_notes(message) if message.fault or message.overtaken_by else {}
    if message.queue:
        notes["queue"] = message.queue
    if message.failure_depth:
        notes["failure_depth"] = message.failure_depth
    if message.repeat:
        notes["repeat"] = True
    return notes or None


def _key_of(message: Message) -> str | None:
    if (key := message.key) and len(key) > _SHORT_KEY:
        from flu_django.models.failures import stored_key

        return stored_key(key)
    return key


def fate_notes(message: Message) -> dict[str, str]:
    """What a sender may find out about it."""
    notes = {"overtaken_by": message.overtaken_by} if message.overtaken_by else {}
    if fault := message.fault:
        notes |= {"reason": fault.reason, "error": describe_error(fault.error)}
    return notes


def to_message(row: Row, offset: int = 0) -> Message:
    """The message that a row stands for: the same bytes however often it is read."""
    notes, body = row.notes or {}, bytes(row.body)
    return Message(
        row.event_id,
        row.routing_key,
        body if notes.get("repeat") else wire.with_sequence(body, notes.get("sequence", row.id + offset)),
        row.key,
        wire.headers_of(body),
        queue=notes.get("queue", ""),
        fault=Fault(notes["reason"], _ERRORS.get(notes["reason"], FluError)(notes["error"]))
        if "reason" in notes
        else None,
        failure_depth=notes.get("failure_depth", 0),
        overtaken_by=notes.get("overtaken_by", ""),
    )
