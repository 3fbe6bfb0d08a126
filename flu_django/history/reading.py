"""Choosing recorded events, and going through any number of them in order."""

import sys
from collections.abc import Iterator
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from typing import NamedTuple, Self

from django.db.models import Q, QuerySet
from django.db.models.functions import Length

from flu_django.broker.publisher import WINDOW_EVENTS, in_windows
from flu_django.capture.build.lookup import with_former_keys
from flu_django.db.tables import own_rows, row_number
from flu_django.events.printing import spellings
from flu_django.events.values import format_instant
from flu_django.models.history import OLDEST_FIRST, RecordedEvent, as_stored
from flu_django.operations.failures import exactly

Recorded = QuerySet[RecordedEvent]

_EPOCH = datetime.fromtimestamp(0, UTC)
_MICROSECOND = timedelta(microseconds=1)


class Position(NamedTuple):
    """An event's place in the history's order. It stays valid after that event has expired."""

    occurred_at: datetime
    id: int

    @classmethod
    def of(cls, row: RecordedEvent) -> Self:
        return cls(row.occurred_at, row.pk)

    @classmethod
    def parse(cls, text: str) -> Self:
        """Raises ValueError."""
        microseconds, _, digits = text.strip().rpartition("-")
        if (number := row_number(digits)) is None:
            raise ValueError(text)
        try:
            return cls(as_stored(_EPOCH + int(microseconds) * _MICROSECOND), number)
        except OverflowError:
            raise ValueError(text) from None

    def __str__(self) -> str:
        return f"{(datetime.fromisoformat(format_instant(self.occurred_at)) - _EPOCH) // _MICROSECOND}-{self.id}"

    # Each has a bound on the time alone, since a database starts an index scan from no other.

    @property
    def later(self) -> Q:
        return Q(occurred_at__gte=self.occurred_at) & (Q(occurred_at__gt=self.occurred_at) | Q(id__gt=self.id))

    @property
    def earlier(self) -> Q:
        return Q(occurred_at__lte=self.occurred_at) & (Q(occurred_at__lt=self.occurred_at) | Q(id__lt=self.id))


@dataclass(frozen=True)
class Filters:
    """As people type them. An empty text, which an unset shell variable gives, matches nothing."""

    key: str | None = None
    name: str | None = None
    request_id: str | None = None
    emitter: str | None = None
    since: datetime | None = None
    before: datetime | None = None

    def rows(self) -> Recorded:
        rows = own_rows(RecordedEvent)
        for field in ("key", "name", "request_id"):
            if (typed := getattr(self, field)) is not None:
                rows = rows.filter(having(field, find_spelling(field, typed) or typed)) if typed else rows.none()
        if self.emitter is not None:
            rows = rows.filter(exactly("emitter", self.emitter.strip()))
        if self.since:
            rows = rows.filter(occurred_at__gte=self.since)
        return rows.filter(occurred_at__lt=self.before) if self.before else rows


def having(field: str, value: str) -> Q:
    """A key stands for its row, which had another before its model was renamed."""
    return Q(
        *(exactly(field, each) for each in (with_former_keys(value) if field == "key" else [value])), _connector=Q.OR
    )


def find_spelling(field: str, typed: str) -> str | None:
    """The value of an indexed field that somebody means, who may have added a space or a capital. None if none is."""
    rows = own_rows(RecordedEvent).order_by(*OLDEST_FIRST).values_list("pk", flat=True)
    # With the order, no planner reads the table in the hope of an early match.
    return next(
        (
            text
            for text in (*spellings(typed), typed.strip().lower())
            if text and rows.filter(having(field, text)).first() is not None
        ),
        None,
    )


def in_order(
    rows: Recorded, after: Position | None = None, *, size: int = WINDOW_EVENTS, limit: int = sys.maxsize
) -> Iterator[list[RecordedEvent]]:
    """Oldest first, in runs of at most `size` whose bodies fit in memory together."""
    heads = rows.order_by(*OLDEST_FIRST).values_list(*OLDEST_FIRST)
    while page := list((heads.filter(after.later) if after else heads)[: min(size, limit)]):
        yield from filter(None, map(read, windows_of([number for _, number in page])))
        after, limit = Position(*page[-1]), limit - len(page)


def windows_of(numbers: list[int]) -> Iterator[list[int]]:
    """The sizes are read apart, so that the query which finds the rows needs nothing but an index."""
    sizes = dict(own_rows(RecordedEvent).filter(pk__in=numbers).values_list("pk", Length("body")))
    return in_windows((number, sizes.get(number, 0)) for number in numbers)


def read(numbers: list[int]) -> list[RecordedEvent]:
    return list(own_rows(RecordedEvent).filter(pk__in=numbers).order_by(*OLDEST_FIRST))
