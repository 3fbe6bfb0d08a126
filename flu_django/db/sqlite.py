"""What SQLite needs before a thread of ours may write to it. It has one lock for all writers."""

import contextlib
import math
import threading
import time
from collections.abc import Iterator
from typing import Any

from django.db import DatabaseError

from flu_django.conf import get_settings
from flu_django.db.raw import raw_query
from flu_django.exceptions import ConfigurationError
from flu_django.forks import PerProcess

# A writer that waits for the lock tries again every 0.1 s. So a pause is longer than that, and comes this often.
_PAUSE_SECONDS, _BUSY_SECONDS = 0.125, 0.5
# After so long, a thread leaves the waiting to SQLite, which gives up with an error.
_TURN_SECONDS = 30.0


def is_private(connection: Any) -> bool:
    """Whether the database is in this process's memory. A second connection to it fails, and never waits."""
    return connection.vendor == "sqlite" and bool(connection.is_in_memory_db())


def wait_for_writers(connection: Any, **kwargs: Any) -> None:
    """Have transactions on a database with an outbox begin IMMEDIATE, unless its options name a mode.

    Otherwise one that reads and then writes fails at once if a sender, in any process, is writing just then.
    """
    if connection.vendor != "sqlite" or getattr(connection, "transaction_mode", None) or is_private(connection):
        return
    with contextlib.suppress(ConfigurationError, DatabaseError):  # A connection must not fail over either.
        has_outbox = "SELECT 1 FROM sqlite_master WHERE name = 'flu_django_outboxevent'"
        if get_settings().enabled and raw_query(connection, has_outbox):
            connection.transaction_mode = "IMMEDIATE"


class _Turns:
    """Instants are on the monotonic clock."""

    def __init__(self) -> None:
        self._changed = threading.Condition()
        self._holder: object = None
        self._busy_since = self._free_since = -math.inf

    @contextlib.contextmanager
    def take(self, connection: object) -> Iterator[None]:
        with self._changed:
            if self._changed.wait_for(lambda: self._holder in (None, connection), _TURN_SECONDS):
                self._holder = connection
        try:
            now = time.monotonic()
            if (rest := self._free_since + _PAUSE_SECONDS - now) <= 0 or now >= self._busy_since + _BUSY_SECONDS:
                time.sleep(max(rest, 0))
                self._busy_since = time.monotonic()
            yield
        finally:
            self.end(connection)

    def end(self, connection: object) -> None:
        with self._changed:
            self._free_since = time.monotonic()
            if self._holder is connection:
                self._holder = None
                self._changed.notify()


# By database.
_turns = PerProcess[dict[str, _Turns]](dict)


def taking_turns(connection: Any) -> contextlib.AbstractContextManager[None]:
    """For transactions that follow each other closely. They run one at a time, and now and then pause.

    SQLite keeps no line of those who wait for its lock. Without the pauses, the application might never get it.
    """
    if connection.vendor != "sqlite" or connection.in_atomic_block or is_private(connection):
        return contextlib.nullcontext()
    return _turns.get().setdefault(connection.alias, _Turns()).take(connection)


def end_turn(connection: Any) -> None:
    """For a transaction that was taken from its thread, which may never return."""
    if turns := _turns.get().get(connection.alias):
        turns.end(connection)
