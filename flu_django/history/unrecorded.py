"""Events that belong in the history and are not there yet: in an outbox, abandoned, or set aside by the relay."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

import orjson
from django.db import Error, connections
from django.db.models import Q

from flu_django.db.tables import has_table, own_rows
from flu_django.delivery.outbox import batches
from flu_django.delivery.outbox.backlog import outbox_databases
from flu_django.delivery.outbox.rows import UNBUILT, is_unbuilt
from flu_django.delivery.outbox.table import OutboxTable
from flu_django.events import wire
from flu_django.events.event import Event
from flu_django.events.message import Message
from flu_django.events.values import clean_text
from flu_django.exceptions import InvalidEventError
from flu_django.models import AbandonedEvent, OutboxEvent
from flu_django.models.history import UnrecordedEvent
from flu_django.operations.failures import Rows, exactly, with_bytes

# These tables lack the indexes, which every write would pay for. So only their newest rows are searched.
SEARCHED_ROWS = 20_000
# What a trigger wrote has no key until it is built, which takes far longer.
SEARCHED_TRIGGER_ROWS = 500
MAX_FOUND = 50
PARTIAL = "Not all events that wait or were abandoned could be searched, so some of those may be missing here."

State = Literal["waiting", "abandoned", "published"]


class Subject(NamedTuple):
    """The events whose attribute has this value."""

    attribute: Literal["id", "key", "request_id", "causation_id"]
    value: str
    emitter: str | None = None

    @property
    def column(self) -> str:
        return "event_id" if self.attribute == "id" else self.attribute

    @property
    def has_column(self) -> bool:
        """Outside the history, the other two are only in the body."""
        return self.attribute in ("id", "key")

    @property
    def roughly(self) -> Q:
        if self.has_column:
            return exactly(self.column, self.value)
        return with_bytes(orjson.dumps(clean_text(self.value)))

    def matches(self, event: Event) -> bool:
        return getattr(event, self.attribute) == self.value and self.emitter in (None, event.emitter)


class Found(NamedTuple):
    event: Event
    state: State
    # The abandoned event.
    row: AbandonedEvent | None = None


@dataclass
class Search:
    subjects: list[Subject]
    found: dict[str, Found] = field(default_factory=dict)
    # Some rows were not looked at, or not taken.
    is_partial: bool = False

    def of(self, subject: Subject) -> list[Found]:
        return [each for each in self.found.values() if subject.matches(each.event)]


def search(*subjects: Subject) -> Search:
    """In the order in which an event moves on, so that it is not missed while it does."""
    result = Search(list(subjects))
    for database in outbox_databases():
        try:
            if has_table(OutboxEvent, database):
                _add(result, "waiting", _built_trigger_rows(database, result))
                _add(result, "waiting", _matching(own_rows(OutboxEvent, database), result))
            if has_table(UnrecordedEvent, database):
                _add(result, "published", _matching(own_rows(UnrecordedEvent, database), result))
        except Error:
            result.is_partial = True
    _add(result, "abandoned", _matching(own_rows(AbandonedEvent).defer("error"), result))
    return result


def _matching(table: Rows, result: Search) -> Iterator[Any]:
    floor = table.order_by("-id").values_list("id", flat=True)[SEARCHED_ROWS:].first()
    for subject in result.subjects:
        rows = table.filter(subject.roughly).exclude(routing_key__startswith="replayed.")
        if floor and not (subject.has_column and table.model is AbandonedEvent):
            rows, result.is_partial = rows.filter(id__gt=floor), True
        newest = list(rows.order_by("-id")[: MAX_FOUND + 1])
        result.is_partial = result.is_partial or len(newest) > MAX_FOUND
        yield from reversed(newest[:MAX_FOUND])


def _built_trigger_rows(database: str, result: Search) -> list[Message]:
    if connections[database].vendor != "postgresql":
        return []
    table = OutboxTable(database)
    newest = table.rows().order_by("-id").values_list("id", flat=True)
    unbuilt = newest.filter(id__gt=newest[SEARCHED_ROWS:].first() or 0, notes__reason=UNBUILT)
    if not (ids := list(unbuilt[: SEARCHED_TRIGGER_ROWS + 1])):
        return []
    result.is_partial = result.is_partial or len(ids) > SEARCHED_TRIGGER_ROWS
    rows = list(filter(is_unbuilt, table.read(ids[:SEARCHED_TRIGGER_ROWS])))
    return [message for message in batches.builders[-1](database, rows).values() if isinstance(message, Message)]


def _add(result: Search, state: State, holders: Iterable[Any]) -> None:
    for holder in holders:
        try:
            event = wire.decode(bytes(holder.body))
        except InvalidEventError:  # A trigger's row, which is looked at once it is built.
            continue
        if any(subject.matches(event) for subject in result.subjects):
            result.found[event.id] = Found(event, state, holder if state == "abandoned" else None)
