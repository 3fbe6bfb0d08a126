"""Giving a thread's database connections back, and ending one that another thread is using."""

import contextlib
import logging
import os
import socket
import time
import weakref
from collections.abc import Iterator
from typing import Any

from django.db import connections
from django.db.backends.base.base import BaseDatabaseWrapper

from flu_django.db.errors import first_line
from flu_django.db.sqlite import end_turn, is_private
from flu_django.db.transactions import is_idle
from flu_django.forks import forks_unsafely
from flu_django.threads import start_thread

logger = logging.getLogger("flu_django")

_ANSWER_SECONDS = 2.0
# How long a busy thread keeps a connection whose CONN_MAX_AGE is 0.
_KEPT_SECONDS = 60.0

# Each of Django's connections that the package opened, with the id of its driver's.
_opened: weakref.WeakKeyDictionary[BaseDatabaseWrapper, int] = weakref.WeakKeyDictionary()
# Never freed, since some drivers would then say goodbye on the parent's socket.
_inherited: list[Any] = []


@contextlib.contextmanager
def not_for_children(connection: BaseDatabaseWrapper) -> Iterator[None]:
    """If the block opens the connection, no forked child uses it. The application does not know to close it first."""
    was_open = connection.connection is not None
    try:
        yield
    finally:
        if not was_open and connection.connection is not None:
            if forks_unsafely():
                connection.close()
            else:
                _opened[connection] = id(connection.connection)


def _leave_to_parent() -> None:
    for connection, driver in list(_opened.items()):
        if id(connection.connection) == driver and not connection.in_atomic_block and not is_private(connection):
            _inherited.append(connection.connection)
            connection.connection = None


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_leave_to_parent)


def pool_size(alias: str) -> int | None:
    """How many connections Django's pool may hold, if the database has one."""
    pool = getattr(connections[alias], "pool", None)
    return pool.max_size if pool else None


def close_unfit_connections() -> None:
    """Between two pieces of work on a busy thread, in the place of Django's `close_old_connections`.

    That would follow the default CONN_MAX_AGE of 0, and to connect takes several times as long as most handlers.
    """
    for connection in connections.all(initialized_only=True):
        if connection.connection is not None and not _is_fit(connection):
            connection.close()


def _is_fit(connection: BaseDatabaseWrapper) -> bool:
    options = connection.settings_dict
    if options["OPTIONS"].get("pool"):  # Another thread may be waiting for it.
        return False
    grace = _KEPT_SECONDS if options["CONN_MAX_AGE"] == 0 else 0
    if connection.close_at is not None and time.monotonic() >= connection.close_at + grace:
        return False
    has_failed, connection.errors_occurred = connection.errors_occurred, False
    return is_idle(connection) and not _has_raw_transaction(connection) and (not has_failed or connection.is_usable())


def _has_raw_transaction(connection: BaseDatabaseWrapper) -> bool:
    """As SQLite's driver and PyMySQL report it. `is_idle` knows of PostgreSQL's."""
    driver = connection.connection
    return bool(getattr(driver, "in_transaction", False) or getattr(driver, "server_status", 0) & 1)


def end_session(connection: BaseDatabaseWrapper) -> bool:
    """Stop the statement of another thread's connection, and have its transaction rolled back.

    Says whether the database answered in time.
    """
    if (driver := connection.connection) is None:
        return True
    with contextlib.ExitStack() as afterwards:
        if connection.vendor == "postgresql":
            # Unlike pg_terminate_backend(), this needs no free connection, and finds the session behind a pooler.
            with _logged(connection):
                link = afterwards.enter_context(socket.socket(fileno=os.dup(driver.fileno())))
                afterwards.callback(_hang_up, link)
        # Not every driver takes a timeout for this.
        thread = start_thread("flu-cancel", _stop_statement, connection, driver)
        thread.join(_ANSWER_SECONDS)
        if is_silent := thread.is_alive():
            logger.warning("Database %r does not answer the request to stop a statement.", connection.alias)
        return not is_silent


def _stop_statement(connection: BaseDatabaseWrapper, driver: Any) -> None:
    with _logged(connection):
        if connection.vendor == "postgresql":  # The server notices that its client has gone only between statements.
            getattr(driver, "cancel_safe", driver.cancel)()
        elif connection.vendor == "mysql":
            with contextlib.closing(connection.copy()) as other, other.cursor() as cursor:
                cursor.execute("KILL CONNECTION %s", [driver.thread_id()])
        elif connection.vendor == "sqlite":
            driver.interrupt()
            driver.rollback()
            end_turn(connection)


def _hang_up(link: socket.socket) -> None:
    with contextlib.suppress(OSError):  # The other end was first.
        link.shutdown(socket.SHUT_RDWR)


@contextlib.contextmanager
def _logged(connection: BaseDatabaseWrapper) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # The driver's own, which Django has had no chance to translate.
        logger.warning("Cannot end a session of database %r: %s", connection.alias, first_line(error))
