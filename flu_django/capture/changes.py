"""What `rows_changed` says of one row."""

import pickle
from dataclasses import dataclass, field
from datetime import date, datetime, time, timedelta
from decimal import Decimal
from typing import Any
from uuid import UUID

from django.db.models import Model

# Python values, by the attributes of their columns.
Values = dict[str, Any]


@dataclass(slots=True)
class Change:
    """`before` and `after` hold the columns that were read. One is empty for a create, the other for a destroy."""

    action: str
    pk: Any
    before: Values = field(repr=False)
    after: Values = field(repr=False)
    # The rest is the package's own.
    # By the name of a many-to-many field: the keys that were added, and those that were removed.
    links: dict[str, tuple[list[Any], list[Any]]] | None = field(default=None, repr=False)
    # The application's own instance, where the write had one.
    instance: Model | None = field(default=None, repr=False)
    # What the handler of `rows_deleting` left for the handler of `rows_changed`.
    note: Any = field(default=None, repr=False)


@dataclass(frozen=True)
class Unreadable:
    """Stands for a value that its field could not convert. That must fail the event, and not the write."""

    stored: Any = field(repr=False)
    error: Exception = field(compare=False)


_SCALARS = frozenset({str, int, bool, bytes, Decimal, UUID, date, datetime, time, timedelta, Unreadable})


def same(one: Any, other: Any) -> bool:
    """Whether two values of a column are surely the same."""
    if one is other:
        return True
    if type(one) in _SCALARS:
        return type(other) is type(one) and (one == other) is True
    # `==` will not do for the rest: it takes [1] for [True], and gives an array for numpy's values.
    try:
        return pickle.dumps(one) == pickle.dumps(other)
    except Exception:
        return False
