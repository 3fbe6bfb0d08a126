"""What SQLite needs before a thread of ours may write to it."""

import contextlib
from typing import Any

from django.db import DatabaseError

from flu_django.conf import get_settings
from flu_django.db.raw import raw_query
from flu_django.exceptions import ConfigurationError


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
