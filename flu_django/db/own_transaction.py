"""The transactions and savepoints that the package puts around a statement of the application's."""

import contextlib
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

from django.db import transaction
from django.db.backends.base.base import BaseDatabaseWrapper

from flu_django.db.raw import binds_on_client, raw_query
from flu_django.db.transactions import in_transaction


class OwnTransaction:
    """It opens only once it is needed, and not at all inside the application's."""

    __slots__ = ("_block", "_connection")

    def __init__(self, connection: BaseDatabaseWrapper) -> None:
        self._connection = connection
        self._block: transaction.Atomic | None = None

    @property
    def is_open(self) -> bool:
        return self._block is not None

    def begin(self, cursor: Any = None) -> None:
        """Give Django's `cursor` if the very next statement is sent on it. The two may then share a round trip."""
        connection = self._connection
        if in_transaction(connection):
            return
        has_level = connection.vendor == "postgresql" and "isolation_level" in connection.settings_dict["OPTIONS"]
        block = transaction.atomic(connection.alias)
        if cursor is not None and binds_on_client(connection) and not (has_level or connection.queries_logged):
            _enter_without_driver(block, connection)
            cursor.cursor = _BeginningCursor(cursor)
        else:
            block.__enter__()
        self._block = block
        reserve_sqlite(connection)
        if has_level:  # PostgreSQL runs an autocommit statement at the server's level, whatever this option says.
            ((level,),) = raw_query(connection, "SHOW default_transaction_isolation")
            raw_query(connection, f"SET TRANSACTION ISOLATION LEVEL {level}")

    def end(self, error: BaseException | None = None) -> None:
        """Commit, or roll back after an error."""
        if block := self._block:
            self._block = None
            block.__exit__(error and type(error), error, None)  # type: ignore[arg-type]


def _enter_without_driver(block: transaction.Atomic, connection: BaseDatabaseWrapper) -> None:
    """The driver stays in autocommit, and so sends no BEGIN. It still commits a transaction that SQL has begun."""
    vars(connection)["_set_autocommit"] = lambda autocommit: None
    try:
        block.__enter__()
    finally:
        del vars(connection)["_set_autocommit"]


class _BeginningCursor:
    """Stands in for the driver's cursor for one statement. That is beneath all wrappers, which see it unchanged."""

    __slots__ = ("_cursor", "_wrapper")

    def __init__(self, wrapper: Any) -> None:
        self._wrapper, self._cursor = wrapper, wrapper.cursor

    def execute(self, sql: str, *args: Any) -> Any:
        cursor = self._wrapper.cursor = self._cursor
        result = cursor.execute("BEGIN; " + sql, *args)
        cursor.nextset()
        return result

    def __getattr__(self, name: str) -> Any:
        return getattr(self._cursor, name)


@contextlib.contextmanager
def undoable(connection: BaseDatabaseWrapper) -> Iterator[Callable[[], None]]:
    """A savepoint, and the function that rolls back to it.

    Unlike `atomic()`, it does not roll back after an error: a statement that fails must leave the application's
    transaction as it would without us.
    """
    name: Any = connection.savepoint()
    yield partial(connection.savepoint_rollback, name)
    connection.savepoint_commit(name)


def reserve_sqlite(connection: BaseDatabaseWrapper) -> None:
    """Take SQLite's one write lock before reading. A reader that wants it later fails, and does not wait."""
    if connection.vendor != "sqlite" or not in_transaction(connection):
        return
    if getattr(connection, "transaction_mode", None) not in ("IMMEDIATE", "EXCLUSIVE"):
        raw_query(connection, "PRAGMA incremental_vacuum(1)")  # A write that changes no data, and needs no table.
