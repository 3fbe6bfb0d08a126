"""Remembers which handler has handled which event."""

from collections.abc import Mapping, Sequence
from datetime import datetime, timedelta

from django.db import connections, transaction
from django.db.backends.base.base import BaseDatabaseWrapper
from django.utils import timezone

from flu_django.conf import get_settings
from flu_django.consumers.handlers.subscriptions import Subscription
from flu_django.db.inserts import insert_new
from flu_django.db.own_transaction import undoable
from flu_django.db.tables import own_rows
from flu_django.events.event import Event
from flu_django.models.consumers import HandledEvent, digest

PRUNED_TOGETHER = 900  # Within SQLite's 999 parameters.

_COLUMNS = ("digest", "queue", "handler", "event_id", "handled_at")
_MAX_DAYS = 36_500  # More could reach back past the year 1.


def claim(connection: BaseDatabaseWrapper, subscription: Subscription, event_ids: Sequence[str]) -> list[bool]:
    """Add each one's row to the open transaction, and say which were new. Waits for others that are adding one."""
    if len(event_ids) > 1:
        # Not every database says which rows of an insert were new, but nearly always all are.
        with undoable(connection) as undo:
            if _insert(connection, subscription, event_ids):
                return [True] * len(event_ids)
            undo()
    return [_insert(connection, subscription, [event_id]) for event_id in event_ids]


def reopen(subscription: Subscription, replays: Mapping[str, str]) -> None:
    """Forget that these events were handled, given as ids with that of their replay, but once for each replay.

    It commits apart from the handler's work, so that later attempts and the retry of a parked event run too.
    """
    using, queue, handler = subscription.using, subscription.queue, subscription.id
    connection = connections[using]
    now = connection.ops.adapt_datetimefield_value(timezone.now())
    with transaction.atomic(using):
        for event_id, replay in replays.items():
            mark = (digest(queue, handler, event_id, replay), queue, handler, event_id, now)
            if insert_new(connection, HandledEvent, _COLUMNS, [mark]):
                own_rows(HandledEvent, using).filter(pk=digest(queue, handler, event_id))._raw_delete(using)


def horizon() -> datetime:
    """What happened before this is forgotten."""
    return timezone.now() - timedelta(days=min(get_settings().inbox_days, _MAX_DAYS))


def has_forgotten(event: Event) -> bool:
    """Whether it is so old that it may have been handled without leaving a row."""
    return event.timestamp.timestamp() < horizon().timestamp()


def has(subscription: Subscription, event: Event) -> bool:
    name = digest(subscription.queue, subscription.id, event.id)
    return own_rows(HandledEvent, subscription.using).filter(pk=name).exists()


def prune(using: str) -> int:
    """Forget one batch of old rows. Returns how many."""
    rows = own_rows(HandledEvent, using)
    if digests := list(rows.filter(handled_at__lt=horizon()).values_list("pk", flat=True)[:PRUNED_TOGETHER]):
        rows.filter(pk__in=digests).delete()
    return len(digests)


def _insert(connection: BaseDatabaseWrapper, subscription: Subscription, event_ids: Sequence[str]) -> bool:
    """Says whether all were new."""
    now, queue, handler = connection.ops.adapt_datetimefield_value(timezone.now()), subscription.queue, subscription.id
    rows = [(digest(queue, handler, event_id), queue, handler, event_id, now) for event_id in event_ids]
    return insert_new(connection, HandledEvent, _COLUMNS, rows) == len(rows)
