"""Pauses are rows, so that they reach every worker and outlive it."""

from datetime import datetime

from django.db import router
from django.db.models import QuerySet

from flu_django.models.consumers import PausedQueue, digest


def pause(queue: str) -> bool:
    """Have every worker stop handling the queue's events. False if it was paused already."""
    return _rows().get_or_create(digest=digest(queue), defaults={"queue": queue})[1]


def resume(queue: str) -> bool:
    """False if the queue was not paused."""
    return bool(_rows().filter(digest=digest(queue)).delete()[0])


def paused_queues() -> dict[str, datetime]:
    """Since when each paused queue has been so."""
    return dict(_rows().values_list("queue", "paused_at"))


def _rows() -> QuerySet[PausedQueue]:
    return PausedQueue.objects.using(router.db_for_write(PausedQueue))  # A replica may lag.
