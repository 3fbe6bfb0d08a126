"""Finds the event that kills its worker.

The broker's count of deliveries cannot: it rises for every prefetched event alike. So a redelivered event leaves a
row while its handler runs. One that finds its row still there runs alone, and is then the only one to blame.
"""

import threading
import time
from collections.abc import Hashable, Sequence

from django.utils import timezone

from flu_django.conf import QUICK_ATTEMPTS, QueueOptions
from flu_django.consumers.handlers import inbox
from flu_django.consumers.handlers.subscriptions import Subscription
from flu_django.db.tables import own_rows
from flu_django.events.event import Event
from flu_django.models.consumers import UnfinishedAttempt, digest

# How long other handlers are held back: while a suspect waits for the running ones to end, and while it runs.
CLEARING_SECONDS, SOLITUDE_SECONDS = 3.0, 30.0


def count_deaths(subscription: Subscription, events: Sequence[Event]) -> list[int]:
    """For each event. Not counting the first, which left no row."""
    names = [_name(subscription, event) for event in events]
    counts = dict(own_rows(UnfinishedAttempt).filter(pk__in=names).values_list("pk", "count"))
    return [counts.get(name, 0) for name in names]


def is_proven(deaths: int, options: QueueOptions) -> bool:
    """Its attempts are used up, and it was alone for one at least."""
    return deaths >= max(2, (options.max_attempts or QUICK_ATTEMPTS) - 1)


def mark(subscription: Subscription, events: Sequence[Event], deaths: int) -> None:
    """Leave a row for each, and `forget` it after the attempt. Only the death of the worker leaves it behind."""
    rows, names = own_rows(UnfinishedAttempt), [_name(subscription, event) for event in events]
    news = {"count": deaths + 1, "started_at": timezone.now()}
    if not (deaths and rows.filter(pk__in=names).update(**news)):
        rows.bulk_create([UnfinishedAttempt(digest=name, **news) for name in names], ignore_conflicts=True)


def forget(subscription: Subscription, events: Sequence[Event]) -> None:
    own_rows(UnfinishedAttempt).filter(pk__in=[_name(subscription, event) for event in events]).delete()


def prune() -> None:
    own_rows(UnfinishedAttempt).filter(started_at__lt=inbox.horizon()).delete()


def _name(subscription: Subscription, event: Event) -> str:
    return digest(subscription.queue, subscription.id, event.id)


class Gate:
    """Which handlers may start in this process. Nobody waits in it, and no suspect holds the others up for long."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._running: set[Hashable] = set()
        self._alone: Hashable = None
        self._shut_until = self._next_clearing_at = float("-inf")

    def enter(self, name: Hashable, *, alone: bool) -> bool:
        with self._lock:
            now = time.monotonic()
            if alone and self._running:
                if self._alone is None and now >= self._next_clearing_at:
                    self._shut_until, self._next_clearing_at = now + CLEARING_SECONDS, now + SOLITUDE_SECONDS
                return False
            if alone:
                self._alone, self._shut_until, self._next_clearing_at = name, now + SOLITUDE_SECONDS, now
            elif now < self._shut_until:
                return False
            self._running.add(name)
            return True

    def leave(self, name: Hashable) -> None:
        with self._lock:
            self._running.remove(name)
            if name == self._alone:
                self._alone, self._shut_until = None, float("-inf")


gate = Gate()
