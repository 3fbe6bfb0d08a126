"""Puts the comment on every statement that may write, whichever table it names: a cascade can reach any other.

It extends the driver's cursor, because COPY passes none of Django's wrappers.
"""

import contextlib
import re
import uuid
from collections.abc import Iterator
from contextvars import ContextVar
from functools import cache
from typing import Any

from django.db import connections
from django.db.backends.base.base import BaseDatabaseWrapper
from django.db.backends.signals import connection_created

from flu_django import conf
from flu_django.capture.build.registry import asks_for_triggers
from flu_django.capture.triggers import comments
from flu_django.capture.triggers.building import build_rows
from flu_django.db.raw import raw_query
from flu_django.delivery.dispatch import dispatch, interceptors
from flu_django.delivery.outbox.rows import Row
from flu_django.events.message import Message
from flu_django.exceptions import ConfigurationError
from flu_django.models.outbox import OutboxEvent

_HARMLESS = re.compile(
    r"\s*\(?(SELECT|BEGIN|START|SAVEPOINT|RELEASE|ROLLBACK|SET|RESET|SHOW|LOCK|LISTEN|NOTIFY"
    r'|(INSERT INTO|UPDATE|DELETE FROM|COPY) "flu_django_)',
    re.IGNORECASE,
)
# A second statement, or a call of a function. Django writes the calls of its own in capitals.
_MAY_WRITE = re.compile(r'[a-z_"]\d*\(|;\s*\S')

_is_collecting = ContextVar("flu_collecting", default=False)


def connect() -> None:
    connection_created.connect(extend_cursors)
    conf.on_change(_extend_open_connections)
    _extend_open_connections()


def extend_cursors(connection: BaseDatabaseWrapper, **kwargs: Any) -> None:
    """A connection from a pool comes here each time that it is lent."""
    # Django makes a test's database over a connection that has no alias of the settings.
    driver = connection.connection if connection.vendor == "postgresql" and connection.alias in connections else None
    with contextlib.suppress(ConfigurationError):  # `check` reports it, and a connection must not fail over it.
        if driver and asks_for_triggers() and not issubclass(driver.cursor_factory, _Commenting):
            driver.cursor_factory = _extended(driver.cursor_factory, connection.alias)


def _extend_open_connections() -> None:
    for connection in connections.all(initialized_only=True):
        extend_cursors(connection)


@cache
def _extended(base: type, alias: str) -> type:
    # Packages tell the two drivers apart by these methods.
    mixin = _Psycopg if hasattr(base, "copy") else _Psycopg2
    return type(base.__name__, (mixin, base), {"__module__": base.__module__, "flu_alias": alias})


class _Commenting:
    __slots__ = ()
    connection: Any
    flu_alias: str

    def execute(self, query: Any, *args: Any, **kwargs: Any) -> Any:
        return self._flu_send(super().execute, query, args, kwargs)  # type: ignore[misc]

    def executemany(self, query: Any, *args: Any, **kwargs: Any) -> Any:
        return self._flu_send(super().executemany, query, args, kwargs)  # type: ignore[misc]

    def _flu_send(self, send: Any, query: Any, args: Any, kwargs: Any) -> Any:
        query, mark = self._flu_comment(query)
        result = send(query, *args, **kwargs)
        if mark:
            _collect(connections[self.flu_alias], mark)
        return result

    def _flu_comment(self, query: Any) -> tuple[Any, str]:
        """The statement to send, and the mark on its rows if those are to be collected."""
        text = query if isinstance(query, str) else _text_of(query, self)
        if not text or (_HARMLESS.match(text) and not _MAY_WRITE.search(text)):
            return query, ""
        if _is_collecting.get() or not asks_for_triggers():
            return query, ""
        is_tested = interceptors or conf.get_settings().inline
        collects = is_tested and connections[self.flu_alias].connection is self.connection
        mark = f"{comments.MARK}test{uuid.uuid4().hex}" if collects else ""
        comment = comments.write_comment(mark)
        return text + comment if comment else query, mark if mark in comment else ""


class _Psycopg(_Commenting):
    __slots__ = ()

    @contextlib.contextmanager
    def copy(self, statement: Any, *args: Any, **kwargs: Any) -> Iterator[Any]:
        statement, mark = self._flu_comment(statement)
        with super().copy(statement, *args, **kwargs) as copying:  # type: ignore[misc]
            yield copying
        if mark:
            _collect(connections[self.flu_alias], mark)


class _Psycopg2(_Commenting):
    __slots__ = ()

    def copy_expert(self, sql: Any, *args: Any, **kwargs: Any) -> Any:
        return self._flu_send(super().copy_expert, sql, args, kwargs)  # type: ignore[misc]


def _text_of(query: Any, cursor: Any) -> str:
    """Empty for a template string, which goes as it is."""
    if isinstance(query, bytes):
        return query.decode()
    return query.as_string(cursor) if hasattr(query, "as_string") else ""


def _collect(connection: BaseDatabaseWrapper, mark: str) -> None:
    """Under the test kit and under memory:// no relay runs, so a statement's events are built and dispatched here."""
    table = OutboxEvent._meta.db_table
    token = _is_collecting.set(True)
    try:
        if not raw_query(connection, f"SELECT has_table_privilege(to_regclass('{table}'), 'DELETE')")[0][0]:
            return
        marked = f"FROM {table} WHERE event_id = '' AND position(convert_to('{mark}', 'UTF8') IN body) > 0"
        found = raw_query(connection, f"SELECT id, routing_key, body {marked} ORDER BY id")
        if not (rows := [Row(row_id, "", digest, None, body, 0, None) for row_id, digest, body in found]):
            return
        outcomes = build_rows(connection.alias, rows)
        for error in (outcome for outcome in outcomes.values() if isinstance(outcome, Exception)):
            raise error
        raw_query(connection, f"DELETE {marked}")
    finally:
        _is_collecting.reset(token)
    dispatch(connection, [message for row in rows if isinstance(message := outcomes[row.id], Message)])
