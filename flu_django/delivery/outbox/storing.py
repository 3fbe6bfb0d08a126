"""The application's side of the outbox. It is imported as apps load, so it imports models late."""

from functools import cache
from typing import Any

from django.db import DatabaseError, connections, router, transaction
from django.db.backends.base.base import BaseDatabaseWrapper
from django.db.models import QuerySet

from flu_django.broker.publisher import windows
from flu_django.conf import get_settings
from flu_django.db import packets
from flu_django.db.copying import copy_rows, suits_copy
from flu_django.db.errors import first_line
from flu_django.db.tables import own_rows
from flu_django.db.transactions import after_commit
from flu_django.delivery.outbox.rows import COLUMNS, to_parameters, to_values
from flu_django.events.message import Message
from flu_django.exceptions import FluError

_ROWS_PER_INSERT = 160  # Within SQLite's 999 parameters.


class OutboxError(FluError, DatabaseError):
    """An event could not be stored, so the write that caused it fails."""


def store(connection: BaseDatabaseWrapper, messages: list[Message]) -> None:
    try:
        if len(messages) == 1:
            _insert(connection, messages)
        else:
            for window in windows(messages):
                _store_window(connection, window)
    except DatabaseError as error:
        if connection.in_atomic_block:  # Or a caller that catches this would commit the write without its event.
            transaction.set_rollback(True, connection.alias)
        # Its further lines may name the table whatever went wrong, as the place that a COPY had reached.
        if "outboxevent" not in first_line(error):
            raise  # A deadlock or a lost connection keeps the type that callers retry on.
        raise OutboxError(_explain(connection.alias, error)) from error
    if get_settings().inline:
        from flu_django.delivery.outbox import inline

        after_commit(connection, inline.relay_for(connection.alias), messages)


def _store_window(connection: BaseDatabaseWrapper, messages: list[Message]) -> None:
    from flu_django.models import OutboxEvent

    if suits_copy(connection, OutboxEvent, len(messages)):
        copy_rows(connection, OutboxEvent, COLUMNS, map(to_values, messages))
    else:
        for start in range(0, len(messages), _ROWS_PER_INSERT):
            _insert(connection, messages[start : start + _ROWS_PER_INSERT])


def _insert(connection: BaseDatabaseWrapper, messages: list[Message]) -> None:
    values: list[Any] = []
    size = 0
    for message in messages:
        values += to_parameters(message, message.body)
        size += len(message.body)
    if len(messages) == 1 and (kept := _kept_cursor(connection)):
        kept.execute(_insert_sql(connection.alias, 1), values)
    elif packets.fits(connection, size):
        with connection.cursor() as cursor:
            cursor.execute(_insert_sql(connection.alias, len(messages)), values)
    elif half := len(messages) // 2:
        _insert(connection, messages[:half])
        _insert(connection, messages[half:])
    else:
        _insert_in_pieces(connection, messages[0])


def _kept_cursor(connection: BaseDatabaseWrapper) -> Any:
    """psycopg keeps its adapters while one cursor repeats one statement, and a new cursor looks them all up again."""
    # Inside a block, Django has already opened the connection and checked its health.
    if connection.vendor != "postgresql" or not connection.in_atomic_block or connection.queries_logged:
        return None
    cursor = vars(connection).get("flu_outbox_cursor")
    if cursor is None or cursor.connection is not connection.connection:
        cursor = vars(connection)["flu_outbox_cursor"] = connection.cursor()
    return cursor


def _insert_in_pieces(connection: BaseDatabaseWrapper, message: Message) -> None:
    from flu_django.models import OutboxEvent

    message = packets.storable(connection, message)

    def insert(start: bytes) -> QuerySet[OutboxEvent]:
        with connection.cursor() as cursor:
            cursor.execute(_insert_sql(connection.alias, 1), to_parameters(message, start))
            # The row is wanted only on MySQL. Other drivers may lack `lastrowid`.
            return own_rows(OutboxEvent, connection.alias).filter(id=getattr(cursor, "lastrowid", 0))

    packets.write_in_pieces(connection, message.body, insert)


def _explain(alias: str, error: DatabaseError) -> str:
    from flu_django.models import OutboxEvent

    if router.allow_migrate_model(alias, OutboxEvent):
        way_out = f"If its table is missing, run: manage.py migrate flu_django --database {alias}"
    else:
        way_out = "A database router keeps flu_django's tables out of it: let allow_migrate() admit them, and migrate."
    return f"Cannot store an event in the outbox of database {alias!r} ({first_line(error)}). {way_out}"


@cache
def _insert_sql(alias: str, rows: int) -> str:
    from flu_django.models import OutboxEvent

    quote = connections[alias].ops.quote_name
    row = f"({', '.join(['%s'] * len(COLUMNS))})"
    columns = ", ".join(map(quote, COLUMNS))
    return f"INSERT INTO {quote(OutboxEvent._meta.db_table)} ({columns}) VALUES {', '.join([row] * rows)}"
