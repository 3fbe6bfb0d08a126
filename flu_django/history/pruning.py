"""Removing what has expired, in batches that hold no lock for long."""

import contextlib
import threading
from collections.abc import Iterator
from datetime import datetime, timedelta

from django.db import connections, router
from django.utils import timezone

from flu_django.conf import get_settings
from flu_django.db import aside
from flu_django.db.tables import own_rows
from flu_django.db.trouble import Trouble
from flu_django.models.history import OLDEST_FIRST, RecordedEvent

PRUNE_SECONDS = 60.0
PRUNED_TOGETHER = 900  # Within SQLite's 999 parameters.

_REST_SECONDS = 0.02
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


@contextlib.contextmanager
def in_the_background() -> Iterator[None]:
    """For a worker, on a thread that its work and its shutdown never wait for."""
    stopping = threading.Event()
    if horizon():
        threading.Thread(target=_keep_pruning, args=[stopping], name="flu-pruning", daemon=True).start()
    try:
        yield
    finally:
        stopping.set()


def _keep_pruning(stopping: threading.Event) -> None:
    trouble = Trouble("Pruning the history")
    while (before := horizon()) and not stopping.is_set():
        with trouble.survived():
            steps = prune(before)
            while _take_step(steps) and not stopping.wait(_REST_SECONDS):
                pass
            connections.close_all()
        stopping.wait(PRUNE_SECONDS)


def _take_step(steps: Iterator[int]) -> bool:
    with aside.apart(router.db_for_write(RecordedEvent)):
        return next(steps, None) is not None
