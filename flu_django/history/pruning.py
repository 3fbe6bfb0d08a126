"""Removing what has expired, in batches that hold no lock for long."""

from collections.abc import Iterator
from datetime import datetime, timedelta

from django.db import router
from django.utils import timezone

from flu_django.conf import get_settings
from flu_django.db import unpooled
from flu_django.db.tables import own_rows
from flu_django.models.history import OLDEST_FIRST, RecordedEvent
from flu_django.workers.pruning import Pruner

PRUNED_TOGETHER = 900  # Within SQLite's 999 parameters.

_MAX_DAYS = 36_500  # More could reach back past the year 1.


def horizon() -> datetime | None:
    """What happened before this has expired. With history off nothing does: another process may have it on."""
    days = get_settings().history_days
    return timezone.now() - timedelta(days=min(days, _MAX_DAYS)) if days else None


def prune(before: datetime) -> Iterator[int]:
    """Oldest first. Each step says how many events it removed."""
    table = own_rows(RecordedEvent)
    expired = rest = table.filter(occurred_at__lt=before).order_by(*OLDEST_FIRST).values_list(*OLDEST_FIRST)
    while batch := list(rest[:PRUNED_TOGETHER]):
        yield table.filter(pk__in=[number for _, number in batch])._raw_delete(table.db)
        rest = expired.filter(occurred_at__gte=batch[-1][0])  # Or each step would pass all that have been deleted.


def pruners() -> dict[str, Pruner]:
    """For a worker."""
    return {"the history": _prune_expired} if horizon() else {}


def _prune_expired() -> Iterator[int]:
    batches = prune(before) if (before := horizon()) else iter(())
    while True:
        with unpooled.connected(router.db_for_write(RecordedEvent)):
            if (count := next(batches, None)) is None:
                return
        yield count
