"""Events that go to a list instead of a broker."""

import itertools
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any, NamedTuple, overload

from django.db import connections
from django.db.backends.base.base import BaseDatabaseWrapper

from flu_django.conf import get_settings
from flu_django.db.transactions import after_commit
from flu_django.delivery.abandonment import Abandoned, abandon, describe_error
from flu_django.delivery.pending import interceptors
from flu_django.events import wire
from flu_django.events.event import Event
from flu_django.events.message import Message

_sequence = itertools.count(1)
_active: dict[object, "CapturedEvents"] = {}


class Failure(NamedTuple):
    """An event that would be abandoned."""

    event: Event
    reason: str
    error: Exception


class _Batch:
    """The events of one write, and what has become of its transaction."""

    def __init__(self, connection: BaseDatabaseWrapper, messages: list[Message], outer_blocks: list[Any]) -> None:
        # As the broker would get them, until `run_handlers` has queued them.
        self.unqueued = [replace(message, body=_body_of(message)) for message in messages if not message.fault]
        self.events = [wire.decode(message.body) for message in self.unqueued]
        self.failures = [Failure(wire.decode(_body_of(each)), *each.fault) for each in messages if each.fault]
        self._faulty = [Abandoned(message, message.fault) for message in messages if message.fault]
        self._connection = connection
        self._released = False
        # The test's own blocks never commit. Inside them, the end of the application's outermost one stands for it.
        blocks: list[Any] = connection.atomic_blocks
        self._test_depth = sum(block in outer_blocks or block._from_testcase for block in blocks)
        self._transaction = self._open_transaction()
        self._held = after_commit(connection, self._release, messages)

    @property
    def committed(self) -> bool:
        if self._held.rolled_back:
            return False
        if self._released or not self._test_depth:
            return self._released
        return self._transaction is None or self._transaction != self._open_transaction()

    def settle(self) -> None:
        if self._faulty and self.committed:
            self._abandon()

    def _open_transaction(self) -> tuple[object, object] | None:
        connection: Any = self._connection
        if not 0 < self._test_depth < len(connection.atomic_blocks):
            return None
        # With its savepoint, because a decorator enters the same block for every call.
        inner_blocks = len(connection.atomic_blocks) - self._test_depth
        return connection.atomic_blocks[-inner_blocks], connection.savepoint_ids[-inner_blocks]

    def _release(self, messages: list[Message]) -> None:
        self._released = True
        self._abandon()

    def _abandon(self) -> None:
        faulty, self._faulty = self._faulty, []
        abandon(faulty, get_settings())


def _body_of(message: Message) -> bytes:
    return message.body if message.repeat else wire.with_sequence(message.body, next(_sequence))


class CapturedEvents(Sequence[Event]):
    """A live list of the events that would have been published by now, in the order of their writes."""

    def __init__(self) -> None:
        self._batches: list[_Batch] = []

    @property
    def abandoned(self) -> list[Failure]:
        """The events that would be abandoned without a try, each with its `reason` and `error`."""
        return [failure for batch in self._committed() for failure in batch.failures]

    def clear(self) -> None:
        """Forget the events so far. Those of an open transaction are still to come."""
        committed = set(self._committed())
        self._batches[:] = [batch for batch in self._batches if batch not in committed]

    def __iter__(self) -> Iterator[Event]:
        return iter([event for batch in self._committed() for event in batch.events])

    def __len__(self) -> int:
        return sum(len(batch.events) for batch in self._committed())

    @overload
    def __getitem__(self, index: int) -> Event: ...

    @overload
    def __getitem__(self, index: slice) -> list[Event]: ...

    def __getitem__(self, index: int | slice) -> Event | list[Event]:
        return list(self)[index]

    def __eq__(self, other: object) -> bool:
        return list(self) == list(other) if isinstance(other, list | CapturedEvents) else NotImplemented

    def __repr__(self) -> str:
        """A failed assertion shows this, so it says why an event is missing."""
        notes = [f"{event.name!r} abandoned as {why}: {describe_error(error)}" for event, why, error in self.abandoned]
        if not get_settings().enabled:
            notes.append("FLU['ENABLED'] is False")
        return repr(list(self)) + "".join(f" ({note})" for note in notes)

    def _committed(self) -> list[_Batch]:
        for batch in self._batches:  # Grows meanwhile, if a failure callback publishes.
            batch.settle()
        return [batch for batch in self._batches if batch.committed]


def take_unqueued() -> list[Message] | None:
    """The committed events of the open captures, each once. None if no capture is open."""
    messages: list[Message] = []
    for events in list(_active.values()):
        for batch in events._committed():
            messages += batch.unqueued
            batch.unqueued = []
    return messages if _active else None


@contextmanager
def capture() -> Iterator[CapturedEvents]:
    """Collect the events of every thread in a list, and keep them from the broker and the outbox."""
    events = CapturedEvents()
    outer_blocks = [
        block for connection in connections.all(initialized_only=True) for block in connection.atomic_blocks
    ]

    def intercept(connection: BaseDatabaseWrapper, messages: list[Message]) -> None:
        batch = _Batch(connection, messages, outer_blocks)
        for listening in list(_active.values()):
            listening._batches.append(batch)
        batch.settle()

    _active[intercept] = events
    interceptors.append(intercept)
    try:
        yield events
        events._committed()
    finally:
        interceptors.remove(intercept)
        del _active[intercept]
