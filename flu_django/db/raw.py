"""Queries for the package's own bookkeeping. Django neither logs them nor shows them to other packages."""

import contextlib
from collections import deque
from collections.abc import Iterator, Sequence
from contextvars import ContextVar
from typing import Any

from django.db.backends.base.base import BaseDatabaseWrapper

# Set while the package's own queries run. No trigger fires for those, so they must not wake a sender.
is_bookkeeping: ContextVar[bool] = ContextVar("flu_bookkeeping", default=False)


@contextlib.contextmanager
def raw_cursor(connection: BaseDatabaseWrapper) -> Iterator[Any]:
    connection.ensure_connection()
    token = is_bookkeeping.set(True)
    try:
        with connection.wrap_database_errors, contextlib.closing(connection.create_cursor()) as cursor:
            yield cursor
    finally:
        is_bookkeeping.reset(token)


@contextlib.contextmanager
def unlogged(connection: BaseDatabaseWrapper) -> Iterator[None]:
    """Keeps queries of the ORM out of the log too, on a connection that is the application's."""
    log, connection.queries_log = connection.queries_log, deque(maxlen=connection.queries_limit)
    try:
        yield
    finally:
        connection.queries_log = log


def binds_on_client(connection: BaseDatabaseWrapper) -> bool:
    """Whether it is psycopg 3 and writes parameters into the SQL, so that one call can send several statements."""
    driver = connection.connection
    has_psycopg = hasattr(driver, "pgconn") and not driver.pgconn.pipeline_status
    return has_psycopg and not connection.settings_dict["OPTIONS"].get("server_side_binding")


def raw_query(connection: BaseDatabaseWrapper, sql: str, params: Sequence[Any] | None = None) -> list[Any]:
    with raw_cursor(connection) as cursor:
        cursor.execute(sql, params)
        return list(cursor.fetchall()) if cursor.description else []
