"""The stored events that an action is for, and the account of what became of each."""

from array import array
from collections import Counter
from collections.abc import Generator, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

from django.db.models import Max, QuerySet

from flu_django.db.tables import chunks, own_rows
from flu_django.operations.readable import gist

Rows = QuerySet[Any]

_READ_TOGETHER = 20_000


@dataclass(frozen=True)
class Selection:
    """It is fixed when it is made, so that no event joins it later, whatever becomes of the filter that chose it."""

    # All rows of their table.
    table: Rows
    # Oldest first.
    numbers: Sequence[int]

    @classmethod
    def of(cls, rows: Rows, table: Rows | None = None) -> Self:
        newest = rows.aggregate(newest=Max("pk"))["newest"] or 0
        rest, numbers = rows.filter(pk__lte=newest).order_by("pk").values_list("pk", flat=True), array("q")
        page = list(rest[:_READ_TOGETHER])
        while len(page) == _READ_TOGETHER:
            numbers.extend(page)
            page = list(rest.filter(pk__gt=page[-1])[:_READ_TOGETHER])
        numbers.extend(page)
        return cls(own_rows(rows.model, rows.db) if table is None else table, numbers)

    def __len__(self) -> int:
        return len(self.numbers)

    @property
    def noun(self) -> str:
        return str(self.table.model._meta.verbose_name)

    def rows(self, numbers: Sequence[int] | None = None) -> Rows:
        return self.table.filter(pk__in=list(self.numbers if numbers is None else numbers))

    def batches(self, size: int) -> Iterator[list[int]]:
        return chunks(self.numbers, size)


class Step(NamedTuple):
    """A part of an action. The events that it has neither dealt with nor kept were gone."""

    size: int = 0
    done: Sequence[int] = ()
    # By row, why it stays.
    kept: Mapping[Any, Exception] = {}


Steps = Generator[Step, None, None]


class Tally:
    def __init__(self, selection: Selection) -> None:
        self.done = self.gone = 0
        # Those that no step has reached.
        self.left = len(selection)
        # By the reason, in one line.
        self.kept = Counter[str]()

    def add(self, step: Step) -> None:
        self.done += len(step.done)
        self.gone += step.size - len(step.done) - len(step.kept)
        self.left -= step.size
        self.kept.update(gist(str(error), 300) for error in step.kept.values())
