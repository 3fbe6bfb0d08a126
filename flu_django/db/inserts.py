"""Inserts into the package's own tables that skip the rows which exist already.

`bulk_create` would not say how many were new, costs several times as much, and opens a transaction.
"""

from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import orjson
from django.db import connections
from django.db.backends.base.base import BaseDatabaseWrapper
from django.db.models import Model
from django.db.models.constants import OnConflict

_MAX_PARAMETERS = 999  # SQLite's.


def insert_new(
    connection: BaseDatabaseWrapper, model: type[Model], columns: tuple[str, ...], rows: Sequence[Sequence[Any]]
) -> int:
    """Insert the rows whose unique keys are new, in order, and say how many were."""
    alias, table = connection.alias, model._meta.db_table
    with connection.cursor() as cursor:
        if len(rows) > 1 and connection.vendor == "postgresql":
            # As one parameter: psycopg parses a long statement anew each time, which takes longer than to run it.
            records = orjson.dumps([dict(zip(columns, row, strict=True)) for row in rows], default=_as_bytea)
            cursor.execute(_statement(alias, table, columns, None), [records.decode()])
            return int(cursor.rowcount)
        inserted, step = 0, _MAX_PARAMETERS // len(columns)
        for start in range(0, len(rows), step):
            part = rows[start : start + step]
            cursor.execute(_statement(alias, table, columns, len(part)), [value for row in part for value in row])
            inserted += cursor.rowcount
        return inserted


def _as_bytea(value: bytes) -> str:
    return f"\\x{value.hex()}"


@lru_cache(maxsize=512)
def _statement(alias: str, table: str, columns: tuple[str, ...], rows: int | None) -> str:
    """For so many rows, or for any number in JSON."""
    ops = connections[alias].ops
    table, names = ops.quote_name(table), ", ".join(map(ops.quote_name, columns))
    if rows is None:
        source = f"SELECT {names} FROM json_populate_recordset(NULL::{table}, %s::json)"
    else:
        source = "VALUES " + ", ".join([f"({', '.join(['%s'] * len(columns))})"] * rows)
    return (
        f"{ops.insert_statement(on_conflict=OnConflict.IGNORE)} {table} ({names}) {source} "
        f"{ops.on_conflict_suffix_sql([], OnConflict.IGNORE, None, None)}"
    )
