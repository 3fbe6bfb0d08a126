"""Keeps a queue's lanes in memory and its deferred events in step, through one sync at a time.

Order rests on one rule: a new delivery enters a lane in memory only while that lane has no row, and none is about to
be written. While the queue is known to have no rows at all, that costs no query.
"""

import time
from collections.abc import Callable, Collection

from flu_django.consumers.queue.jobs import Job
from flu_django.consumers.queue.lanes import Lane, Lanes
from flu_django.consumers.queue.sync import LoadLimit, Sync
from flu_django.consumers.queue.table import DeferredTable, Place

# While a lane is being worked through, its rows are deleted together this often.
_DELETE_SECONDS = 0.1
_SWEEP_SECONDS = 60.0
_NEVER = float("inf")


class Deferrals:
    """Use it under the pool's lock. Instants are on the monotonic clock."""

    def __init__(self, table: DeferredTable, lanes: Lanes, concurrency: int, page: int) -> None:
        self._table = table
        self._lanes = lanes
        self._concurrency = concurrency
        # About how many deferred events are in memory at a time.
        self._page = page
        # A job stays in one of these until a sync has dealt with it.
        self._arrivals: dict[Job, None] = {}
        self._to_store: dict[Job, Place] = {}
        self._finished: list[Job] = []
        self._sync: Sync | None = None
        self._load_at = self._delete_at = self._sweep_at = _NEVER
        self._is_first = self._has_failed = False
        # The queue is known to have no rows if the last sync found none, and none has been expected since it began.
        self._is_empty = self._may_have_new_rows = False

    @property
    def is_syncing(self) -> bool:
        return self._sync is not None

    @property
    def is_idle(self) -> bool:
        """The queue has no rows, and nothing is about to change that."""
        return self._sweep_at == _NEVER and self._is_empty and not (self._arrivals or self._finished)

    @property
    def has_writes(self) -> bool:
        return bool(self._to_store or self._finished)

    def begin(self) -> None:
        """This worker may work on the queue from now on, and another may have left anything."""
        self.expect_rows()
        self._is_first, self._sweep_at = True, time.monotonic()

    def expect_rows(self) -> None:
        """Somebody may have written rows, so the table must be asked before a new delivery starts."""
        self._is_empty, self._may_have_new_rows = False, True
        if self._sweep_at == _NEVER:
            self._sweep_at = time.monotonic() + _SWEEP_SECONDS

    def expect(self, due: float) -> None:
        """A row is due then, in seconds since the epoch."""
        self.expect_rows()
        self._load_at = min(self._load_at, _on_our_clock(due))

    def sweep_soon(self) -> None:
        """There may be rows that no poll would find."""
        self.expect_rows()
        self._sweep_at = time.monotonic()

    def admit(self, job: Job, *, may_have_row: bool) -> None:
        """A new delivery."""
        if may_have_row and (self._arrivals or not self._is_empty):
            self._arrivals[job] = None
        else:
            self._lanes.add(job)

    def take_arrivals(self) -> list[Job]:
        arrivals, self._arrivals = list(self._arrivals), {}
        return arrivals

    def defer(self, lane: Lane) -> None:
        """Move a lane to the table. A job that is running gets a row too, so that it keeps its place."""
        self.expect_rows()
        for place, job in enumerate(lane.jobs):
            due = max(time.time(), task.next_at if job.must_wait and (task := job.first_task) else 0)
            is_running = place < len(lane.running)
            if not (is_running and job.is_deferred):
                job.is_deferred, self._to_store[job] = True, Place(None if place else due, is_running)
        self._lanes.remove(lane, list(lane.waiting))

    def finish(self, job: Job, *, is_last: bool) -> None:
        """A deferred job is done. Its lane's next rows can be loaded only once its own is gone."""
        self._to_store.pop(job, None)
        self._finished.append(job)
        self._delete_at = min(self._delete_at, time.monotonic() + (0 if is_last else _DELETE_SECONDS))

    def drop_writes(self, is_obsolete: Callable[[Job], bool]) -> None:
        self._to_store = {job: place for job, place in self._to_store.items() if job.has_row or not is_obsolete(job)}

    def next_at(self, now: float, *, is_open: bool, may_load: bool) -> float:
        """When there is something to sync."""
        if self._sync:
            return _NEVER
        if self._to_store or self._has_failed or (self._arrivals if is_open else self._finished):
            return now
        if not is_open:
            return _NEVER
        # Without room, the end of a run has this asked again.
        has_room = self._load_at > now or (may_load and self._load_limit())
        return min(self._delete_at, self._sweep_at, self._load_at if has_room else _NEVER)

    def start(self, now: float, *, is_open: bool, may_load: bool) -> Sync:
        sweeps = is_open and now >= self._sweep_at
        loads = is_open and may_load and (now >= self._load_at or sweeps or self.has_writes)
        self._may_have_new_rows, self._delete_at = False, _NEVER
        if sweeps:  # One that is asked for from now on must be another.
            self._sweep_at = _NEVER
        self._sync = Sync(
            self._table,
            list(self._finished),
            dict(self._to_store),
            list(self._arrivals) if is_open else [],
            {lane.name for lane in self._lanes if not (lane.waiting or lane.running)[-1].is_deferred},
            self._load_limit() if loads else None,
            in_hand=self._in_hand() if self._has_failed else None,
            is_first=sweeps and self._is_first,
            sweeps=sweeps,
        )
        return self._sync

    def fail(self) -> None:
        if self._sync and self._sync.sweeps:
            self.sweep_soon()
        self._sync, self._has_failed = None, True
        self.expect_rows()

    def conclude(self, sync: Sync) -> Collection[Job]:
        """Returns the jobs that are now safe in the table."""
        self._sync, self._has_failed = None, False
        del self._finished[: len(sync.finished)]
        for job, place in sync.to_store.items():
            if self._to_store.get(job) is place:  # Otherwise its handler has failed meanwhile.
                del self._to_store[job]
        for job in sync.loaded:
            self._lanes.add(job)
        deferred_since = {job.lane for job in self._to_store}
        for job in sync.arrivals:
            if job in self._arrivals and (job in sync.lined_up or job.lane not in deferred_since):
                del self._arrivals[job]
                if job not in sync.lined_up:
                    self._lanes.add(job)
        self._learn(sync)
        return [*sync.to_store, *sync.lined_up]

    def _learn(self, sync: Sync) -> None:
        if sync.next_due is not None:
            self._load_at = _on_our_clock(sync.next_due)
        if sync.sweeps:
            self._sweep_at = min(self._sweep_at, time.monotonic() + _SWEEP_SECONDS)
        self._is_first = self._is_first and not sync.is_first
        self._is_empty = sync.is_empty and not self._may_have_new_rows
        if self._is_empty and not self._is_first:
            self._sweep_at = _NEVER

    def _in_hand(self) -> list[str]:
        return [job.digest for lane in self._lanes for job in lane.jobs if job.is_deferred]

    def _load_limit(self) -> LoadLimit | None:
        """Enough lanes to keep the threads busy, also while one slow lane fills the page."""
        lanes = list(self._lanes)
        counts = [count for lane in lanes if (count := sum(job.is_deferred for job in lane.jobs))]
        jobs, idle = self._page - sum(counts), self._concurrency - len(counts)
        if idle <= 0 and 2 * jobs < self._page:
            return None
        return LoadLimit(max(jobs, idle), jobs, {lane.name for lane in lanes})


def _on_our_clock(instant: float) -> float:
    return instant - time.time() + time.monotonic()
