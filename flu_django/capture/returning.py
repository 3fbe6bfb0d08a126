"""Writes that hand their rows back themselves, with RETURNING."""

from collections.abc import Sequence
from functools import cache, lru_cache
from typing import Any

from django.db import connections
from django.db.backends.base.base import BaseDatabaseWrapper
from django.db.models import Model
from django.db.models.sql import InsertQuery, UpdateQuery

from flu_django.capture.rows import AnyField, Reader, Row, Selected, match_sql, pk_tuple, qualified

Statement = tuple[str, Sequence[Any]]


def compile_insert(
    connection: BaseDatabaseWrapper,
    model: type[Model],
    instances: Sequence[Model],
    fields: Sequence[AnyField],
    **conflict_options: Any,
) -> list[Statement]:
    query = InsertQuery(model, **conflict_options)
    query.insert_values(fields, instances, raw=False)  # type: ignore[arg-type]
    compiler: Any = query.get_compiler(connection=connection)
    return list(compiler.as_sql())


def run_insert(
    connection: BaseDatabaseWrapper, statements: Sequence[Statement], columns_sql: str, wanted: Sequence[AnyField]
) -> list[tuple[Row, list[Any]]]:
    """For each row that was written: the raw `columns_sql`, and the values of the fields that Django wants back."""
    returning = ", ".join([columns_sql, *(_selected(field, connection.alias).sql for field in wanted)])
    rows: list[Row] = []
    with connection.cursor() as cursor:
        for sql, params in statements:
            cursor.execute(f"{sql} RETURNING {returning}", params)
            rows += cursor.fetchall()
    return [_split(row, wanted, connection) for row in rows]


def run_update(
    connection: BaseDatabaseWrapper, reader: Reader, pk: Any, values: Any, wanted: Sequence[AnyField]
) -> tuple[Row, Row, list[Any]] | None:
    """Update one row on PostgreSQL, and get it back as it was and as it is. None if there is no such row."""
    query = UpdateQuery(reader.model)
    query.add_update_fields(values)
    update, params = query.get_compiler(connection=connection).as_sql()
    where, key = match_sql(reader.key_fields, [pk_tuple(reader.model, pk)], connection)
    old, rest = _update_sql(reader, connection.alias)
    extra = "".join(f", {_selected(field, connection.alias).sql}" for field in wanted)
    with connection.cursor() as cursor:
        cursor.execute(f"{update} FROM ({old} WHERE {where} FOR NO KEY UPDATE) {rest}{extra}", [*params, *key])
        row = cursor.fetchone()
    if row is None:
        return None
    both, returned = _split(row, wanted, connection)
    return both[: len(reader.columns)], both[len(reader.columns) :], returned


@lru_cache(maxsize=4096)
def _update_sql(reader: Reader, alias: str) -> tuple[str, str]:
    # The locking subquery waits for other writers and then sees their values, which the outer scan would not.
    columns = ", ".join(f"{column.sql} AS flu_{index}" for index, column in enumerate(reader.columns))
    same_row = " AND ".join(
        f"{qualified(field, connections[alias])} = flu_old.flu_{index}" for index, field in enumerate(reader.key_fields)
    )
    return (
        f"SELECT {columns} FROM {reader.table_sql}",
        f"flu_old WHERE {same_row} RETURNING flu_old.*, {reader.columns_sql}",
    )


def _split(row: Row, wanted: Sequence[AnyField], connection: BaseDatabaseWrapper) -> tuple[Row, list[Any]]:
    ours = len(row) - len(wanted)
    returned = zip(wanted, row[ours:], strict=True)
    return row[:ours], [_selected(field, connection.alias).to_python(value, connection) for field, value in returned]


@cache
def _selected(field: AnyField, alias: str) -> Selected:
    return Selected(field, connections[alias])
