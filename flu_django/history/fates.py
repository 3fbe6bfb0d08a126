"""What this project's queues have done with an event."""

import contextlib
from collections import defaultdict
from collections.abc import Iterator, Sequence
from datetime import datetime
from typing import Any, Literal, NamedTuple

from django.db import Error

from flu_django.consumers.handlers import inbox, subscriptions
from flu_django.consumers.handlers.subscriptions import Subscription
from flu_django.consumers.queue.progress import Progress
from flu_django.db.tables import chunks, own_rows
from flu_django.events.event import Event
from flu_django.models.consumers import HandledEvent, digest
from flu_django.models.deferred import DeferredEvent
from flu_django.models.failures import ParkedEvent
from flu_django.operations.deferred import describe_due, note_ahead
from flu_django.operations.readable import local_time
from flu_django.operations.selections import Rows

_DIGESTS_TOGETHER = 900  # Within SQLite's 999 parameters.


class Fate(NamedTuple):
    queue: str
    handler: str
    state: Literal["handled", "deferred", "parked", "pending", "unknown", "unwanted"]
    detail: str
    # The deferred or parked event.
    row: Any = None


def fates_of(events: Sequence[Event]) -> dict[str, list[Fate]]:
    """By event id: one for each handler that wants it, and one for each queue that has no such handler."""
    wanting = {
        event.id: [each for queue in subscriptions.registry for each in subscriptions.matching(queue, event).values()]
        for event in events
    }
    handled, unreadable = _read_inboxes(wanting)
    stored = defaultdict(list)
    tables: list[Rows] = [own_rows(DeferredEvent), own_rows(ParkedEvent)]
    for table in tables:
        for row in table.filter(event_id__in=wanting).defer("body", "error").order_by("-pk"):
            stored[row.event_id].append(row)
    note_ahead([row for rows in stored.values() for row in rows if isinstance(row, DeferredEvent)])
    return {
        event.id: sorted(_fates(event, wanting[event.id], stored[event.id], handled, unreadable), key=lambda f: f[:2])
        for event in events
    }


def _read_inboxes(wanting: dict[str, list[Subscription]]) -> tuple[dict[str, datetime], set[str]]:
    """When each digest was handled, and the databases that could not be asked."""
    by_database = defaultdict(list)
    for event_id, handlers in wanting.items():
        for each in handlers:
            if each.atomic:
                by_database[each.using].append(digest(each.queue, each.id, event_id))
    handled: dict[str, datetime] = {}
    unreadable = set(by_database)
    for using, digests in by_database.items():
        with contextlib.suppress(Error):
            rows = own_rows(HandledEvent, using).values_list("pk", "handled_at")
            for part in chunks(digests, _DIGESTS_TOGETHER):
                handled.update(rows.filter(pk__in=part))
            unreadable.remove(using)
    return handled, unreadable


def _fates(
    event: Event, handlers: list[Subscription], rows: list[Any], handled: dict[str, datetime], unreadable: set[str]
) -> Iterator[Fate]:
    for each in handlers:
        waiting = [_of_row(row, each.id) for row in rows if row.queue == each.queue and _is_for(row, each.id)]
        if handled_at := handled.get(digest(each.queue, each.id, event.id)):
            yield Fate(each.queue, each.id, "handled", f"At {local_time(handled_at)}.")
        elif waiting:
            yield from _one_of_each(waiting)
        elif why := _why_unknown(event, each, unreadable):
            yield Fate(each.queue, each.id, "unknown", why)
        else:
            yield Fate(each.queue, each.id, "pending", "It has not been handled yet.")
    known = {(each.queue, handler) for each in handlers for handler in (each.id, "")}
    # Of a handler that this code does not have.
    others = [row for row in rows if (row.queue, row.handler) not in known]
    yield from _one_of_each([_of_row(row, row.handler) for row in others])
    for queue in subscriptions.registry.keys() - {each.queue for each in (*handlers, *others)}:
        yield Fate(queue, "", "unwanted", "No handler of this queue wants it.")


def _one_of_each(fates: list[Fate]) -> list[Fate]:
    """Replays can leave several rows that say the same."""
    return list({fate[:3]: fate for fate in fates}.values())


def _is_for(row: Any, handler: str) -> bool:
    if isinstance(row, ParkedEvent):
        return row.handler in ("", handler)
    progress = Progress.load(row.progress)
    return progress.only in ("", handler) and handler not in progress.done


def _of_row(row: Any, handler: str) -> Fate:
    if isinstance(row, ParkedEvent):
        return Fate(row.queue, handler, "parked", f"As {row.reason}, at {local_time(row.parked_at)}.", row)
    return Fate(row.queue, handler, "deferred", f"It is due {describe_due(row)}.", row)


def _why_unknown(event: Event, subscription: Subscription, unreadable: set[str]) -> str | None:
    if not subscription.atomic:
        return "A handler with atomic=False leaves no record."
    if subscription.using in unreadable:
        return f"The inbox of database {subscription.using!r} cannot be read."
    return "The inbox has forgotten it after INBOX_DAYS." if inbox.has_forgotten(event) else None
