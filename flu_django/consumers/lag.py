"""How far behind each queue is: measured in a worker, published with its heartbeat, and merged for whoever asks."""

import threading
import time
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from datetime import datetime
from typing import Any, NamedTuple

from flu_django.consumers import pausing, subscriptions
from flu_django.workers.registry import DEAD_AFTER_SECONDS, WorkerStatus, list_workers


class Live(NamedTuple):
    """What deliveries tell of a queue. Instants are events' timestamps, in seconds since the epoch."""

    # Delivered to this worker, and not acked yet.
    held: int
    oldest_held: float | None
    last_handled: float | None


class _Entry(NamedTuple):
    ready: int
    held: int
    behind_since: float
    refreshed_at: float


class LagRegistry:
    """One worker's figures. Each queue's thread refreshes its own entry, and the heartbeat reads them all."""

    def __init__(self) -> None:
        self._entries: dict[str, _Entry] = {}
        self._lock = threading.Lock()

    def refresh(self, queue: str, ready: int, live: Live, paused_at: datetime | None = None) -> None:
        """Merge the broker's count of `ready` events with the live figures, which freeze during a pause."""
        with self._lock:
            stored = self._entries.get(queue)
            if live.oldest_held is not None:
                since = live.oldest_held
            elif not ready:
                since = time.time()
            else:
                # The later of the two: a queue that has been empty since its last event was not behind meanwhile.
                known = [each for each in (stored and stored.behind_since, live.last_handled) if each is not None]
                since = max(known, default=paused_at.timestamp() if paused_at else time.time())
            self._entries[queue] = _Entry(ready, live.held, since, time.monotonic())

    def evict(self, queue: str) -> None:
        with self._lock:
            self._entries.pop(queue, None)

    def report(self) -> dict[str, Any]:
        with self._lock:
            entries = dict(self._entries)
        now = time.monotonic()
        return {
            "lag": {
                queue: {"ready": ready, "held": held, "age": max(0.0, time.time() - since), "staleness": now - at}
                for queue, (ready, held, since, at) in entries.items()
                if now - at < DEAD_AFTER_SECONDS
            }
        }


@dataclass(frozen=True)
class QueueStatus:
    name: str
    paused_at: datetime | None
    # Living workers that serve it, standbys included.
    workers: int
    # Events in the broker or in a worker's hands. None, as is `age`, while no living worker measures the queue.
    waiting: int | None
    # Seconds since the event being handled, else the last one handled, was published. 0 when nothing waits.
    age: float | None

    @property
    def paused(self) -> bool:
        return self.paused_at is not None

    @property
    def state(self) -> str:
        return "paused" if self.paused else "running" if self.workers else "unserved"


def list_queues(workers: Iterable[WorkerStatus] | None = None) -> list[QueueStatus]:
    """Every queue that has a handler, a worker or a pause, by name. It asks the database alone, never the broker.

    Pass `workers` if you have called `list_workers` already.
    """
    consumers = [each for each in (list_workers() if workers is None else workers) if each.role == "consumer"]
    living = [worker for worker in consumers if worker.state != "dead"]
    paused = pausing.paused_queues()
    names = {*subscriptions.registry, *paused, *(name for worker in consumers for name in worker.serves)}
    return [
        QueueStatus(name, paused.get(name), sum(name in worker.serves for worker in living), *_merge(name, living))
        for name in sorted(names)
    ]


def find_queue(typed: str) -> str:
    """The queue that someone means. It may have no handler here, as after a deploy that removed it."""
    return subscriptions.find_queue(typed, also=[queue.name for queue in list_queues()])


def _merge(queue: str, workers: Sequence[WorkerStatus]) -> tuple[int | None, float | None]:
    readings = [
        (reading["staleness"] + worker.heartbeat_age, reading)
        for worker in workers
        if (reading := worker.report.get("lag", {}).get(queue))
    ]
    if not readings:
        return None, None
    _, freshest = min(readings, key=lambda pair: pair[0])
    if holding := [reading for _, reading in readings if reading["held"]]:
        return freshest["ready"] + sum(each["held"] for each in holding), max(each["age"] for each in holding)
    # A worker that gets no events cannot know how far the others have come.
    return freshest["ready"], min(reading["age"] for _, reading in readings) if freshest["ready"] else 0.0
