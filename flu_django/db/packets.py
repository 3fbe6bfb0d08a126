"""MySQL hangs up on a statement over `max_allowed_packet`, which by default the largest allowed event would be."""

import dataclasses
from collections.abc import Callable
from typing import Any

from django.db import transaction
from django.db.backends.base.base import BaseDatabaseWrapper
from django.db.models import BinaryField, F, Func, QuerySet, Value

from flu_django.events import wire
from flu_django.events.message import Fault, Message
from flu_django.exceptions import InvalidEventError

# No server is set so low that this many bytes are worth a question.
_ALWAYS_FITS = 128 * 1024
_REST_OF_STATEMENT = 256 * 1024
# PostgreSQL and SQLite end at 1 GB, and PostgreSQL sends bytes in hexadecimal.
_LIMIT_ELSEWHERE = 500_000_000


def fits(connection: BaseDatabaseWrapper, size: int) -> bool:
    """Whether one statement can carry bodies of this many bytes."""
    return size <= _ALWAYS_FITS or size <= _piece_size(connection)


def can_hold(connection: BaseDatabaseWrapper, size: int) -> bool:
    """Whether a column can, if it is written in pieces."""
    return size <= _ALWAYS_FITS or size <= _value_limit(connection)


def write_in_pieces(connection: BaseDatabaseWrapper, body: bytes, insert: Callable[[bytes], QuerySet[Any]]) -> None:
    """Store a row whose `body` may not fit one statement.

    `insert` stores the row with as much of the body as it is given, and returns a queryset of that row.
    """
    step = _ALWAYS_FITS if len(body) <= _ALWAYS_FITS else _piece_size(connection)
    with transaction.atomic(connection.alias):
        row = insert(body[:step])
        for start in range(step, len(body), step):
            piece = Value(body[start : start + step], BinaryField())
            row.update(body=Func(F("body"), piece, function="CONCAT", output_field=BinaryField()))


def storable(connection: BaseDatabaseWrapper, message: Message) -> Message:
    """The message; or, if no column can hold it, one without its data that is abandoned and says so."""
    if can_hold(connection, len(message.body)):
        return message
    limit = _value_limit(connection)
    way_out = "Raise max_allowed_packet, or leave" if connection.vendor == "mysql" else "Leave"
    error = InvalidEventError(
        f"The event takes {len(message.body):,} bytes and database {connection.alias!r} can store {limit:,}, "
        f"so its data was dropped and a retry would send it empty. {way_out} the large value out; then export the row."
    )
    return dataclasses.replace(message, body=wire.without_data(message.body), fault=Fault("oversized", error))


def _piece_size(connection: BaseDatabaseWrapper) -> int:
    limit = _value_limit(connection)
    # Drivers escape bytes, which can double them.
    return max(_ALWAYS_FITS, limit // 2) if connection.vendor == "mysql" else limit


def _value_limit(connection: BaseDatabaseWrapper) -> int:
    if connection.vendor != "mysql":
        return _LIMIT_ELSEWHERE
    with connection.cursor() as cursor:  # Each time: it is rare, cheap beside such a body, and may have been raised.
        cursor.execute("SELECT @@max_allowed_packet")
        return max(_ALWAYS_FITS, int(cursor.fetchone()[0]) - _REST_OF_STATEMENT)
