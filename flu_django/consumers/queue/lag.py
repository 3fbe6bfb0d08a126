"""How far behind each queue is: the workers' readings and the queue table, merged for whoever asks."""

import time
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from datetime import datetime
from typing import NamedTuple

from django.db.models import Count, Min, Q

from flu_django.broker.protocol import TAP_PREFIX
from flu_django.conf import get_settings
from flu_django.consumers.handlers import subscriptions
from flu_django.consumers.queue import pausing
from flu_django.db.tables import own_rows, own_rows_of
from flu_django.models.deferred import QUEUED_LANES, DeferredEvent, queued_lane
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
    """Every queue that has a handler, a worker, a pause or rows in the queue table, by name. It never asks the broker.

    Pass `workers` if you have called `list_workers` already.
    """
    consumers = [each for each in (list_workers() if workers is None else workers) if each.role == "consumer"]
    living = [worker for worker in consumers if worker.state != "dead"]
    paused = pausing.paused_queues()
    deferred, queued = _read_deferred(), _read_queued()
    served = (name for worker in consumers for name in worker.serves)
    queues = []
    for name in sorted({*subscriptions.registry, *paused, *deferred, *queued, *served}):
        waiting, age = (0, 0.0) if get_settings().in_database else _merge(name, living)
        count, awaiting_deploy, _ = of_deferred = deferred.get(name, _Totals())
        for rows, _, oldest in (of_deferred, queued.get(name, _Totals())):
            if rows:
                waiting, age = None if waiting is None else waiting + rows, max(age or 0.0, time.time() - oldest)
        serving = sum(name in worker.serves for worker in living)
        queues.append(QueueStatus(name, paused.get(name), serving, waiting, age, count, awaiting_deploy))
    return queues


def find_queue(typed: str) -> str:
    """The queue that someone means. It may have no handler here, as after a deploy that removed it."""
    return subscriptions.find_queue(typed, also=[queue.name for queue in list_queues()])


def count_queued() -> dict[str, int]:
    """By queue, how many rows the database broker has for it."""
    return {queue: totals.rows for queue, totals in _read_queued().items()}


class _Totals(NamedTuple):
    """Of some rows of the queue table."""

    rows: int = 0
    awaiting_deploy: int = 0
    # The timestamp of the oldest.
    oldest: float = 0.0


def _read_deferred() -> dict[str, _Totals]:
    awaiting = Count("id", filter=Q(reason=DeferredEvent.Reason.DEPLOY))
    queues = own_rows(DeferredEvent).values("queue_digest").order_by()
    totals = queues.annotate(title=Min("queue"), count=Count("*"), awaiting=awaiting, oldest=Min("published"))
    return {each["title"]: _Totals(each["count"], each["awaiting"], each["oldest"]) for each in totals}


def _read_queued() -> dict[str, _Totals]:
    """The lanes are counted in their index, and only the first row of each is read."""
    rows, totals = own_rows_of(DeferredEvent.with_queued), {}
    lanes = rows.filter(lane__range=QUEUED_LANES).values_list("lane").annotate(Count("id"), Min("id")).order_by()
    for lane, count, first in lanes:
        # A worker may have finished the very first by now.
        for queue, oldest in rows.filter(lane=lane, pk__gte=first).order_by("pk").values_list("queue", "published")[:1]:
            if lane == queued_lane(queue) and not queue.startswith(TAP_PREFIX):
                totals[queue] = _Totals(count, 0, oldest)
    return totals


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
