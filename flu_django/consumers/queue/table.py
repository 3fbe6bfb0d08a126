"""One queue's deferred events in the database.

A worker writes with single statements and no transaction, so that one that freezes locks nobody out. Each step may
be repeated, and `mark_firsts` or `mark_all_firsts` mends what an interruption between two of them leaves.
"""

import time
from collections.abc import Collection, Iterable, Mapping, Sequence
from itertools import groupby
from typing import Any, NamedTuple

from django.db import connections, router
from django.db.models import Count, F, Max, Min, Q, QuerySet
from django.utils import timezone

from flu_django.conf import QUICK_ATTEMPTS, get_settings
from flu_django.consumers.queue.jobs import Job, lane_column
from flu_django.db.inserts import insert_bodies
from flu_django.db.raw import raw_query
from flu_django.db.tables import chunks, own_rows_of
from flu_django.models.consumers import digest
from flu_django.models.deferred import QUEUED, DeferredEvent, queued_lane
from flu_django.models.failures import stored_key
from flu_django.workers.registry import healthy_records

Reason = DeferredEvent.Reason

_STATE = ("due", "holder", "reason", "handler", "attempts", "error", "progress")
_FACTS = ("digest", "key_digest", "queue_digest", "queue", "event_id", "name", "key", "routing_key", "published")
_COLUMNS = (*_FACTS, "lane", *_STATE, "deferred_at", "body")
_TOGETHER = 200  # New rows or lanes in one statement, within SQLite's limits.


class Place(NamedTuple):
    """How a job is to be left in the table."""

    # None for one that is behind another.
    due: float | None = None
    # Its handler is still running, so it stays this worker's.
    is_held: bool = False
    # It joins the lane of its key, which has been set apart from its queue.
    is_apart: bool = False


class Entry(NamedTuple):
    """A row without its event."""

    id: int
    lane: str
    due: float | None
    holder: str


