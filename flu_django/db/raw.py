"""Queries for the package's own bookkeeping. Django neither logs them nor shows them to other packages."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

from django.db.backends.base.base import BaseDatabaseWrapper


@contextlib.contextmanager
def raw_cursor(connection: BaseDatabaseWrapper) -> Iterator[Any]:
    connection.ensure_connection()
    with connection.wrap_database_errors, contextlib.closing(connection.create_cursor()) as cursor:
        yield cursor


def raw_query(connection: BaseDatabaseWrapper, sql: str, params: Sequence[Any] | None = None) -> list[Any]:
    with raw_cursor(connection) as cursor:
        cursor.execute(sql, params)
        return list(cursor.fetchall()) if cursor.description else []
