"""Runs a user's function so that its failure, even of a query, leaves every open transaction usable."""

import contextlib
from collections.abc import Callable
from typing import Any, TypeVar

from django.db import DatabaseError, Error, connections
from django.db.backends.base.base import BaseDatabaseWrapper

from flu_django.db.transactions import in_transaction

Result = TypeVar("Result")


def call_guarded(function: Callable[..., Result], *args: Any) -> Result:
    guards = [
        _LateSavepoint(connection)
        for connection in connections.all(initialized_only=True)
        if in_transaction(connection) and not connection.needs_rollback
    ]
    failed = True
    try:
        result = function(*args)
        failed = False
        return result
    finally:
        for guard in guards:
            guard.finish(failed)


class _LateSavepoint:
    """A savepoint that is made just before the first query. Most functions make none, and pay for none."""

    def __init__(self, connection: BaseDatabaseWrapper) -> None:
        self._connection = connection
        self._queried = False
        self._sid: str | None = None
        connection.execute_wrappers.append(self)

    def __call__(self, execute: Callable[..., Any], *args: Any) -> Any:
        if not self._queried:
            self._queried = True
            self._sid = self._connection.savepoint()
        return execute(*args)

    def finish(self, failed: bool) -> None:
        connection, sid = self._connection, self._sid
        connection.execute_wrappers.remove(self)
        if not self._queried:
            connection.needs_rollback = False  # A write that fails while it is being prepared sets this too.
        if sid is None:
            return
        if not failed and not connection.needs_rollback:
            with contextlib.suppress(DatabaseError):  # The function may have swallowed a failed query.
                connection.savepoint_commit(sid)
                return
        connection.needs_rollback = False
        try:
            connection.savepoint_rollback(sid)
            connection.savepoint_commit(sid)
        except Error:  # The database has given up the whole transaction, so the caller must not commit it.
            connection.needs_rollback = True
            raise
