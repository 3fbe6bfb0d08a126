"""Saves a transaction's events up, so that they are stored in one round trip together with its COMMIT.

They are stored sooner if they grow large, and before anything but a plain query: a savepoint, raw SQL that might end
the transaction, or a use of the driver's own connection. So those that wait are always younger than every savepoint,
and any rollback takes them all.
"""

import re
from collections.abc import Callable
from functools import partial
from typing import Any

from django.db.backends.base.base import BaseDatabaseWrapper

from flu_django.broker.publisher import WINDOW_BYTES, WINDOW_EVENTS
from flu_django.db.transactions import in_transaction, is_aborted
from flu_django.delivery import storing
from flu_django.events.message import Message

# On PostgreSQL none of these can end a transaction, or go back in it.
_PLAIN_QUERY = re.compile(r"\(*(SELECT|INSERT INTO|UPDATE|DELETE FROM) ")
_WAYS_PAST_DJANGO = ("cursor", "transaction", "pipeline", "tpc_prepare", "tpc_commit")


class UnstoredEvents:
    """Of one connection. Only PostgreSQL with psycopg 3 can be followed closely enough for any to wait."""

    def __init__(self, connection: BaseDatabaseWrapper) -> None:
        self._connection = connection
        # Turned off where triggers write to the outbox too, since their rows would pass the events that wait.
        self.may_wait = connection.vendor == "postgresql"
        self._waiting: _Waiting | None = None
        if self.may_wait:
            connection.execute_wrappers.insert(0, self._watch)
            vars(connection)["create_cursor"] = partial(self._create_cursor, connection.create_cursor)

    def add(self, messages: list[Message]) -> None:
        connection = self._connection
        if not (waiting := self._current()):
            if not (self.may_wait and in_transaction(connection) and _can_be_followed(connection.connection)):
                storing.store(connection, messages)
                return
            waiting = self._waiting = _Waiting(connection)
        waiting.add(messages)

    def _current(self) -> "_Waiting | None":
        waiting = self._waiting
        return waiting if waiting and waiting.driver is self._connection.connection and waiting.messages else None

    def _watch(self, execute: Callable[..., Any], sql: Any, *args: Any) -> Any:
        if waiting := self._current():
            is_one_statement = isinstance(sql, str) and ";" not in sql
            if is_one_statement and sql.startswith("ROLLBACK"):
                waiting.take()
            elif not (is_one_statement and _PLAIN_QUERY.match(sql)) or "flu_django_outbox" in sql:
                waiting.store()
        return execute(sql, *args)

    def _create_cursor(self, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """The statements of Django's own cursors pass `_watch`, so nothing need be stored for one of those."""
        if not (waiting := self._current()):
            return original(*args, **kwargs)
        hooks = vars(waiting.driver)
        hook = hooks.pop("cursor")
        try:
            return original(*args, **kwargs)
        finally:
            hooks["cursor"] = hook


class _Waiting:
    """While it has events, it stands in for the driver's methods that could end their transaction."""

    def __init__(self, connection: BaseDatabaseWrapper) -> None:
        self._connection = connection
        self.driver = connection.connection
        self.messages: list[Message] = []
        self._size = 0
        self._hooks: dict[str, Any] = {name: partial(self._store_before, name) for name in _WAYS_PAST_DJANGO}
        self._hooks.update(commit=self._commit, rollback=self._rollback)
        vars(self.driver).update(self._hooks)

    def add(self, messages: list[Message]) -> None:
        self.messages += messages
        for message in messages:
            self._size += len(message.body)
        if len(self.messages) >= WINDOW_EVENTS // 2 or self._size >= WINDOW_BYTES:
            self.store()

    def take(self) -> list[Message]:
        messages, hooks, self.messages, self._hooks = self.messages, self._hooks, [], {}
        for name in hooks:
            del vars(self.driver)[name]
        return messages

    def store(self, *, commit: bool = False) -> None:
        if (messages := self.take()) and not is_aborted(self._connection):
            storing.store(self._connection, messages, commit=commit)

    def _commit(self) -> None:
        self.store(commit=True)
        self.driver.commit()  # It sends nothing if the transaction has ended.

    def _rollback(self) -> None:
        self.take()
        self.driver.rollback()

    def _store_before(self, name: str, *args: Any, **kwargs: Any) -> Any:
        self.store()
        return getattr(self.driver, name)(*args, **kwargs)


def _can_be_followed(driver: Any) -> bool:
    """Not psycopg2, nor inside one of psycopg's own blocks, nor where another package stands in for it already."""
    if not hasattr(type(driver), "pipeline") or driver.closed:
        return False
    is_in_own_block = driver.pgconn.pipeline_status or getattr(driver, "_num_transactions", True)
    return not is_in_own_block and vars(driver).keys().isdisjoint((*_WAYS_PAST_DJANGO, "commit", "rollback"))
