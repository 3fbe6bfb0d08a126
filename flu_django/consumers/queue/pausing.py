"""Pauses are rows, so that they reach every worker and outlive it."""

from datetime import datetime

from flu_django.db.tables import own_rows
from flu_django.models.consumers import PausedQueue, digest


def pause(queue: str) -> bool:
    """Have every worker stop handling the queue's events. False if it was paused already."""
    return own_rows(PausedQueue).get_or_create(digest=digest(queue), defaults={"queue": queue})[1]


def resume(queue: str) -> bool:
    """False if the queue was not paused."""
    return bool(own_rows(PausedQueue).filter(digest=digest(queue)).delete()[0])


def paused_queues() -> dict[str, datetime]:
    """Since when each paused queue has been so."""
    return dict(own_rows(PausedQueue).values_list("queue", "paused_at"))
