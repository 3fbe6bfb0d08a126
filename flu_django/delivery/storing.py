"""Writes events to the outbox. It is imported as apps load, so it imports models late.

Django's query log does not show these statements, so a test that counts the application's queries counts no more.
"""

import re
from functools import cache
from typing import Any

from django.db import DatabaseError, connections, router, transaction
from django.db.backends.base.base import BaseDatabaseWrapper
from django.db.models import QuerySet

from flu_django.advice import migrate_command
from flu_django.broker.publisher import WINDOW_BYTES, windows
from flu_django.db import packets, sqlite
from flu_django.db.copying import copy_rows, suits_copy
from flu_django.db.errors import first_line
from flu_django.db.raw import binds_on_client, raw_cursor, unlogged
from flu_django.db.tables import own_rows
from flu_django.delivery.rows import COLUMNS, to_parameters, to_values
from flu_django.events.message import Message
from flu_django.exceptions import FluError

_ROWS_PER_INSERT = 999 // len(COLUMNS)  # Within SQLite's parameters.
# More go faster by COPY, which cannot share a round trip with the COMMIT.
_FEW = 19


class OutboxError(FluError, DatabaseError):
    """An event could not be stored, so the transaction that caused it fails."""


def store(connection: BaseDatabaseWrapper, messages: list[Message], *, commit: bool = False) -> None:
    """With `commit`, which is for psycopg 3 alone, it may send the COMMIT in the same round trip."""
    try:
        is_small = len(messages) <= _FEW and sum(len(message.body) for message in messages) <= WINDOW_BYTES
        if commit and is_small and binds_on_client(connection):
            _insert_and_commit(connection, messages)
            return
        connection.close_if_health_check_failed()
        sqlite.wait_for_writers(connection)
        with unlogged(connection):
            for window in windows(messages):
                _store_window(connection, window)
    except DatabaseError as error:
        if connection.in_atomic_block:  # Or a caller that catches this would commit the write without its event.
            transaction.set_rollback(True, connection.alias)
        # Its further lines may name the table whatever went wrong, as the place that a COPY had reached.
        if not re.search("outboxevent|column .origin", first_line(error)):
            raise  # A deadlock or a lost connection keeps the type that callers retry on.
        raise OutboxError(_explain(connection.alias, error)) from error


def _insert_and_commit(connection: BaseDatabaseWrapper, messages: list[Message]) -> None:
    # psycopg keeps its adapters while one cursor repeats one statement, and a new cursor looks them all up again.
    cursor = vars(connection).get("flu_outbox_cursor")
    if cursor is None or cursor.connection is not connection.connection:
        cursor = vars(connection)["flu_outbox_cursor"] = connection.create_cursor()
    with connection.wrap_database_errors:
        cursor.execute(_insert_sql(connection.alias, len(messages), "; COMMIT"), _parameters(messages))


def _store_window(connection: BaseDatabaseWrapper, messages: list[Message]) -> None:
    from flu_django.models import OutboxEvent

    if suits_copy(connection, OutboxEvent, len(messages)):
        copy_rows(connection, OutboxEvent, COLUMNS, map(to_values, messages))
    else:
        for start in range(0, len(messages), _ROWS_PER_INSERT):
            _insert(connection, messages[start : start + _ROWS_PER_INSERT])


def _insert(connection: BaseDatabaseWrapper, messages: list[Message]) -> None:
    if packets.fits(connection, sum(len(message.body) for message in messages)):
        with raw_cursor(connection) as cursor:
            cursor.execute(_insert_sql(connection.alias, len(messages)), _parameters(messages))
    elif half := len(messages) // 2:
        _insert(connection, messages[:half])
        _insert(connection, messages[half:])
    else:
        _insert_in_pieces(connection, messages[0])


def _parameters(messages: list[Message]) -> list[Any]:
    return [value for message in messages for value in to_parameters(message, message.body)]


def _insert_in_pieces(connection: BaseDatabaseWrapper, message: Message) -> None:
    from flu_django.models import OutboxEvent

    message = packets.storable(connection, message)

    def insert(start: bytes) -> QuerySet[OutboxEvent]:
        with raw_cursor(connection) as cursor:
            cursor.execute(_insert_sql(connection.alias, 1), to_parameters(message, start))
            # The row is wanted only on MySQL. Other drivers may lack `lastrowid`.
            return own_rows(OutboxEvent, connection.alias).filter(id=getattr(cursor, "lastrowid", 0))

    packets.write_in_pieces(connection, message.body, insert)


def _explain(alias: str, error: DatabaseError) -> str:
    from flu_django.models import OutboxEvent

    if router.allow_migrate_model(alias, OutboxEvent):
        way_out = f"If its table is missing or out of date, run {migrate_command(alias)}."
    else:
        way_out = "A database router keeps flu_django's tables out of it: let allow_migrate() admit them, and migrate."
    return f"Cannot store an event in the outbox of database {alias!r} ({first_line(error)}). {way_out}"


@cache
def _insert_sql(alias: str, rows: int, then: str = "") -> str:
    from flu_django.models import OutboxEvent

    quote = connections[alias].ops.quote_name
    row = f"({', '.join(['%s'] * len(COLUMNS))})"
    columns = ", ".join(map(quote, COLUMNS))
    return f"INSERT INTO {quote(OutboxEvent._meta.db_table)} ({columns}) VALUES {', '.join([row] * rows)}{then}"
