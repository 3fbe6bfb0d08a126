"""Which rows of an outbox are sent together, and their messages."""

from collections.abc import Collection, Iterable, Sequence
from typing import NamedTuple

from flu_django.broker.publisher import WINDOW_BYTES
from flu_django.delivery.outbox import sequences
from flu_django.delivery.outbox.rows import Row, to_message
from flu_django.delivery.outbox.table import Head, OutboxTable
from flu_django.events.message import Message


class Batch(NamedTuple):
    rows: dict[Message, Row]
    # Further rows are due already.
    has_more: bool


def read_oldest(table: OutboxTable, limit: int, *, besides: Collection[int] = ()) -> Batch:
    """One window of the oldest rows that are due, as if those `besides` were gone."""
    heads = [head for head in table.heads(limit + len(besides)) if head.id not in besides][:limit]
    if not heads:
        return Batch({}, has_more=False)
    ids = _choose(heads)
    return read(table, ids, has_more=len(ids) < len(heads) or len(heads) == limit)


def read(table: OutboxTable, ids: Sequence[int], *, has_more: bool = False) -> Batch:
    """These rows, or none if they must be looked for again."""
    if (offset := sequences.reserve(table.database, ids)) is None:
        return Batch({}, has_more=True)
    return Batch({to_message(row, offset): row for row in table.read(ids)}, has_more)


def _choose(heads: Iterable[Head]) -> list[int]:
    """One window. A retry goes without the unsent rows of its key, which would pass it if it were refused again."""
    ids: list[int] = []
    retried_keys = set()
    size = 0
    for head in heads:
        if head.put_off and head.key is not None:
            retried_keys.add(head.key)
        elif head.key in retried_keys:
            continue
        size += head.size
        if ids and size > WINDOW_BYTES:
            break
        ids.append(head.id)
    return ids