class DeferredTable:
    def __init__(self, queue: str, worker_id: str = "") -> None:
        options = get_settings().queue(queue)
        self.column = lane_column(options)
        self._digest, self._queued_lane = digest(queue), queued_lane(queue)
        self._sets_apart = options.max_attempts is None and self.column == "queue_digest"
        self._worker_id = worker_id
        # On an ordered queue the lease decides who works, so a row is taken from whoever has it.
        self._is_shared = not options.ordered

    def is_empty(self) -> bool:
        return not self._entries([self._digest], 1, ("queue_digest", "due"))

    def first_entries(self, lanes: Collection[str], count: int = 1) -> dict[str, list[Entry]]:
        """The start of each of these lanes that has rows."""
        found: dict[str, list[Entry]] = {}
        for entry in sorted(self._entries(lanes, count)):
            found.setdefault(entry.lane, []).append(entry)
        return found

    def due_lanes(self, limit: int) -> list[tuple[str, float]]:
        """The lanes that are due first, now or later, and when."""
        rows = self._takeable(self._rows().filter(queue_digest=self._digest, due__isnull=False))
        return [(lane, due or 0.0) for lane, due in rows.order_by("due").values_list("lane", "due")[:limit]]

    def take(self, entries: Sequence[Entry]) -> list[Job]:
        """Those of the rows that are still there, and that no other worker took first."""
        # One that another worker never let go of may be what killed it.
        suspects = {entry.id for entry in entries if entry.holder not in ("", self._worker_id)}
        rows: list[DeferredEvent] = []
        for part in chunks([entry.id for entry in entries]):
            self._takeable(self._rows().filter(pk__in=part)).update(holder=self._worker_id)
            rows += self._rows().filter(pk__in=part, holder=self._worker_id).defer("error")
        rows.sort(key=lambda row: row.pk)
        return [Job.loaded(row, redelivered=row.pk in suspects) for row in rows]

    def add(self, places: Mapping[Job, Place]) -> None:
        """In order. A job that has a row already, as a repeat does, leaves that as it is."""
        connection = connections[self._alias]
        now = connection.ops.adapt_datetimefield_value(timezone.now())
        self._move_queued({job: place for job, place in places.items() if job.queued_row})
        for part in chunks((each for each in places.items() if not each[0].queued_row), _TOGETHER):
            rows = [
                (*_facts(job), job.key_digest if place.is_apart else job.lane, *self._state(job, place), now, job.body)
                for job, place in part
            ]
            insert_bodies(connection, DeferredEvent, _COLUMNS, rows)

    def put_back(self, places: Mapping[Job, Place]) -> None:
        """For jobs that have a row."""
        ours = self._rows().filter(holder=self._worker_id)
        for job, place in places.items():
            if job.has_run:
                ours.filter(digest=job.digest).update(**dict(zip(_STATE, self._state(job, place), strict=True)))
        for part in chunks(job.digest for job, place in places.items() if not (job.has_run or place.is_held)):
            ours.filter(digest__in=part).update(holder="")

    def set_apart(self, jobs: Iterable[Job]) -> None:
        """Give the key of each job that keeps failing a lane of its own, so that the rest of its queue goes on."""
        for job in jobs if self._sets_apart else ():
            if job.lane == self._digest and any(
                each.attempts >= QUICK_ATTEMPTS for each in job.progress.tasks.values()
            ):
                rows = self._rows().filter(key=stored_key(job.key), key_digest=job.key_digest)
                rows.update(lane=job.key_digest)

    def find_apart(self, jobs: Collection[Job]) -> list[Job]:
        """Those that would be in the lane of their queue, if their keys did not have lanes of their own."""
        apart = self.first_entries({job.key_digest for job in jobs if job.lane == self._digest})
        return [job for job in jobs if job.key_digest in apart] if apart else []

    def regroup(self) -> None:
        """The queue's options may have changed since its rows were written. It reads them all."""
        rows = self._rows().filter(queue_digest=self._digest).exclude(lane=F(self.column)).exclude(lane=F("key_digest"))
        rows.update(lane=F(self.column))

    def defer_queued(self) -> None:
        """Line up what the database broker has for this queue. Follow it with `mark_all_firsts`.

        A row that a living worker has in hand is left to it, since it could not ack a deferred one.
        """
        if last := self._rows().filter(lane=self._queued_lane).aggregate(last=Max("id"))["last"]:
            queued = self._takeable(self._rows().filter(lane=self._queued_lane, pk__lte=last))
            apart = self._rows().filter(queue_digest=self._digest, lane=F("key_digest")).values_list("lane", flat=True)
            for part in chunks(apart.distinct() if self.column == "queue_digest" else ()):
                queued.filter(key_digest__in=part).update(**self._placement(is_apart=True))
            queued.update(**self._placement(is_apart=False))

    def let_go(self, keep: Collection[str]) -> None:
        """Of all that this worker holds, but for these digests."""
        ours = self._rows().filter(queue_digest=self._digest, holder=self._worker_id)
        ours.exclude(digest__in=keep).update(holder="")

    def delete(self, jobs: Iterable[Job]) -> None:
        for part in chunks(job.digest for job in jobs):
            self._rows().filter(digest__in=part)._raw_delete(self._alias)

    def mark_firsts(self, lanes: Collection[str]) -> bool:
        """Have the first row of each lane due, unless it has a time of its own. Says whether one had none."""
        return self._mark([first.id for first in self._entries(lanes, 1) if first.due is None])

    def mark_all_firsts(self) -> None:
        """It reads all of the queue's rows."""
        lanes = self._rows().filter(queue_digest=self._digest).values("lane").order_by()
        unmarked = lanes.annotate(marks=Count("due"), first=Min("id")).filter(marks=0)
        self._mark(list(unmarked.values_list("first", flat=True)))

    def unmark_behind(self, first: Entry) -> None:
        """Or a lane whose first row is not due would be found due by each poll."""
        self._rows().filter(lane=first.lane, pk__gt=first.id, due__isnull=False).update(due=None)

    def recheck_deploys(self) -> None:
        """Have the events that wait for a newer worker looked at now."""
        now = time.time()
        self._rows().filter(queue_digest=self._digest, due__gt=now, reason=Reason.DEPLOY).update(due=now)

    @property
    def _alias(self) -> str:
        return router.db_for_write(DeferredEvent)

    def _rows(self) -> QuerySet[DeferredEvent]:
        return own_rows_of(DeferredEvent.with_queued)

    def _move_queued(self, places: Mapping[Job, Place]) -> None:
        """In order, so that an interruption leaves no row in a lane while an earlier one is still queued."""
        for (state, is_apart), run in groupby(places.items(), lambda each: (self._state(*each), each[1].is_apart)):
            values = self._placement(is_apart=is_apart) | dict(zip(_STATE, state, strict=True))
            for part in chunks(job.queued_row for job, _ in run):
                self._rows().filter(pk__in=part, reason=QUEUED).update(**values)

    def _placement(self, *, is_apart: bool) -> dict[str, Any]:
        """What turns a queued row into a deferred one."""
        column = "key_digest" if is_apart else self.column
        lane = self._digest if column == "queue_digest" else F(column)
        return {"queue_digest": self._digest, "lane": lane, "reason": Reason.BEHIND, "deferred_at": timezone.now()}

    def _takeable(self, rows: QuerySet[DeferredEvent]) -> QuerySet[DeferredEvent]:
        if not self._is_shared:
            return rows
        others = healthy_records().filter(role="consumer").exclude(id=self._worker_id)
        return rows.filter(~Q(holder__in=list(others.values_list("id", flat=True))))

    def _mark(self, numbers: list[int]) -> bool:
        for part in chunks(numbers):
            self._rows().filter(pk__in=part, due=None).update(due=time.time())
        return bool(numbers)

    def _entries(self, lanes: Collection[str], count: int, index: tuple[str, str] = ("lane", "id")) -> list[Entry]:
        """A few steps of an index for each lane, however long it is."""
        connection = connections[self._alias]
        table, lane, place = map(connection.ops.quote_name, (DeferredEvent._meta.db_table, *index))
        # PostgreSQL must expect many rows, whatever its statistics say, or it reads and sorts the whole lane. So it is
        # given no upper bound, and a lower one that its planner cannot see.
        bound = "(SELECT %s)" if connection.vendor == "postgresql" else "%s"
        order = f"{lane}, {place}"
        start = f"SELECT id, {lane}, due, holder FROM {table} WHERE {lane} >= {bound} ORDER BY {order} LIMIT {count:d}"
        entries: list[Entry] = []
        for part in chunks(lanes, _TOGETHER):
            sql = " UNION ALL ".join([f"SELECT * FROM ({start}) head WHERE {lane} = %s"] * len(part))
            entries += map(Entry._make, raw_query(connection, sql, [each for name in part for each in (name, name)]))
        return entries

    def _state(self, job: Job, place: Place) -> tuple[Any, ...]:
        holder, progress, task = self._worker_id if place.is_held else "", job.progress, job.first_task
        if not (task and job.has_run):
            stored = progress.dump() if progress.origin else ""
            return place.due, holder, Reason.BEHIND.value, progress.only, 0, "", stored
        reason = Reason.DEPLOY if task.recheck else Reason.RETRY if task.attempts else Reason.BEHIND
        return place.due, holder, reason.value, task.handler, task.attempts, task.error, progress.dump()


def due_queues(queues: Iterable[str], until: float) -> dict[str, float]:
    """Those that have a row due by then, each with its earliest time."""
    names = {digest(queue): queue for queue in queues}
    rows = own_rows_of(DeferredEvent.with_queued).filter(queue_digest__in=names, due__lte=until)
    return {names[each]: due for each, due in rows.values_list("queue_digest").annotate(Min("due")).order_by()}


def queues_with_queued_rows(queues: Iterable[str]) -> list[str]:
    lanes = {queued_lane(queue): queue for queue in queues}
    rows = own_rows_of(DeferredEvent.with_queued).filter(lane__in=lanes)
    return [lanes[lane] for lane in rows.values_list("lane", flat=True).distinct()]


def _facts(job: Job) -> tuple[Any, ...]:
    event = job.event
    assert event, "a message that is no event is parked, and never deferred"
    digests = job.digest, job.key_digest, job.queue_digest
    names = job.queue, event.id, event.name[:255], stored_key(job.key), event.routing_key
    return *digests, *names, event.timestamp.timestamp()
