"""The deliveries of one queue that the broker awaits an ack for."""

import time
from collections.abc import Iterable
from typing import NamedTuple

from flu_django.broker.protocol import Delivery
from flu_django.consumers.queue.jobs import Job

# For this long, the event that was settled last says how far the queue has come.
_RECENT_SECONDS = 1.0


class Taken(NamedTuple):
    """What deliveries tell of a queue's lag."""

    # Delivered to this worker, and not settled yet.
    held: int
    # The timestamp of the oldest of them, else of one that has only just been settled. In seconds since the epoch.
    front: float | None


class Unacked:
    def __init__(self) -> None:
        # Nothing has been delivered since the broker last took everything back.
        self.is_new = True
        # Oldest first.
        self._unsettled: dict[Job, Delivery] = {}
        self._settled: list[Delivery] = []
        self._window = 1
        self._last: Job | None = None
        self._last_at = float("-inf")

    def __contains__(self, job: Job) -> bool:
        return job in self._unsettled

    @property
    def is_empty(self) -> bool:
        return not (self._unsettled or self._settled)

    @property
    def is_full(self) -> bool:
        """The broker delivers no more until one is settled."""
        return len(self._unsettled) >= self._window

    @property
    def is_half_settled(self) -> bool:
        return 2 * len(self._settled) >= self._window

    def add(self, jobs: Iterable[Job], window: int) -> None:
        self.is_new, self._window = False, window
        self._unsettled |= {job: job.delivery for job in jobs if job.delivery}

    def settle(self, job: Job) -> None:
        """It is done, or safe in the database."""
        if delivery := self._unsettled.pop(job, None):
            self._settled.append(delivery)
            self._last, self._last_at = job, time.monotonic()

    def take_settled(self) -> list[Delivery]:
        settled, self._settled = self._settled, []
        return settled

    def take_back(self, jobs: Iterable[Job]) -> list[Delivery]:
        returned = sorted((job for job in jobs if job in self._unsettled), key=lambda job: job.number)
        return [self._unsettled.pop(job) for job in returned]

    def forget(self) -> None:
        self._unsettled, self._settled, self.is_new = {}, [], True

    def describe(self) -> Taken:
        recent = [self._last] if self._last and time.monotonic() < self._last_at + _RECENT_SECONDS else []
        events = (job.event for job in self._unsettled or recent if job.event)
        return Taken(len(self._unsettled), next((event.timestamp.timestamp() for event in events), None))
