"""Writes that hand their rows back themselves, with RETURNING."""

from collections.abc import Sequence
from datetime import datetime
from decimal import Decimal
from functools import cache, lru_cache
from typing import Any

from django.db import connections
from django.db.backends.base.base import BaseDatabaseWrapper
from django.db.models import Model
from django.db.models.sql import InsertQuery, UpdateQuery

from flu_django.capture.rows import AnyField, Reader, Row, Selected, pk_tuple, qualified

Statement = tuple[str, Sequence[Any]]

_PLAIN_TYPES = frozenset({str, int, bool, float, Decimal, datetime, type(None)})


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


def compile_save(
    connection: BaseDatabaseWrapper, reader: Reader, instance: Model, fields: Sequence[AnyField]
) -> list[Statement]:
    """The INSERT of one instance, on PostgreSQL."""
    held = vars(instance)
    sql = _plain_insert_sql(reader, tuple(fields), connection.alias)
    if sql and not any(_needs_compiler(held.get(field.attname)) for field in fields):
        params = _prepare(connection, [(field, field.pre_save(instance, True)) for field in fields])
        if params is not None:
            return [(sql, params)]
    return compile_insert(connection, reader.model, [instance], fields)


def run_update(
    connection: BaseDatabaseWrapper, reader: Reader, pk: Any, values: Any, wanted: Sequence[AnyField]
) -> tuple[Row, Row, list[Any]] | None:
    """Update one row on PostgreSQL, and get it back as it was and as it is. None if there is no such row."""
    update = _plain_update_sql(reader, tuple([field for field, _, _ in values]), connection.alias)
    if not update or (params := _prepare(connection, [(field, value) for field, _, value in values])) is None:
        query = UpdateQuery(reader.model)
        query.add_update_fields(values)
        update, params = query.get_compiler(connection=connection).as_sql()
    pairs = zip(reader.key_fields, pk_tuple(reader.model, pk), strict=True)
    key = [field.get_db_prep_value(value, connection) for field, value in pairs]
    extra = "".join([f", {_selected(field, connection.alias).sql}" for field in wanted])
    with connection.cursor() as cursor:
        cursor.execute(f"{update} {_from_old_row_sql(reader, connection.alias)}{extra}", [*params, *key])
        row = cursor.fetchone()
    if row is None:
        return None
    both, returned = _split(row, wanted, connection)
    return both[: len(reader.columns)], both[len(reader.columns) :], returned


# Most saves bind a plain value to each column. Their SQL is built once, which pays for much of their event.


def _prepare(connection: BaseDatabaseWrapper, values: Sequence[tuple[AnyField, Any]]) -> Sequence[Any] | None:
    """The parameters, or None if Django must compile a value."""
    params = []
    for field, value in values:
        if _needs_compiler(value) or _needs_compiler(param := field.get_db_prep_save(value, connection)):
            return None
        params.append(param)
    return params


def _needs_compiler(value: object) -> bool:
    return type(value) not in _PLAIN_TYPES and (
        hasattr(value, "resolve_expression") or hasattr(value, "as_sql") or hasattr(value, "prepare_database_save")
    )


def _plain_columns(fields: Sequence[AnyField], alias: str) -> list[str]:
    """Empty if a field writes its own SQL."""
    if any(
        each.generated or hasattr(each, "get_placeholder") or hasattr(each, "get_placeholder_sql") for each in fields
    ):
        return []
    return [connections[alias].ops.quote_name(field.column or "") for field in fields]


@lru_cache(maxsize=4096)
def _plain_insert_sql(reader: Reader, fields: tuple[AnyField, ...], alias: str) -> str | None:
    if columns := _plain_columns(fields, alias):
        return f"INSERT INTO {reader.table_sql} ({', '.join(columns)}) VALUES ({', '.join(['%s'] * len(columns))})"
    return None


@lru_cache(maxsize=4096)
def _plain_update_sql(reader: Reader, fields: tuple[AnyField, ...], alias: str) -> str | None:
    if columns := _plain_columns(fields, alias):
        return f"UPDATE {reader.table_sql} SET {', '.join(f'{column} = %s' for column in columns)}"
    return None


@lru_cache(maxsize=4096)
def _from_old_row_sql(reader: Reader, alias: str) -> str:
    # The locking subquery waits for other writers and then sees their values, which the outer scan would not.
    columns = ", ".join(f"{column.sql} AS flu_{index}" for index, column in enumerate(reader.columns))
    key = [qualified(field, connections[alias]) for field in reader.key_fields]
    where = " AND ".join(f"{column} = %s" for column in key)
    same_row = " AND ".join(f"{column} = flu_old.flu_{index}" for index, column in enumerate(key))
    return (
        f"FROM (SELECT {columns} FROM {reader.table_sql} WHERE {where} FOR NO KEY UPDATE) flu_old "
        f"WHERE {same_row} RETURNING flu_old.*, {reader.columns_sql}"
    )


def _split(row: Row, wanted: Sequence[AnyField], connection: BaseDatabaseWrapper) -> tuple[Row, list[Any]]:
    ours = len(row) - len(wanted)
    returned = zip(wanted, row[ours:], strict=True)
    return row[:ours], [_selected(field, connection.alias).to_python(value, connection) for field, value in returned]


@cache
def _selected(field: AnyField, alias: str) -> Selected:
    return Selected(field, connections[alias])
