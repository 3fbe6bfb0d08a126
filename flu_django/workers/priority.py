"""Which worker ought to work. Only a preference: correctness rests on the lease."""

import time

from flu_django.db.outages import RetriedStep
from flu_django.workers.registry import Worker, healthy_records

CACHE_SECONDS = 5.0
# A worker that stands by polls this many times more slowly.
STANDBY_SLOWDOWN = 3


class Precedence:
    """The queues or outboxes that a healthy worker of higher priority serves."""

    def __init__(self, worker: Worker) -> None:
        self._worker = worker
        self._outranked: set[str] = set()
        self._trouble = RetriedStep("The look-up of other workers")
        self.reset()

    def reset(self) -> None:
        self._fresh_until = float("-inf")

    def outranked(self) -> set[str]:
        if (now := time.monotonic()) >= self._fresh_until:
            self._fresh_until = now + CACHE_SECONDS
            self._outranked = set()  # If the look-up fails, the worker works.
            with self._trouble:
                self._outranked = self._look_up()
        return self._outranked

    def _look_up(self) -> set[str]:
        worker = self._worker
        betters = healthy_records().filter(role=worker.role, priority__gt=worker.priority).exclude(id=worker.id)
        return {name for serves in betters.values_list("serves", flat=True) for name in serves}
