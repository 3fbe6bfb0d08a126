"""Holds work back until its transaction commits.

An `on_commit` hook releases it. The connection is followed as well, to guard against what Django gets wrong: an earlier
hook that raises drops ours, hooks survive both a manual `savepoint_rollback` and an aborted PostgreSQL transaction, and
a transaction that is managed by hand runs none.
"""

from collections.abc import Callable
from functools import partial
from itertools import groupby
from typing import Any

from django.db import DatabaseError, InterfaceError, OperationalError
from django.db.backends.base.base import BaseDatabaseWrapper

from flu_django.db.errors import code_of
from flu_django.events.message import Message

Release = Callable[[list[Message]], None]

_POSTGRESQL_IN_ERROR = 3
_MYSQL_DEADLOCK = 1213


def in_transaction(connection: BaseDatabaseWrapper) -> bool:
    # Not get_autocommit(), which would connect.
    return connection.in_atomic_block or (not connection.autocommit and connection.connection is not None)


def is_idle(connection: BaseDatabaseWrapper) -> bool:
    """Whether it is open and in no transaction, not even one that raw SQL has begun on PostgreSQL."""
    if connection.connection is None or in_transaction(connection):
        return False
    return connection.vendor != "postgresql" or not connection.connection.info.transaction_status


def in_test_case(connection: Any) -> bool:
    """Inside the transaction that Django's TestCase wraps a test in."""
    return bool(blocks := connection.atomic_blocks) and bool(blocks[0]._from_testcase)


def is_aborted(connection: BaseDatabaseWrapper) -> bool:
    """PostgreSQL answers the COMMIT of a failed transaction by rolling back, with no error."""
    if connection.vendor != "postgresql" or (driver := connection.connection) is None:
        return False
    return bool((getattr(driver, "pgconn", None) or driver.info).transaction_status == _POSTGRESQL_IN_ERROR)


def after_commit(
    connection: BaseDatabaseWrapper,
    release: Release,
    messages: list[Message],
    otherwise: Callable[[], None] | None = None,
) -> "CommitHook":
    """Call `release` with the messages once they are committed: at once in autocommit, never after a rollback.

    `otherwise` is called if the transaction ends without a commit that Django saw succeed. It must make no query.
    """
    hook = CommitHook(release, messages, otherwise)
    if not in_transaction(connection):
        hook.messages = None
        release(messages)
        return hook
    if (buffer := connection.__dict__.get("flu_buffer")) is None:
        buffer = connection.__dict__["flu_buffer"] = _TransactionBuffer(connection)
    buffer.add(hook)
    return hook


class CommitHook:
    """Messages that await a commit. It is also their `on_commit` hook."""

    __slots__ = ("buffer", "messages", "otherwise", "release", "rolled_back")
    buffer: "_TransactionBuffer"

    def __init__(self, release: Release, messages: list[Message], otherwise: Callable[[], None] | None) -> None:
        self.release = release
        self.otherwise = otherwise
        self.messages: list[Message] | None = messages
        self.rolled_back = False

    def __call__(self) -> None:
        self.buffer.release_committed()
        _release([self])  # For `captureOnCommitCallbacks`, which calls hooks without a commit.


def _release(entries: list[CommitHook]) -> None:
    for release, run in groupby((hook for hook in entries if hook.messages is not None), lambda hook: hook.release):
        batch: list[Message] = []
        for hook in run:
            batch += hook.messages or ()
            hook.messages = None
        release(batch)


class _TransactionBuffer:
    def __init__(self, connection: BaseDatabaseWrapper) -> None:
        self._connection = connection
        self._open: list[CommitHook] = []
        self._committed: list[CommitHook] = []
        # How many entries each savepoint keeps. One that is not listed is older than all of them.
        self._marks: dict[str, int] = {}
        self._managed_by_hand = False
        for wrapper in (
            self.savepoint,
            self.savepoint_commit,
            self.savepoint_rollback,
            self.commit,
            self.rollback,
            self.close,
            self.connect,
            self.set_autocommit,
        ):
            setattr(connection, wrapper.__name__, partial(wrapper, getattr(connection, wrapper.__name__)))
        if connection.vendor == "mysql":
            connection.execute_wrappers.insert(0, self._watch_for_deadlock)

    def add(self, hook: CommitHook) -> None:
        connection = self._connection
        hook.buffer = self
        self._open.append(hook)
        self._managed_by_hand = not (connection.in_atomic_block and connection.commit_on_exit)
        if connection.in_atomic_block:
            connection.on_commit(hook)

    def savepoint(self, original: Callable[[], str | None]) -> str | None:
        if (sid := original()) is not None:
            self._marks[sid] = len(self._open)
        return sid

    def savepoint_commit(self, original: Callable[[str], None], sid: str) -> None:
        original(sid)
        self._marks.pop(sid, None)

    def savepoint_rollback(self, original: Callable[[str], None], sid: str) -> None:
        original(sid)
        if self._connection._savepoint_allowed():  # type: ignore[attr-defined]
            self._discard(keep=self._marks.get(sid, 0))

    def commit(self, original: Callable[[], None]) -> None:
        aborted = bool(self._open) and is_aborted(self._connection)
        try:
            original()
        except DatabaseError:
            if self._connection.vendor != "sqlite":  # Its transaction stays open, for another commit or a rollback.
                self._end()
            raise
        except InterfaceError:
            self._end()
            raise
        if not aborted:
            self._mark_committed()
        self._end()
        if self._managed_by_hand:
            self.release_committed()

    def rollback(self, original: Callable[[], None]) -> None:
        original()
        self._end()

    def close(self, original: Callable[[], None]) -> None:
        try:
            original()
        finally:
            # Django leaves an in-memory SQLite database open, with its transaction.
            if self._connection.connection is None or self._connection.closed_in_transaction:
                self._end()
            self.release_committed()

    def connect(self, original: Callable[[], None]) -> None:
        self._end()
        original()

    def set_autocommit(self, original: Callable[..., None], autocommit: bool, *args: Any, **kwargs: Any) -> None:
        try:
            original(autocommit, *args, **kwargs)
            if autocommit and self._open:  # MySQL and SQLite commit what is open.
                self._mark_committed()
                self._end()
        finally:
            if autocommit:
                self.release_committed()

    def release_committed(self) -> None:
        if committed := self._committed:
            self._committed = []
            _release(committed)

    def _watch_for_deadlock(self, execute: Callable[..., Any], *args: Any) -> Any:
        """MySQL rolls a deadlock's victim back whole, and lets it carry on in a new transaction."""
        try:
            return execute(*args)
        except OperationalError as error:
            if code_of(error) == _MYSQL_DEADLOCK:
                self._end()
            raise

    def _mark_committed(self) -> None:
        if self._open:
            self._committed += self._open
            self._open = []
            # One hook releases all, since Django takes hooks off the front of a list, which is quadratic. It goes
            # first, since another may raise, and what another writes comes later.
            hooks = self._connection.run_on_commit
            first = next(([hook] for hook in hooks if type(hook[1]) is CommitHook), [])
            hooks[:] = first + [hook for hook in hooks if type(hook[1]) is not CommitHook]

    def _discard(self, keep: int) -> None:
        for hook in self._open[keep:]:
            hook.messages, hook.rolled_back = None, True
            if hook.otherwise:
                hook.otherwise()
        del self._open[keep:]

    def _end(self) -> None:
        self._discard(keep=0)
        self._marks.clear()
