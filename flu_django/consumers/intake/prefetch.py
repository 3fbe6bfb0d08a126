"""How many events the workers of a queue take ahead.

A quorum queue puts a message that is given back behind those that were given back earlier. Order therefore survives a
change of worker only if the new one takes at once all that the old one gave back. The broker does not say how many
those are, so each worker records how many it takes.
"""

import logging
import time

from django.db.models import Value
from django.db.models.functions import Greatest

from flu_django.advice import command
from flu_django.broker.families import broker_at
from flu_django.broker.protocol import MAX_PREFETCH, ConsumerLink
from flu_django.conf import get_settings
from flu_django.consumers.handlers import subscriptions
from flu_django.db.tables import own_rows
from flu_django.models.consumers import QueuePrefetch, digest

logger = logging.getLogger("flu_django")

_LOOK_SECONDS = 1.0


def wanted(queue: str) -> int:
    """What this project's settings and handlers ask for."""
    options, batch = get_settings().queue(queue), subscriptions.largest_batch(queue)
    batches = batch * (options.concurrency + 1) if batch > 1 else 0  # One for each thread, and one fills meanwhile.
    return min(max(options.prefetch, batches), MAX_PREFETCH)


def affects_order(queue: str) -> bool:
    settings = get_settings()
    options = settings.queue(queue)
    has_types = any(broker_at(url, settings).capabilities.checks_queues for url in settings.broker_urls)
    return has_types and options.ordered and options.type == "quorum"


def claim(queue: str, worker_id: str) -> int:
    """How many a worker must take that has just won the queue's lease. It is no less than `wanted`."""
    rows, size = own_rows(QueuePrefetch), wanted(queue)
    rows.bulk_create([QueuePrefetch(digest=digest(queue), size=size, worker=worker_id)], ignore_conflicts=True)
    row = rows.filter(digest=digest(queue))
    row.update(size=Greatest("size", Value(size)), worker=worker_id)
    return row.values_list("size", flat=True).first() or size


def lower(queue: str, worker_id: str | None = None) -> bool:
    """Record `wanted` in place of a higher number, and say whether there was one.

    With `worker_id`, nothing changes if another worker has claimed the queue since that one did.
    """
    size = wanted(queue)
    rows = own_rows(QueuePrefetch).filter(digest=digest(queue), size__gt=size)
    return bool((rows.filter(worker=worker_id) if worker_id else rows).update(size=size))


class Prefetch:
    """One worker's number for one queue. The housekeeper agrees on it with the others, and the intake uses it."""

    def __init__(self, queue: str, worker_id: str) -> None:
        self._queue = queue
        self._worker_id = worker_id
        self._size = self._recorded = self._wanted = wanted(queue)
        self._is_shared = affects_order(queue)
        # No event may be taken until it is.
        self.is_agreed = not self._is_shared
        self._was_empty = False
        self._look_at = float("-inf")

    # The housekeeper's side.

    def forget(self) -> None:
        """The lease is gone, so another worker may take more meanwhile."""
        self.is_agreed = not self._is_shared

    @property
    def has_narrowed(self) -> bool:
        return self._size < self._recorded

    def record_narrowing(self) -> None:
        lower(self._queue, self._worker_id)
        self._recorded = self._wanted

    def agree(self) -> None:
        """Only while the worker holds the lease."""
        self._size = self._recorded = claim(self._queue, self._worker_id)
        self.is_agreed = True
        if self._size > self._wanted:
            logger.warning(
                "Queue %r takes %d events ahead instead of %d until it is empty, to keep the order of those that an "
                "earlier worker gave back. If they do not fit in memory, run %s.",
                self._queue,
                self._size,
                self._wanted,
                command("declare", "--lower-prefetch"),
            )

    # The intake's side.

    def consume(self, link: ConsumerLink, priority: int) -> None:
        self._was_empty = False
        with link.guarded():
            link.consume(priority, self._size, subscriptions.largest_batch(self._queue))

    def peek(self, link: ConsumerLink) -> bytes | None:
        with link.guarded():
            return link.peek(self._size)

    def narrow(self, link: ConsumerLink) -> None:
        """Stop consuming with more than is wanted, once nothing is left to give back.

        It looks twice, since the broker no longer counts the events that are on their way to this worker.
        """
        if self._size == self._wanted or (now := time.monotonic()) < self._look_at:
            return
        self._look_at = now + _LOOK_SECONDS
        with link.guarded():
            was_empty, self._was_empty = self._was_empty, link.has_emptied()
            if was_empty and self._was_empty:
                link.start_over()
                self._size = self._wanted
                logger.info("Queue %r now takes %d events ahead.", self._queue, self._size)
