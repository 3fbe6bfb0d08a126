"""Giving a thread's database connections back, and ending one that another thread is using."""

import contextlib
import logging
import os
import socket
from typing import Any

from django.db import connections
from django.db.backends.base.base import BaseDatabaseWrapper

from flu_django.db.errors import first_line

logger = logging.getLogger("flu_django")


def pool_size(alias: str) -> int | None:
    """How many connections Django's pool may hold, if the database has one."""
    pool = getattr(connections[alias], "pool", None)
    return pool.max_size if pool else None


def return_pooled() -> None:
    """Another thread may be waiting for one of these. Others are dear to open, and stay."""
    for connection in connections.all(initialized_only=True):
        if connection.settings_dict["OPTIONS"].get("pool"):
            connection.close()


def end_session(connection: BaseDatabaseWrapper) -> None:
    """Stop the statement of another thread's connection, and have its transaction rolled back."""
    if (driver := connection.connection) is None:
        return
    try:
        if connection.vendor == "postgresql":
            _end_postgresql(driver)
        elif connection.vendor == "mysql":
            with contextlib.closing(connection.copy()) as other, other.cursor() as cursor:
                cursor.execute("KILL CONNECTION %s", [driver.thread_id()])
        elif connection.vendor == "sqlite":
            driver.interrupt()
            driver.rollback()
    except Exception as error:  # The driver's own, which Django has had no chance to translate.
        logger.warning("Cannot end a session of database %r: %s", connection.alias, first_line(error))


def _end_postgresql(driver: Any) -> None:
    """Unlike pg_terminate_backend(), this needs no free connection, and finds the right session behind a pooler."""
    with socket.socket(fileno=os.dup(driver.fileno())) as link:
        try:
            # The server notices that its client has gone only between statements.
            getattr(driver, "cancel_safe", driver.cancel)()
        finally:
            link.shutdown(socket.SHUT_RDWR)
