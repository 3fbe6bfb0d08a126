"""Which rows of an outbox are sent together, and their messages."""

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import NamedTuple

from django.db import DatabaseError

from flu_django.broker.publisher import WINDOW_BYTES
from flu_django.delivery.rows import Row, as_built, is_unbuilt, to_message
from flu_django.delivery.table import Head, OutboxTable, heads_of
from flu_django.events.message import Message
from flu_django.exceptions import FluError


class UnknownLayoutError(FluError, DatabaseError):
    """A trigger is newer than this sender. Like trouble with the database, it is reported and waited out."""


# Capture, which delivery cannot import, adds the one that makes events of a database's trigger rows. It answers by a
# row's id, with None where nothing that is tracked has changed.
builders: list[Callable[[str, list[Row]], Mapping[int, Message | UnknownLayoutError | None]]] = []


class Batch(NamedTuple):
    rows: dict[Message, Row]
    # Further rows are due already.
    has_more: bool


def read_oldest(table: OutboxTable, limit: int, *, besides: Collection[int] = ()) -> Batch:
    """One window of the oldest rows that are due, as if those `besides` were gone."""
    heads = [head for head in table.heads(limit + len(besides)) if head.id not in besides][:limit]
    if not heads:
        return Batch({}, has_more=False)
    ids = choose(heads)
    return read(table, ids, has_more=len(ids) < len(heads) or len(heads) == limit)


def read(table: OutboxTable, ids: Sequence[int], *, has_more: bool = False) -> Batch:
    """These rows, or none if they must be looked for again."""
    if (offset := table.sequences.reserve(ids)) is None:
        return Batch({}, has_more=True)
    rows = table.read(ids)
    if any(map(is_unbuilt, rows)):
        count, rows = len(rows), _built(table, rows)
        has_more = has_more or len(rows) < count
    return Batch({to_message(row, offset): row for row in rows}, has_more)


def _built(table: OutboxTable, rows: list[Row]) -> list[Row]:
    """With events in the place of what triggers wrote, up to the first that must wait for newer code."""
    messages = builders[-1](table.database, [row for row in rows if is_unbuilt(row)])
    built: list[Row] = []
    eventless: list[int] = []
    for row in rows:
        if not is_unbuilt(row):
            built.append(row)
        elif isinstance(message := messages[row.id], UnknownLayoutError):
            if not (built or eventless):
                raise message
            break
        elif message:
            built.append(as_built(row, message))
        else:
            eventless.append(row.id)
    if eventless:
        table.delete(eventless)
    if table.has_put_off and (unsaved := [row for row in built if row.is_unsaved]):
        table.save(unsaved)  # Only now are their keys known, and one of those may have to wait.
        return []
    return built


def build_all(table: OutboxTable) -> None:
    """Put events in the place of all that triggers have written, for those who look for a key."""
    unbuilt, first = table.rows().filter(event_id=""), 0
    while heads := heads_of(unbuilt.filter(id__gte=first)):
        first = heads[0].id
        rows = read(table, choose(heads)).rows.values()
        table.save([row for row in rows if row.is_unsaved])


def choose(heads: Iterable[Head]) -> list[int]:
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
