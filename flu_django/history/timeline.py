"""Recorded events in the order of time, each with what has become of it."""

import contextlib
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import datetime
from typing import Literal, NamedTuple

from django.db import Error

from flu_django.db.tables import has_table, own_rows
from flu_django.delivery.backlog import outbox_databases
from flu_django.delivery.sequences import offset_of
from flu_django.delivery.table import OutboxTable
from flu_django.events.event import Event
from flu_django.history.fates import Fate, fates_of
from flu_django.history.reading import Position, Recorded, having, read, windows_of
from flu_django.models import AbandonedEvent, OutboxEvent, RecordedEvent

PAGE_SIZE = 50


@dataclass
class Entry:
    event: Event
    occurred_at: datetime
    state: Literal["waiting", "abandoned", "published"]
    # What an operator can act on.
    row: RecordedEvent | AbandonedEvent
    # Without the queues that do not want it.
    fates: list[Fate]


class Page(NamedTuple):
    # Oldest first.
    entries: list[Entry]
    # Where to ask for the page before this one, if there is one.
    earlier: Position | None


def rows_with(field: str, value: str) -> Recorded:
    return own_rows(RecordedEvent).filter(having(field, value))


def latest_page(rows: Recorded, before: Position | None = None) -> Page:
    rows = (rows.filter(before.earlier) if before else rows).order_by("-occurred_at", "-id")
    heads = list(rows.values_list("id", flat=True)[: PAGE_SIZE + 1])
    shown = read(numbers := next(windows_of(heads[:PAGE_SIZE]), []))  # Fewer, if they are large.
    return Page(entries_of(shown), Position.of(shown[0]) if shown and len(heads) > len(numbers) else None)


def entries_of(rows: Sequence[RecordedEvent]) -> list[Entry]:
    waiting = _waiting(rows)  # Asked first, since an event goes from there to the other table.
    given_up = own_rows(AbandonedEvent).filter(event_id__in=[row.event_id for row in rows], queue="")
    abandoned = {each.event_id: each for each in given_up.defer("body", "error")}
    fates = fates_of([row.event for row in rows if row.event_id not in waiting and row.event_id not in abandoned])
    return [
        Entry(
            row.event,
            row.occurred_at,
            "abandoned" if row.event_id in abandoned else "waiting" if row.event_id in waiting else "published",
            abandoned.get(row.event_id, row),
            [fate for fate in fates.get(row.event_id, ()) if fate.state != "unwanted"],
        )
        for row in rows
    ]


def _waiting(rows: Sequence[RecordedEvent]) -> set[str]:
    """The ids of those that an outbox has yet to send. It has no index by event, but a sequence tells the row."""
    by_sequence = [(row.sequence, row.event_id) for row in rows if row.sequence]
    waiting = set()
    for database in outbox_databases() if by_sequence else ():
        with contextlib.suppress(Error):
            if has_table(OutboxEvent, database):
                offset = offset_of(database)
                found = OutboxTable(database).waiting().filter(id__in=[each - offset for each, _ in by_sequence])
                held = dict(found.values_list("id", "event_id"))
                # What a trigger wrote has no event id yet.
                waiting |= {event_id for each, event_id in by_sequence if held.get(each - offset) in (event_id, "")}
    return waiting
