"""Events in the order of time, each with what has become of it."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from datetime import datetime
from typing import NamedTuple

from flu_django.db.tables import own_rows
from flu_django.events.event import Event
from flu_django.history.fates import Fate, fates_of
from flu_django.history.reading import Position, Recorded, read, windows_of
from flu_django.history.unrecorded import Found, State, Subject
from flu_django.models import AbandonedEvent, RecordedEvent
from flu_django.models.history import as_stored
from flu_django.operations.failures import exactly

PAGE_SIZE = 50


@dataclass
class Entry:
    event: Event
    occurred_at: datetime
    state: State
    # None for one that is in an outbox, or beside it.
    row: RecordedEvent | AbandonedEvent | None
    # Without the queues that do not want it.
    fates: list[Fate] = field(default_factory=list)


class Page(NamedTuple):
    # Oldest first.
    entries: list[Entry]
    # Where to ask for the page before this one, if there is one.
    earlier: Position | None


def rows_of(subject: Subject) -> Recorded:
    rows = own_rows(RecordedEvent).filter(exactly(subject.column, subject.value))
    return rows if subject.emitter is None else rows.filter(exactly("emitter", subject.emitter))


def latest_page(rows: Recorded, others: Iterable[Found], before: Position | None = None) -> Page:
    """The latest of these rows, and in their places those of the others that fall into the same time."""
    rows = (rows.filter(before.earlier) if before else rows).order_by("-occurred_at", "-id")
    heads = list(rows.values_list("id", flat=True)[: PAGE_SIZE + 1])
    shown = read(numbers := next(windows_of(heads[:PAGE_SIZE]), []))  # Fewer, if they are large.
    earlier = Position.of(shown[0]) if shown and len(heads) > len(numbers) else None
    return Page(merge(shown, between(others, earlier, before)), earlier)


def between(others: Iterable[Found], start: Position | None, end: Position | None) -> list[Found]:
    return [
        each
        for each in others
        if not (start and as_stored(each.event.timestamp) < start.occurred_at)
        and not (end and as_stored(each.event.timestamp) >= end.occurred_at)
    ]


def merge(rows: Sequence[RecordedEvent], others: Sequence[Found]) -> list[Entry]:
    """An event may have been recorded since the others were found, or just before its outbox row was deleted."""
    repeats = own_rows(RecordedEvent).filter(event_id__in=[each.event.id for each in others])
    recorded = set(repeats.values_list("event_id", flat=True))
    entries = [Entry(row.event, row.occurred_at, "published", row) for row in rows]
    entries += [
        Entry(event, as_stored(event.timestamp), state, row) for event, state, row in others if event.id not in recorded
    ]
    fates = fates_of([entry.event for entry in entries if entry.state == "published"])
    for entry in entries:
        entry.fates = [fate for fate in fates.get(entry.event.id, ()) if fate.state != "unwanted"]
    return sorted(entries, key=lambda entry: entry.occurred_at)
