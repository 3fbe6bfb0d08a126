"""The thread's pending buffer, where every new event enters delivery. It is never the only copy of a committed one."""

from collections.abc import Callable
from functools import partial

from django.db.backends.base.base import BaseDatabaseWrapper

from flu_django.db.transactions import CommitHook, after_commit, in_test_case, in_transaction
from flu_django.delivery import origins, process, storing
from flu_django.delivery.unstored import UnstoredEvents
from flu_django.events.message import Message

# While there is one, events go to the last of these and nowhere else. The test kit adds them.
interceptors: list[Callable[[BaseDatabaseWrapper, list[Message]], None]] = []


def enqueue(connection: BaseDatabaseWrapper, messages: list[Message]) -> None:
    """Tie events to the fate of the connection's transaction."""
    if not messages:
        return
    if interceptors:
        interceptors[-1](connection, messages)
    else:
        buffer_of(connection).add(messages)


def buffer_of(connection: BaseDatabaseWrapper) -> "PendingBuffer":
    """Django gives each thread its own connections, so this is the thread's buffer for that database."""
    if (buffer := vars(connection).get("flu_pending")) is None:
        buffer = vars(connection)["flu_pending"] = PendingBuffer(connection)
    return buffer


class PendingBuffer:
    def __init__(self, connection: BaseDatabaseWrapper) -> None:
        self._connection = connection
        self.unstored = UnstoredEvents(connection)
        self._hook: CommitHook | None = None

    def add(self, messages: list[Message]) -> None:
        connection, origin = self._connection, origins.stamp(self._connection.alias)
        for message in messages:
            message.origin = origin
        if in_test_case(connection):
            # It never commits. `captureOnCommitCallbacks` pretends to, for the writes inside it alone.
            storing.store(connection, messages)
            after_commit(connection, partial(process.send_uncommitted, connection), messages)
        else:
            self.unstored.add(messages)
            self.drain_on_commit()

    def drain_on_commit(self) -> None:
        """One `on_commit` hook serves a whole transaction, and holds none of its events."""
        if not in_transaction(self._connection):
            self._drain([])
        elif self._hook is None or self._hook.messages is None:
            self._hook = after_commit(self._connection, self._drain, [], otherwise=self._check_later)

    def _drain(self, messages: list[Message]) -> None:
        """The events have been committed to the outbox, and from here on they are the sender's."""
        process.note_commit(self._connection)

    def _check_later(self) -> None:
        """What looks like a rollback may follow a raw COMMIT, or be a commit whose answer was lost."""
        process.note_possible_commit(self._connection)
