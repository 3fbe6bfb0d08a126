"""Database connections for background threads whose work must cost the application nothing."""

import contextlib
import threading
from collections.abc import Iterator

from django.db import connections
from django.db.backends.base.base import BaseDatabaseWrapper

from flu_django.forks import ForkLock

# A child that is forked while another thread is inside SQLite inherits that thread's locks, and never gets them.
_inside_sqlite = ForkLock()


@contextlib.contextmanager
def connected(alias: str, *, sqlite_timeout: float | None = None, lock: ForkLock = _inside_sqlite) -> Iterator[None]:
    """Have this thread use connections from no pool. They stay open after the block, except that to `alias` on SQLite.

    A thread that waits for a locked table would keep a pool's connection from the application. It could also open a
    pool again that was closed for a fork, and the children would then share its connections. A thread that
    waits for another inside this block needs a `lock` of its own.
    """
    if connections[alias].connection is None:
        connections[alias] = new_connection(alias, sqlite_timeout)
    for other in connections:  # The queues and the bindings may be in another database than an outbox.
        if connections[other].settings_dict["OPTIONS"].get("pool") and connections[other].connection is None:
            connections[other] = new_connection(other)
    if connections[alias].vendor != "sqlite":
        yield
        return
    with lock, contextlib.closing(connections[alias]):
        yield


def new_connection(alias: str, sqlite_timeout: float | None = None) -> BaseDatabaseWrapper:
    connection = _without_pool(connections.create_connection(alias))
    if connection.vendor == "sqlite" and sqlite_timeout is not None:
        connection.settings_dict["OPTIONS"]["timeout"] = sqlite_timeout
    return connection


def keep_our_threads_out_of_pools() -> None:
    """For a process that runs handlers beside its requests. A few slow ones would take all of a pool's connections."""
    create = connections.create_connection

    def create_connection(alias: str) -> BaseDatabaseWrapper:
        return _without_pool(create(alias)) if threading.current_thread().name.startswith("flu-") else create(alias)

    connections.create_connection = create_connection  # type: ignore[method-assign]


def _without_pool(connection: BaseDatabaseWrapper) -> BaseDatabaseWrapper:
    options = {name: value for name, value in connection.settings_dict["OPTIONS"].items() if name != "pool"}
    connection.settings_dict = {**connection.settings_dict, "OPTIONS": options}
    return connection


def database_name(alias: str) -> object:
    """It changes as a test run ends. What the tests left unwritten is then not meant for the real database."""
    return connections.settings[alias]["NAME"]
