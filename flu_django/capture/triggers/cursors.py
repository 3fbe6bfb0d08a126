"""Puts the comment on every statement that may write, whichever table it names: a cascade can reach any other.

It extends the driver's cursor, because COPY passes none of Django's wrappers.
"""

import contextlib
import re
import uuid
from collections.abc import Callable, Iterator
from functools import cache, partial
from typing import Any

from django.db import connections
from django.db.backends.base.base import BaseDatabaseWrapper
from django.db.backends.signals import connection_created

from flu_django import conf
from flu_django.capture.build.registry import asks_for_triggers
from flu_django.capture.triggers import comments
from flu_django.capture.triggers.building import build_rows
from flu_django.db.raw import is_bookkeeping, raw_query
from flu_django.db.transactions import in_test_case
from flu_django.delivery import origins
from flu_django.delivery.pending import buffer_of, enqueue, interceptors
from flu_django.delivery.process import is_migrating
from flu_django.delivery.rows import Row
from flu_django.events.message import Message
from flu_django.exceptions import ConfigurationError
from flu_django.models.outbox import OutboxEvent

_HARMLESS = re.compile(r"\s*\(?(SELECT|BEGIN|START|SAVEPOINT|RELEASE|ROLLBACK|SET|RESET|SHOW|LOCK|LISTEN|NOTIFY)", re.I)
_OUR_OWN = re.compile(r'(INSERT INTO|UPDATE|DELETE FROM|COPY) "flu_django_')
_CHANGES_SCHEMA = re.compile(r"\s*(ALTER|ANALYZE|COMMENT|CREATE|DROP|GRANT|REVOKE|VACUUM)\b", re.I)
# A second statement, or a call of a function. Django writes the calls of its own in capitals.
_MAY_WRITE = re.compile(r'[a-z_"]\d*\(|;\s*\S')


def connect() -> None:
    connection_created.connect(extend_cursors)
    conf.on_change(_extend_open_connections)
    _extend_open_connections()


def extend_cursors(connection: BaseDatabaseWrapper, **kwargs: Any) -> None:
    """A connection from a pool comes here each time that it is lent."""
    # Django makes a test's database over a connection that has no alias of the settings.
    driver = connection.connection if connection.vendor == "postgresql" and connection.alias in connections else None
    with contextlib.suppress(ConfigurationError):  # `check` reports it, and a connection must not fail over it.
        if driver and (has_triggers := asks_for_triggers()) and not issubclass(driver.cursor_factory, _Commenting):
            driver.cursor_factory = _extended(driver.cursor_factory, connection.alias)
        if driver:
            buffer_of(connection).unstored.may_wait = not has_triggers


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
        query, follow_up = self._flu_comment(query)
        result = send(query, *args, **kwargs)
        follow_up()
        return result

    def _flu_comment(self, query: Any) -> tuple[Any, Callable[[], None]]:
        """The statement to send, and what to call once it has run."""
        text = query if isinstance(query, str) else _text_of(query, self)
        if not text or _OUR_OWN.match(text) or (_HARMLESS.match(text) and not _MAY_WRITE.search(text)):
            return query, _do_nothing
        if is_bookkeeping.get() or not asks_for_triggers():
            return query, _do_nothing
        connection = connections[self.flu_alias]
        is_djangos = connection.connection is self.connection
        if is_djangos and (interceptors or in_test_case(connection)):
            mark = f"{comments.MARK}test{uuid.uuid4().hex}"
            follow_up: Callable[[], None] = partial(_collect, connection, mark)
        else:
            mark = comments.ORIGIN + origins.stamp(self.flu_alias)
            # A trigger fires no on_commit, and nothing here tells whether one has written a row.
            wakes = is_djangos and not (is_migrating.get() or _CHANGES_SCHEMA.match(text))
            follow_up = buffer_of(connection).drain_on_commit if wakes else _do_nothing
        comment = comments.write_comment(mark)
        return text + comment, follow_up if mark in comment else _do_nothing


def _do_nothing() -> None:
    pass


class _Psycopg(_Commenting):
    __slots__ = ()

    @contextlib.contextmanager
    def copy(self, statement: Any, *args: Any, **kwargs: Any) -> Iterator[Any]:
        statement, follow_up = self._flu_comment(statement)
        with super().copy(statement, *args, **kwargs) as copying:  # type: ignore[misc]
            yield copying
        follow_up()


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
    """No sender sees the rows of a TestCase or the test kit, so a statement's events are built and enqueued here."""
    table = OutboxEvent._meta.db_table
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
    enqueue(connection, [message for row in rows if isinstance(message := outcomes[row.id], Message)])
