"""Running a deferred event now, parking it, or erasing it."""

import time
from collections import defaultdict
from collections.abc import Generator, Iterable, Iterator
from datetime import UTC, datetime

from django.db import transaction
from django.db.models import Q

from flu_django.consumers import parking
from flu_django.consumers.deferred.table import DeferredTable
from flu_django.consumers.progress import Progress, Task
from flu_django.db.tables import own_rows
from flu_django.events import wire
from flu_django.events.event import Event
from flu_django.exceptions import FluError
from flu_django.models.deferred import DeferredEvent
from flu_django.models.failures import ParkedEvent
from flu_django.operations.failures import Rows, in_batches
from flu_django.operations.readable import duration
from flu_django.workers.registry import healthy_records

Steps = Generator[tuple[list[DeferredEvent], int], None, None]

IN_HAND = "What a worker has in hand cannot be parked. Try again, or pause the queue first."
IN_ORDER = "Each runs after those ahead of it, and not while its queue is paused."

_WHY = "An operator parked it while it was deferred."
_HASTENED_TOGETHER, _PARKED_TOGETHER = 500, 50
# In all, for workers to let go of rows that are to be parked.
_PATIENCE_SECONDS, _POLL_SECONDS = 3.0, 0.02


class SetAsideError(FluError):
    """An operator parked a deferred event."""


def due_at(row: DeferredEvent) -> datetime | None:
    return None if row.due is None else datetime.fromtimestamp(row.due, UTC)


def describe_due(row: DeferredEvent) -> str:
    if row.due is None:
        return "in its turn"
    return "now" if (left := row.due - time.time()) < 1 else f"in {duration(left)}"


def run_now(rows: Rows) -> Iterator[int]:
    """End their waits, and tell how many each step took. None overtakes another, so its lane's first is due too."""
    table = own_rows(DeferredEvent)
    for batch in in_batches(rows, _HASTENED_TOGETHER):
        lanes = _lanes_of(table.filter(pk__in=batch).defer("body", "error", "progress"))
        pages = (page for queue, names in lanes.items() for page in DeferredTable(queue).first_entries(names).values())
        firsts = [page[0].id for page in pages]
        now = time.time()
        for number, text in table.filter(pk__in={*batch, *firsts}).exclude(progress="").values_list("pk", "progress"):
            progress = Progress.load(text)
            for task in progress.tasks.values():
                task.due = min(task.due, now)
            table.filter(pk=number, progress=text).update(progress=progress.dump())
        table.filter(Q(due__gt=now) | Q(due=None), pk__in=firsts).update(due=now)
        yield len(batch)


def park(rows: Rows) -> Steps:
    """Oldest first. Each step gives the rows that it parked, and how many it had to leave in a worker's hands."""
    return _take_out(rows, parks=True)


def discard(rows: Rows) -> Steps:
    """The same, but nothing is kept of them."""
    return _take_out(rows, parks=False)


def _take_out(rows: Rows, *, parks: bool) -> Steps:
    shortened_lanes: dict[str, set[str]] = defaultdict(set)
    deadline = time.monotonic() + _PATIENCE_SECONDS
    try:
        for batch in in_batches(rows, _PARKED_TOGETHER):
            moved = _move(batch, parks=parks)
            while (left := own_rows(DeferredEvent).filter(pk__in=batch).count()) and time.monotonic() < deadline:
                time.sleep(_POLL_SECONDS)
                moved += _move(batch, parks=parks)
            for queue, names in _lanes_of(moved).items():
                shortened_lanes[queue] |= names
            yield moved, left
    finally:  # Only now, or a worker would start on the rest of the selection.
        for queue, names in shortened_lanes.items():
            DeferredTable(queue).mark_firsts(names)


def _lanes_of(rows: Iterable[DeferredEvent]) -> dict[str, set[str]]:
    """By queue."""
    lanes: dict[str, set[str]] = defaultdict(set)
    for row in rows:
        lanes[row.queue].add(getattr(row, DeferredTable(row.queue).column))
    return lanes


def _move(numbers: list[int], *, parks: bool) -> list[DeferredEvent]:
    table, living = own_rows(DeferredEvent), list(healthy_records().values_list("id", flat=True))
    free = table.filter(pk__in=numbers).exclude(holder__in=living)
    announcements = []
    with transaction.atomic(table.db):
        # The lock keeps a worker from taking a row between this read and its delete.
        rows = list(free.order_by("pk").select_for_update())
        for row in rows if parks else ():
            event = wire.decode(bytes(row.body))
            for parked in _parked_rows(row, event):
                parking.store(parked)
                announcements.append((parked, event, SetAsideError(_WHY)))
        table.filter(pk__in=[row.pk for row in rows]).only("pk").delete()
    for announcement in announcements:
        parking.announce(*announcement)
    return rows


def _parked_rows(row: DeferredEvent, event: Event) -> Iterator[ParkedEvent]:
    """One for each handler that is not done, or one for them all if none has seen the event."""
    progress = Progress.load(row.progress)
    for task in progress.tasks.values() if progress.tasks or progress.done else [Task(progress.only)]:
        is_unmatched = row.reason == DeferredEvent.Reason.DEPLOY and not task.attempts
        reason = ParkedEvent.Reason.UNMATCHED if is_unmatched else ParkedEvent.Reason.FAILED
        error = f"{_WHY}\n{task.error}".strip()
        yield parking.make_row(
            row.queue, bytes(row.body), event, reason, error, handler=task.handler, attempts=task.attempts
        )
