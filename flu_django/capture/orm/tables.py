"""A model's table as the database has it now, which may be other than the model says."""

import dataclasses
import re
import time
from collections.abc import Callable, Iterable
from typing import Any

from django.db.backends.base.base import BaseDatabaseWrapper
from django.db.models import Model

from flu_django.capture.meta import AnyField, columns_of, pk_fields
from flu_django.capture.orm.catalogs import Traits, folded, present_columns, read_traits
from flu_django.db.transactions import in_transaction

# How long another connection's change to a table, such as a new trigger, may go unnoticed.
FRESH_SECONDS = 1.0

_ALTERS = re.compile(
    r"\s*(ALTER|CREATE|DISCARD|DO|DROP|GRANT|RENAME|RESET|REVOKE"
    r"|SET\s+(LOCAL\s+|SESSION\s+)?(AUTHORIZATION|ROLE|SCHEMA|row_security|search_path))\b",
    re.IGNORECASE,
)


class Table:
    def __init__(self, model: type[Model], connection: BaseDatabaseWrapper, traits: Traits) -> None:
        self.model = model
        self.connection = connection
        self.traits = traits
        self.sql = connection.ops.quote_name(model._meta.db_table)
        self.key_names = frozenset(field.attname for field in pk_fields(model))
        self.missing = frozenset(field.attname for field in columns_of(model) if _name(field) not in traits.columns)
        self.computed = frozenset(
            field.attname for field in columns_of(model) if field.generated or _name(field) in traits.computed
        )
        self.is_readable = self.key_names.isdisjoint(self.missing)
        self.expires = time.monotonic() + FRESH_SECONDS
        self._pinned_in: object = None

    def by_key(self) -> str:
        """Its name in a query by key that locks. MySQL would rather scan a small table, and wait for every row."""
        return f"{self.sql} FORCE INDEX (PRIMARY)" if self.traits.primary == _names(pk_fields(self.model)) else self.sql

    def pinned(self) -> "Table":
        """The table with the columns that it is sure to keep until the transaction ends.

        A failed read would spoil the application's transaction, so this comes before each read of a column that the
        application's own statement does not name.
        """
        connection = self.connection
        if not (self.traits.is_open and in_transaction(connection)) or self._pinned_in is _transaction_of(connection):
            return self
        columns = present_columns(connection, self.model._meta.db_table)
        table = self
        if columns != self.traits.columns:
            table = Table(self.model, connection, dataclasses.replace(self.traits, columns=columns))
            _memory_of(connection).tables[self.model] = table
        if connection.in_atomic_block and connection.commit_on_exit:
            table._pinned_in = _transaction_of(connection)
        return table


def table_of(model: type[Model], connection: BaseDatabaseWrapper, *, fresh: bool = False) -> Table:
    """`model` is concrete."""
    tables = _memory_of(connection).current()
    if fresh or (table := tables.get(model)) is None or table.expires < time.monotonic():
        table = tables[model] = Table(model, connection, read_traits(connection, model._meta.db_table))
    return table


class _Memory:
    """The tables that one connection has looked up. It sees the connection's statements, to know when to forget."""

    def __init__(self, connection: BaseDatabaseWrapper) -> None:
        self._connection = connection
        self.tables: dict[type[Model], Table] = {}
        self._altered_in: object = _transaction_of(connection)
        connection.execute_wrappers.insert(0, self)

    def __call__(self, execute: Callable[..., Any], sql: Any, *args: Any) -> Any:
        if not isinstance(sql, str) or _ALTERS.match(sql):
            self.tables.clear()
            self._altered_in = _transaction_of(self._connection)
        return execute(sql, *args)

    def current(self) -> dict[type[Model], Table]:
        connection = self._connection
        # A rollback, or a new connection, may have undone it.
        if self._altered_in is not None and self._altered_in is not _transaction_of(connection):
            self.tables.clear()
            self._altered_in = _transaction_of(connection) if connection.in_atomic_block else None
        return self.tables


def _memory_of(connection: BaseDatabaseWrapper) -> _Memory:
    if (memory := vars(connection).get("flu_tables")) is None:
        memory = vars(connection)["flu_tables"] = _Memory(connection)
    return memory


def _transaction_of(connection: BaseDatabaseWrapper) -> object:
    """Django starts a new list of hooks at each commit, rollback, rollback to a savepoint, and new connection."""
    return connection.run_on_commit


def _name(field: AnyField) -> str:
    return folded(field.column or "")


def _names(fields: Iterable[AnyField]) -> frozenset[str]:
    return frozenset(map(_name, fields))
