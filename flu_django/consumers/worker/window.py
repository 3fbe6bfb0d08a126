"""How many events one worker takes ahead from one queue. `consumers.prefetch` says why that can exceed its setting."""

import logging
import time

from flu_django.broker.protocol import QueueLink
from flu_django.consumers import prefetch, subscriptions

logger = logging.getLogger("flu_django")

_LOOK_SECONDS = 1.0


class Window:
    """The housekeeper agrees on its size with the other workers, and the queue's loop takes events through it."""

    def __init__(self, queue: str, worker_id: str) -> None:
        self._queue = queue
        self._worker_id = worker_id
        self._size = self._recorded = self._wanted = prefetch.wanted(queue)
        self._is_shared = prefetch.affects_order(queue)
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
        prefetch.lower(self._queue, self._worker_id)
        self._recorded = self._wanted

    def agree(self) -> None:
        """Only while the worker holds the lease."""
        self._size = self._recorded = prefetch.claim(self._queue, self._worker_id)
        self.is_agreed = True
        if self._size > self._wanted:
            logger.warning(
                "Queue %r takes %d events ahead instead of %d until it is empty, to keep the order of those that an "
                "earlier worker gave back. If they do not fit in memory, run `flu declare --lower-prefetch`.",
                self._queue,
                self._size,
                self._wanted,
            )

    # The loop's side.

    def consume(self, link: QueueLink, priority: int) -> None:
        self._was_empty = False
        with link.guarded():
            link.consume(priority, self._size, subscriptions.largest_batch(self._queue))

    def peek(self, link: QueueLink) -> bytes | None:
        with link.guarded():
            return link.peek(self._size)

    def narrow(self, link: QueueLink) -> None:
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
