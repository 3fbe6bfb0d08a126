"""Takes one queue's events from the queue table. A row is marked with the worker that holds it, and deleted as its ack.

A row that is given back keeps its place, so none of a broker's care over the order of returns is needed.
"""

import logging
import time
from collections import deque
from collections.abc import Callable

from flu_django.broker.database.rows import QueuedRows
from flu_django.conf import get_settings
from flu_django.consumers.handlers import subscriptions
from flu_django.consumers.intake import prefetch
from flu_django.consumers.intake.base import Intake
from flu_django.consumers.queue import bindings
from flu_django.consumers.worker.pool import Pool
from flu_django.consumers.worker.schedule import Schedule
from flu_django.workers.registry import Worker, healthy_records

logger = logging.getLogger("flu_django")

# How often it looks without news: for rows that another worker has left, or that were committed out of turn.
_LOOK_SECONDS = 1.0
# On an unordered queue, a worker takes as many rows ahead as it has finished in this long.
_PACE_SECONDS = 0.2
_RECORD_SECONDS = 30.0
_NEVER = float("-inf")


class TableIntake(Intake):
    """The poller calls `take_turn`, on the one thread and connection that it has for all queues."""

    def __init__(
        self, name: str, worker: Worker, pool: Pool, may_handle: Callable[[], bool], wake: Callable[[], None]
    ) -> None:
        super().__init__(Schedule(name, worker.id, pool, may_handle, self._wake))
        options = get_settings().queue(name)
        self.rows = QueuedRows(name)
        self.is_ordered = options.ordered
        self.has_news = self.is_woken = True
        self._worker = worker
        self._wake_poller = wake
        self._prefetch = prefetch.wanted(name)
        self._startable = options.concurrency * subscriptions.largest_batch(name)
        # The ids of the rows that it may hold, and of those among them that are to be deleted or given back.
        self._taken: set[int] = set()
        self._done: set[int] = set()
        self._returned: set[int] = set()
        self._finished_at: deque[float] = deque(maxlen=self._prefetch)
        self._living_workers: set[str] = set()
        self._has_lost_lease = False
        self._look_at = self._living_known_until = self._record_at = _NEVER

    @property
    def holds_events(self) -> bool:
        return bool(self._taken)

    @property
    def room(self) -> int:
        """How many more rows it may take."""
        return self._window() - len(self._taken) if self.schedule.is_open else 0

    def write_notes(self) -> None:
        if (now := time.monotonic()) >= self._record_at:
            bindings.record([self.name], get_settings())
            if self._record_at == _NEVER:
                logger.info("Serving queue %r with priority %d.", self.name, self._worker.priority)
            self._record_at = now + _RECORD_SECONDS

    def prepare(self) -> bool:
        return not self._has_lost_lease

    def stand_by(self) -> None:
        """The queue stays closed until what it holds has been forgotten, since another worker may have handled that."""
        if self._taken:
            self._has_lost_lease = True
            self._wake()

    def take_turn(self, up_to: int | None) -> None:
        """It takes no row whose id is above `up_to`. Raises over the database, and may then be called again."""
        schedule, now, has_lost_lease = self.schedule, time.monotonic(), self._has_lost_lease
        self.is_woken = False
        if not schedule.may_handle():  # The housekeeper may be waiting for the database.
            schedule.close()
        if settled := schedule.take_settled():
            self._done.update(delivery.receipt for delivery in settled)
            self._finished_at.extend([now] * len(settled))
        if has_lost_lease:
            schedule.forget()
            self._returned |= self._taken - self._done
        elif not schedule.is_open:
            self._returned.update(delivery.receipt for delivery in schedule.take_unstarted())
        self._let_go()
        if has_lost_lease:
            self._has_lost_lease = False
        if schedule.is_open:
            schedule.defer_stale_lanes()
            if (self.has_news or now >= self._look_at) and (room := self.room) > 0:
                self._take(room, up_to)

    def _wake(self) -> None:
        self.is_woken = True
        self._wake_poller()

    def _window(self) -> int:
        """Workers that compete take little more than they can start, or one would keep slow events from the others."""
        if self.is_ordered:
            return self._prefetch
        while self._finished_at and self._finished_at[0] < time.monotonic() - _PACE_SECONDS:
            self._finished_at.popleft()
        return min(self._prefetch, self._startable + len(self._finished_at))

    def _let_go(self) -> None:
        if self._done:
            self.rows.delete(self._done)
            self._taken -= self._done
            self._done.clear()
        if self._returned:
            self.rows.hold(self._returned, "", taken_from=[self._worker.id])
            self.rows.floor.lower(min(self._returned))
            self._taken -= self._returned
            self._returned.clear()
            self.has_news = True

    def _take(self, room: int, up_to: int | None) -> None:
        own, heads = self._worker.id, self._find(room)
        self.has_news, self._look_at = len(heads) == room, time.monotonic() + _LOOK_SECONDS
        if up_to is not None and heads and max(heads) > up_to:
            self.has_news, heads = True, {number: holder for number, holder in heads.items() if number <= up_to}
        if not heads:
            return
        new = heads.keys() - self._taken
        self._taken |= new
        self._returned |= new  # If the answer is lost, they may have been taken all the same.
        # On an ordered queue the lease decides who works, so a row is taken from whoever has it.
        self.rows.hold(heads, own, taken_from=None if self.is_ordered else {*heads.values()})
        rows = self.rows.read(new, held_by=None if self.is_ordered else own)
        self._returned.clear()
        self._taken -= new - {row.id for row in rows}
        # One that another worker never let go of may be what killed it.
        jobs = [self._job_maker.job_of_row(row, redelivered=bool(heads[row.id])) for row in rows]
        self.schedule.add(jobs, self._window())
        self.is_woken |= self.has_news and len(rows) < len(heads)  # Another worker was faster.

    def _find(self, room: int) -> dict[int, str]:
        if self.is_ordered:
            return self.rows.heads(room, not_held_by=[self._worker.id])
        while True:
            heads = self.rows.heads(room, not_held_by={self._worker.id, *self._living_workers})
            if not any(heads.values()) and time.monotonic() < self._living_known_until:
                return heads
            # Asked afterwards, or a worker that has only just started would be taken for dead.
            known, self._living_workers = self._living_workers, set(healthy_records().values_list("id", flat=True))
            self._living_known_until = time.monotonic() + _LOOK_SECONDS
            if self._living_workers == known:
                return heads
