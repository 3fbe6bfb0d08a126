"""Inserts into the package's own tables that skip, or update, the rows which exist already.

`bulk_create` would not say how many were new, costs several times as much, and opens a transaction.
"""

import contextlib
from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import orjson
from django.conf import settings
from django.db import IntegrityError, connections
from django.db.backends.base.base import BaseDatabaseWrapper
from django.db.models import Model, QuerySet
from django.db.models.constants import OnConflict

from flu_django.db import packets
from flu_django.db.copying import copy_rows, suits_copy
from flu_django.db.tables import own_rows_of
from flu_django.db.transactions import in_transaction

_MAX_PARAMETERS = 999  # SQLite's.
_MAX_BYTES = 4 * 1024 * 1024  # Of the bodies in one statement, unless one alone is larger.


def insert_new(
    connection: BaseDatabaseWrapper, model: type[Model], columns: tuple[str, ...], rows: Sequence[Sequence[Any]]
) -> int:
    """Insert the rows whose unique keys are new, in order, and say how many were."""
    return _insert(connection, model, columns, rows, OnConflict.IGNORE)


def insert_or_update(
    connection: BaseDatabaseWrapper, model: type[Model], columns: tuple[str, ...], rows: Sequence[Sequence[Any]]
) -> None:
    """The first column is the table's only unique one."""
    _insert(connection, model, columns, rows, OnConflict.UPDATE)


def _insert(
    connection: BaseDatabaseWrapper,
    model: type[Model],
    columns: tuple[str, ...],
    rows: Sequence[Sequence[Any]],
    on_conflict: OnConflict,
) -> int:
    alias, table = connection.alias, model._meta.db_table
    with connection.cursor() as cursor:
        if len(rows) > 1 and connection.vendor == "postgresql":
            # As one parameter: psycopg parses a long statement anew each time, which takes longer than to run it.
            records = orjson.dumps([dict(zip(columns, row, strict=True)) for row in rows], default=_as_bytea)
            cursor.execute(_statement(alias, table, columns, None, on_conflict), [records.decode()])
            return int(cursor.rowcount)
        inserted, step = 0, _MAX_PARAMETERS // len(columns)
        for start in range(0, len(rows), step):
            part = rows[start : start + step]
            values = [value for row in part for value in row]
            cursor.execute(_statement(alias, table, columns, len(part), on_conflict), values)
            inserted += cursor.rowcount
        return inserted


def insert_bodies(
    connection: BaseDatabaseWrapper, model: type[Model], columns: tuple[str, ...], rows: Sequence[Sequence[Any]]
) -> None:
    """As `insert_new`, for rows whose first column is unique and whose last is a body of any size."""
    if (size := sum(len(row[-1]) for row in rows)) <= _MAX_BYTES and packets.fits(connection, size):
        insert_new(connection, model, columns, rows)
    elif half := len(rows) // 2:
        insert_bodies(connection, model, columns, rows[:half])
        insert_bodies(connection, model, columns, rows[half:])
    else:
        *values, body = rows[0]

        def insert(start: bytes) -> QuerySet[Any]:
            row = own_rows_of(model._base_manager, connection.alias).filter(**{columns[0]: values[0]})
            return row if insert_new(connection, model, columns, [(*values, start)]) else row.none()

        packets.write_in_pieces(connection, body, insert)


def copy_if_all_new(
    connection: BaseDatabaseWrapper, model: type[Model], columns: tuple[str, ...], rows: Sequence[Sequence[Any]]
) -> bool:
    """Insert with PostgreSQL's COPY. False if that cannot be used, or a row exists."""
    # A row that exists would spoil an open transaction, and the binary form of a time needs its zone.
    if in_transaction(connection) or not settings.USE_TZ or not suits_copy(connection, model, len(rows)):
        return False
    with contextlib.suppress(IntegrityError):
        copy_rows(connection, model, columns, rows)
        return True
    return False


def _as_bytea(value: bytes) -> str:
    return f"\\x{value.hex()}"


@lru_cache(maxsize=512)
def _statement(alias: str, table: str, columns: tuple[str, ...], rows: int | None, on_conflict: OnConflict) -> str:
    """For so many rows, or for any number in JSON."""
    ops = connections[alias].ops
    table, names = ops.quote_name(table), ", ".join(map(ops.quote_name, columns))
    if rows is None:
        source = f"SELECT {names} FROM json_populate_recordset(NULL::{table}, %s::json)"
    else:
        source = "VALUES " + ", ".join([f"({', '.join(['%s'] * len(columns))})"] * rows)
    return (
        f"{ops.insert_statement(on_conflict=on_conflict)} {table} ({names}) {source} "
        f"{ops.on_conflict_suffix_sql([], on_conflict, columns[1:], columns[:1])}"
    )
