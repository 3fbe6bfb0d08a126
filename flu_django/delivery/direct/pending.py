"""Committed events in memory, until they are confirmed or abandoned. The sender's lock guards all of it."""

import heapq
import itertools
import threading
import time
import weakref
from collections import OrderedDict, deque
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

from flu_django.events.message import Message
from flu_django.events.scopes import Tally


@dataclass(slots=True, eq=False)
class Buffer:
    """One thread's share of the queue, oldest first."""

    tally: Tally = field(default_factory=Tally)
    queued: OrderedDict["Pending", None] = field(default_factory=OrderedDict)


@dataclass(slots=True, eq=False)
class Pending:
    message: Message
    buffer: Buffer
    tallies: tuple[Tally, ...]
    attempts: int = 0
    awaited: bool = True

    def stop_awaiting(self) -> None:
        if self.awaited:
            self.awaited = False
            for tally in self.tallies:
                tally.awaited -= 1

    def settle(self) -> None:
        self.stop_awaiting()
        for tally in self.tallies:
            tally.unsettled -= 1


class _ThreadLife:
    """Dies with its thread, or its greenlet, whose `is_alive()` cannot be trusted."""


class PendingEvents:
    """One queue for the process keeps commit order; a buffer for each thread bounds that thread's share of it."""

    def __init__(self) -> None:
        self.tally = Tally()
        self.queued: OrderedDict[Message, Pending] = OrderedDict()
        self._retries: list[tuple[float, int, Pending]] = []
        self._tiebreak = itertools.count()
        self._local = threading.local()
        self._buffers: set[Buffer] = set()
        self._ended: deque[Buffer] = deque()
        self._orphans = Buffer()

    def own_buffer(self) -> Buffer:
        buffer: Buffer | None = getattr(self._local, "buffer", None)
        if buffer is None:
            self._adopt_ended()
            buffer = self._local.buffer = Buffer()
            self._buffers.add(buffer)
            life = self._local.life = _ThreadLife()
            # Runs on any thread, perhaps under the sender's lock, so it only leaves a note.
            weakref.finalize(life, self._ended.append, buffer).atexit = False
        return buffer

    def add(self, messages: Iterable[Message], buffer: Buffer, scope_tally: Tally | None) -> list[Pending]:
        """Queue the messages. Returns those that cannot be sent, for abandonment."""
        tallies = (self.tally, buffer.tally, scope_tally) if scope_tally else (self.tally, buffer.tally)
        faulty = []
        count = 0
        for message in messages:
            count += 1
            pending = Pending(message, buffer, tallies)
            if message.fault:
                faulty.append(pending)
            else:
                self.queued[message] = pending
                buffer.queued[pending] = None
        for tally in tallies:
            tally.unsettled += count
            tally.awaited += count
        return faulty

    def is_empty(self) -> bool:
        return not (self.queued or self._retries)

    def take(self, message: Message) -> Pending | None:
        """Remove a message from the queue, unless it overflowed while it was in flight."""
        if pending := self.queued.pop(message, None):
            del pending.buffer.queued[pending]
        return pending

    def note_answer(self, message: Message) -> None:
        """The broker has confirmed or refused it, in a batch that is not over yet. This alone needs no lock."""
        if pending := self.queued.get(message):
            now = time.monotonic()
            for tally in pending.tallies:
                tally.answered_at = now

    def retry_at(self, moment: float, pending: Pending) -> None:
        pending.stop_awaiting()
        heapq.heappush(self._retries, (moment, next(self._tiebreak), pending))

    def requeue_retries(self, now: float) -> float | None:
        """Queue the refused events that are due. Returns when the next one is."""
        while self._retries and self._retries[0][0] <= now:
            pending = heapq.heappop(self._retries)[2]
            if pending.buffer not in self._buffers:
                pending.buffer = self._orphans
            self.queued[pending.message] = pending
            pending.buffer.queued[pending] = None
        return self._retries[0][0] if self._retries else None

    def take_overflow(self, limit: int, only: Buffer | None = None) -> Iterator[Pending]:
        self._adopt_ended()
        for buffer in (self._orphans, *([only] if only else self._buffers)):
            while len(buffer.queued) > limit:
                pending = next(iter(buffer.queued))
                self.take(pending.message)
                yield pending

    def take_all(self) -> list[Pending]:
        self.requeue_retries(float("inf"))
        everything = list(self.queued.values())
        for pending in everything:
            self.take(pending.message)
        return everything

    def _adopt_ended(self) -> None:
        while self._ended:
            buffer = self._ended.popleft()
            self._buffers.discard(buffer)
            for pending in buffer.queued:
                pending.buffer = self._orphans
            self._orphans.queued.update(buffer.queued)
            buffer.queued.clear()
