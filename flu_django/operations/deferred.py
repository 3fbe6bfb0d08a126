"""Running a deferred event now, parking it, or erasing it."""

import time
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator
from datetime import UTC, datetime
from functools import partial

from django.db import transaction
from django.db.models import Q

from flu_django.consumers.queue import parking
from flu_django.consumers.queue.progress import Progress, Task
from flu_django.consumers.queue.table import DeferredTable
from flu_django.db.tables import own_rows
from flu_django.events import wire
from flu_django.events.event import Event
from flu_django.exceptions import FluError
from flu_django.models.deferred import QUEUED, DeferredEvent
from flu_django.models.failures import ParkedEvent
from flu_django.operations.readable import duration
from flu_django.operations.selections import Rows, Selection, Step, Steps
from flu_django.workers.registry import healthy_records

IN_HAND = "What a worker has in hand cannot be parked. Try again, or pause the queue first."
IN_ORDER = "Each runs after those ahead of it, and not while its queue is paused."

_WHY = "An operator parked it while it was deferred."
_HASTENED_TOGETHER, _CHANGED_TOGETHER = 500, 50
# In all, for workers to let go of rows that are to be parked.
_PATIENCE_SECONDS, _POLL_SECONDS = 3.0, 0.02


class SetAsideError(FluError):
    """An operator parked a deferred event."""


class InHandError(FluError):
    """A worker is at work on a deferred event."""


def due_at(row: DeferredEvent) -> datetime | None:
    return None if row.due is None else datetime.fromtimestamp(row.due, UTC)


def describe_due(row: DeferredEvent) -> str:
    if row.due is None:
        return f"after {ahead.reference}" if (ahead := getattr(row, "ahead", None)) else "in its turn"
    return "now" if (left := row.due - time.time()) < 1 else f"in {duration(left)}"


def note_ahead(rows: Collection[DeferredEvent]) -> None:
    """Give each row the attribute `ahead`: the event that holds it up, or None."""
    firsts = _firsts_of(_lanes_of(rows))
    found = own_rows(DeferredEvent).defer("body", "progress").in_bulk(firsts.values())
    for row in rows:
        vars(row)["ahead"] = found.get(first) if (first := firsts.get(row.lane, row.pk)) != row.pk else None


def run_now(selection: Selection) -> Steps:
    """End their waits. None overtakes another, so its lane's first is due too."""
    table = selection.table
    for batch in selection.batches(_HASTENED_TOGETHER):
        rows = list(selection.rows(batch).only("queue", "lane"))
        firsts, now = list(_firsts_of(_lanes_of(rows)).values()), time.time()
        for number, text in table.filter(pk__in={*batch, *firsts}).exclude(progress="").values_list("pk", "progress"):
            progress = Progress.load(text)
            for task in progress.tasks.values():
                task.due = min(task.due, now)
            table.filter(pk=number, progress=text).update(progress=progress.dump())
        table.filter(Q(due__gt=now) | Q(due=None), pk__in=firsts).update(due=now)
        yield Step(len(batch), [row.pk for row in rows])


def park(selection: Selection) -> Steps:
    """Oldest first."""
    return change(selection, _park)


def change(selection: Selection, apply: Callable[[DeferredEvent], None]) -> Steps:
    """Have `apply` delete or rewrite each row, in a transaction, while no worker has it."""
    shortened_lanes: dict[str, set[str]] = defaultdict(set)
    deadline = time.monotonic() + _PATIENCE_SECONDS
    try:
        for batch in selection.batches(_CHANGED_TOGETHER):
            changed: dict[int, DeferredEvent] = {}
            waiting = batch
            while True:
                changed |= _change_free(selection.rows(waiting), apply)
                held = list(selection.rows([each for each in batch if each not in changed]).defer("body", "error"))
                if not (waiting := [row.pk for row in held]) or time.monotonic() >= deadline:
                    break
                time.sleep(_POLL_SECONDS)
            for queue, names in _lanes_of(row for row in changed.values() if row.reason != QUEUED).items():
                shortened_lanes[queue] |= names
            yield Step(len(batch), list(changed), dict.fromkeys(held, InHandError(IN_HAND)))
    finally:  # Only now, or a worker would start on the rest of the selection.
        for queue, names in shortened_lanes.items():
            DeferredTable(queue).mark_firsts(names)


def _lanes_of(rows: Iterable[DeferredEvent]) -> dict[str, set[str]]:
    """By queue."""
    lanes: dict[str, set[str]] = defaultdict(set)
    for row in rows:
        lanes[row.queue].add(row.lane)
    return lanes


def _firsts_of(lanes: dict[str, set[str]]) -> dict[str, int]:
    pages = (page for queue, names in lanes.items() for page in DeferredTable(queue).first_entries(names).values())
    return {page[0].lane: page[0].id for page in pages}


def _change_free(rows: Rows, apply: Callable[[DeferredEvent], None]) -> dict[int, DeferredEvent]:
    free = rows.exclude(holder__in=list(healthy_records().values_list("id", flat=True)))
    with transaction.atomic(rows.db):
        # The lock keeps a worker from taking a row between this read and its change.
        locked = {row.pk: row for row in free.order_by("pk").select_for_update()}
        for row in locked.values():
            apply(row)
    return locked


def _park(row: DeferredEvent) -> None:
    event, progress, mark = wire.decode(bytes(row.body)), Progress.load(row.progress), ""
    for parked in _parked_rows(row, event, progress):
        parked.overtaken_by = mark or progress.overtaken_by
        parking.store(parked, progress.parked_row)
        mark = parked.overtaken_by
        transaction.on_commit(partial(parking.announce, parked, event, SetAsideError(_WHY)), row._state.db)
    row.delete()


def _parked_rows(row: DeferredEvent, event: Event, progress: Progress) -> Iterator[ParkedEvent]:
    """One for each handler that is not done, or one for them all if none has seen the event."""
    for task in progress.tasks.values() if progress.tasks or progress.done else [Task(progress.only)]:
        is_unmatched = row.reason == DeferredEvent.Reason.DEPLOY and not task.attempts
        reason = ParkedEvent.Reason.UNMATCHED if is_unmatched else ParkedEvent.Reason.FAILED
        error = f"{_WHY}\n{task.error}".strip()
        yield parking.make_row(
            row.queue, bytes(row.body), event, reason, error, handler=task.handler, attempts=task.attempts
        )
