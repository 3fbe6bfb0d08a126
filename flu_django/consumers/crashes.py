"""Finds the event that kills its worker.

The broker's count of deliveries cannot: it rises for every prefetched event alike. So a redelivered event leaves a
row while its handler runs. One that finds its row still there runs alone, and is then the only one to blame.
"""

import threading

from django.db import router
from django.db.models import QuerySet
from django.utils import timezone

from flu_django.conf import QueueOptions
from flu_django.consumers import inbox
from flu_django.consumers.subscriptions import Subscription
from flu_django.events.event import Event
from flu_django.models.consumers import UnfinishedAttempt, digest


def count_deaths(subscription: Subscription, event: Event) -> int:
    """Not counting the first, which left no row."""
    return _rows().filter(pk=_name(subscription, event)).values_list("count", flat=True).first() or 0


def is_proven(deaths: int, options: QueueOptions) -> bool:
    """Its attempts are used up, and it was alone for one at least."""
    return deaths >= max(2, options.max_attempts - 1)


def suspect(subscription: Subscription, event: Event, deaths: int) -> None:
    name, news = _name(subscription, event), {"count": deaths + 1, "started_at": timezone.now()}
    if not (deaths and _rows().filter(pk=name).update(**news)):
        _rows().bulk_create([UnfinishedAttempt(digest=name, **news)], ignore_conflicts=True)


def acquit(subscription: Subscription, event: Event) -> None:
    _rows().filter(pk=_name(subscription, event)).delete()


def prune() -> None:
    _rows().filter(started_at__lt=inbox.horizon()).delete()


def _name(subscription: Subscription, event: Event) -> str:
    return digest(subscription.queue, subscription.id, event.id)


def _rows() -> QuerySet[UnfinishedAttempt]:
    return UnfinishedAttempt.objects.using(router.db_for_write(UnfinishedAttempt))


class _Together:
    """Any number of this process's handlers, of any queues, while none runs alone."""

    def __init__(self) -> None:
        self.changed = threading.Condition(threading.Lock())
        self.running = self.wanting_solitude = 0

    def __enter__(self) -> None:
        with self.changed:
            while self.wanting_solitude:
                self.changed.wait()
            self.running += 1

    def __exit__(self, *exc_info: object) -> None:
        with self.changed:
            self.running -= 1
            if self.wanting_solitude:
                self.changed.notify_all()


class _Alone:
    def __enter__(self) -> None:
        with together.changed:
            together.wanting_solitude += 1
            together.changed.wait_for(lambda: not together.running)
            together.running += 1

    def __exit__(self, *exc_info: object) -> None:
        with together.changed:
            together.running -= 1
            together.wanting_solitude -= 1
            together.changed.notify_all()


together = _Together()
alone = _Alone()
