"""One visit to the table of deferred events, for all that a queue has to write and to ask."""

import time
from collections.abc import Collection
from dataclasses import dataclass, field
from typing import NamedTuple

from flu_django.conf import get_settings
from flu_django.consumers.queue import parking
from flu_django.consumers.queue.jobs import Job
from flu_django.consumers.queue.table import DeferredTable, Entry, Place

_MAX_LANES = 200
# Another worker was faster, or the rows changed meanwhile.
_CONTENTION_SECONDS = 0.05


class LoadLimit(NamedTuple):
    """How much may be loaded."""

    lanes: int
    jobs: int
    # The lanes that the worker has in hand already.
    busy: Collection[str]


@dataclass(eq=False)
class Sync:
    """After a database's error, all of it may be done again."""

    table: DeferredTable
    finished: list[Job]
    to_store: dict[Job, Place]
    # New deliveries, which line up where their lane has rows.
    arrivals: list[Job]
    # The lanes that end in a delivered job in memory. Arrivals go behind that, whatever rows a stale worker has added.
    in_memory: Collection[str]
    # None where nothing is to be loaded.
    limit: LoadLimit | None
    # After a sync that failed, and may have taken rows: the digests of those that the worker does have.
    in_hand: list[str] | None
    # Whether this worker has just begun on the queue, and whether to look for lanes that no poll would find.
    is_first: bool
    sweeps: bool

    # The results.
    lined_up: dict[Job, Place] = field(default_factory=dict)
    loaded: list[Job] = field(default_factory=list)
    # When to load next, in seconds since the epoch. None if nothing has been learnt of that.
    next_due: float | None = None
    is_empty: bool = False

    def perform(self) -> None:
        table = self.table
        if self.sweeps:
            table.regroup()
            if get_settings().has_server:  # What is queued in the table is from before the project had that broker.
                table.defer_queued()
        table.delete(self.finished)
        table.put_back({job: place for job, place in self.to_store.items() if job.has_row})
        table.add({job: place for job, place in self.to_store.items() if not job.has_row})
        for job in self.to_store:
            job.has_row = True
        table.set_apart(self.to_store)
        if self.in_hand is not None:
            table.let_go(keep=self.in_hand)
        occupied = table.first_entries({job.lane for job in self.arrivals}.difference(self.in_memory))
        apart = set(table.find_apart(self.arrivals))
        self.lined_up = {
            job: Place(is_apart=job in apart) for job in self.arrivals if job in apart or job.lane in occupied
        }
        table.add(self.lined_up)
        lanes = {job.lane for job in (*self.finished, *self.to_store, *self.lined_up)}
        # Also after lining up: an operator may have parked the lane's last row in the meantime.
        marked = table.mark_firsts(lanes | {job.key_digest for job in apart})
        if self.is_first:
            table.recheck_deploys()
        if self.sweeps:
            table.mark_all_firsts()
        if self.limit:
            self._load(self.limit)
        elif marked or self.finished or self.to_store or self.sweeps:
            self.next_due = time.time()
        self.is_empty = not (self.to_store or self.lined_up or self.loaded) and table.is_empty()
        parking.parked_keys.expire()  # An operator may have parked a row that these jobs were behind.

    def _load(self, limit: LoadLimit) -> None:
        now, wanted = time.time(), min(limit.lanes, _MAX_LANES)
        times = [each for each in self.table.due_lanes(wanted + 1 + len(limit.busy)) if each[0] not in limit.busy]
        lanes = {lane for lane, due in times[:wanted] if due <= now}
        entries: list[Entry] = []
        for page in self.table.first_entries(lanes, max(1, limit.jobs // max(1, len(lanes)))).values():
            if (page[0].due or now) <= now:
                entries += page
            else:
                self.table.unmark_behind(page[0])
        self.loaded = self.table.take(entries)
        self.next_due = next((due for lane, due in times if lane not in lanes), float("inf"))
        if len({job.lane for job in self.loaded}) < len(lanes):
            self.next_due = now + _CONTENTION_SECONDS
