"""How far behind each queue is: the workers' readings and the deferred events, merged for whoever asks."""

import time
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from datetime import datetime

from django.db.models import Count, Min, Q

from flu_django.consumers.handlers import subscriptions
from flu_django.consumers.queue import pausing
from flu_django.db.tables import own_rows
from flu_django.models.deferred import DeferredEvent
from flu_django.workers.registry import WorkerStatus, list_workers


@dataclass(frozen=True)
class QueueStatus:
    name: str
    paused_at: datetime | None
    # Living workers that serve it, standbys included.
    workers: int
    # Events in the broker, in a worker's hands or deferred. None while nobody measures the queue.
    waiting: int | None
    # Seconds since the oldest of them was published. 0 when nothing waits, and None when it is not known.
    age: float | None
    deferred: int
    # Those among the deferred that wait for a worker which has their handler.
    awaiting_deploy: int
    # Whether its workers are known to be without their broker.
    is_disconnected: bool = False

    @property
    def paused(self) -> bool:
        return self.paused_at is not None

    @property
    def paused_for(self) -> float | None:
        return max(0.0, time.time() - self.paused_at.timestamp()) if self.paused_at else None

    @property
    def state(self) -> str:
        if self.paused or not self.workers:
            return "paused" if self.paused else "unserved"
        return "disconnected" if self.is_disconnected else "running"


def list_queues(workers: Iterable[WorkerStatus] | None = None) -> list[QueueStatus]:
    """Every queue that has a handler, a worker, a pause or deferred events, by name. It never asks the broker.

    Pass `workers` if you have called `list_workers` already.
    """
    consumers = [each for each in (list_workers() if workers is None else workers) if each.role == "consumer"]
    living = [worker for worker in consumers if worker.state != "dead"]
    paused = pausing.paused_queues()
    deferred = _read_deferred()
    names = {*subscriptions.registry, *paused, *deferred, *(name for worker in consumers for name in worker.serves)}
    queues = []
    for name in sorted(names):
        (waiting, age), (count, awaiting_deploy, oldest) = _merge(name, living), deferred.get(name, (0, 0, None))
        if oldest is not None:
            waiting, age = None if waiting is None else waiting + count, max(age or 0.0, time.time() - oldest)
        serving = sum(name in worker.serves for worker in living)
        queues.append(QueueStatus(name, paused.get(name), serving, waiting, age, count, awaiting_deploy))
    return queues


def find_queue(typed: str) -> str:
    """The queue that someone means. It may have no handler here, as after a deploy that removed it."""
    return subscriptions.find_queue(typed, also=[queue.name for queue in list_queues()])


def _read_deferred() -> dict[str, tuple[int, int, float | None]]:
    """By queue: how many there are, how many of them await a deploy, and the timestamp of the oldest."""
    awaiting = Count("id", filter=Q(reason=DeferredEvent.Reason.DEPLOY))
    queues = own_rows(DeferredEvent).values("queue_digest").order_by()
    totals = queues.annotate(title=Min("queue"), count=Count("*"), awaiting=awaiting, oldest=Min("published"))
    return {each["title"]: (each["count"], each["awaiting"], each["oldest"]) for each in totals}


def _merge(queue: str, workers: Sequence[WorkerStatus]) -> tuple[int | None, float | None]:
    readings = [
        (reading["staleness"] + worker.heartbeat_age, reading)
        for worker in workers
        if (reading := worker.report.get("lag", {}).get(queue))
    ]
    if not readings:
        return None, None
    _, freshest = min(readings, key=lambda pair: pair[0])
    if not (waiting := freshest["ready"] + sum(reading["held"] for _, reading in readings)):
        return 0, 0.0
    return waiting, max((reading["age"] for _, reading in readings if reading["age"] is not None), default=None)
