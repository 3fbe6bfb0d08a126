"""The state of the whole system, as the overview, `flu status` and Prometheus show it."""

import time
from concurrent.futures import wait
from dataclasses import dataclass, field, replace

from django.db import Error
from django.db.models import Count

from flu_django.capture.triggers.installing import Difference
from flu_django.conf import DATABASE_URL, get_settings
from flu_django.consumers.queue.lag import QueueStatus, list_queues
from flu_django.db.errors import first_line
from flu_django.db.tables import own_rows
from flu_django.delivery.backlog import Backlog, outbox_databases, read_backlog
from flu_django.delivery.routing import Gap, list_gaps
from flu_django.models.failures import AbandonedEvent, FailedEvent, ParkedEvent
from flu_django.operations.brokers import BrokerStatus, ask_brokers, ask_depths, describe_no_broker
from flu_django.operations.selections import Rows
from flu_django.operations.triggers import find_trigger_problems
from flu_django.replicas.verification.results import ReplicaStatus, list_replicas
from flu_django.workers import activity
from flu_django.workers.activity import Activity
from flu_django.workers.registry import WorkerStatus, list_workers


@dataclass
class Status:
    enabled: bool
    delivery: str
    workers: list[WorkerStatus]
    queues: list[QueueStatus]
    # By reason.
    abandoned: dict[str, int]
    parked: dict[str, int]
    brokers: list[BrokerStatus] = field(default_factory=list)
    outboxes: list[Backlog] = field(default_factory=list)
    # Why a database's outbox could not be read.
    unreadable: dict[str, str] = field(default_factory=dict)
    # By database, those that are not as the models want them.
    triggers: dict[str, list[Difference]] = field(default_factory=dict)
    # By kind: published and handled.
    activity: dict[str, Activity] = field(default_factory=dict)
    # Where the broker had lost this project's routing.
    gaps: list[Gap] = field(default_factory=list)
    replicas: list[ReplicaStatus] = field(default_factory=list)

    @property
    def in_place_of_broker(self) -> str:
        """Where the queues are, if there is no broker and the database has answered."""
        answers = [each.detail for each in self.brokers if each.url == DATABASE_URL and each.up]
        return describe_no_broker(answers[0]) if answers else ""

    @property
    def is_broker_down(self) -> bool:
        """At every one of its URLs."""
        return bool(self.brokers) and all(broker.up is False for broker in self.brokers)

    def living(self, role: str, name: str) -> list[WorkerStatus]:
        return [each for each in self.workers if each.role == role and name in each.serves and each.state != "dead"]


def read_status(broker_patience: float | None) -> Status:
    """Given no patience, it asks no broker. Raises if the package's own tables cannot be read."""
    settings, workers = get_settings(), list_workers()
    failures = _by_reason(AbandonedEvent), _by_reason(ParkedEvent)
    status = Status(settings.enabled, settings.delivery, workers, list_queues(workers), *failures)
    status.activity, status.replicas, status.gaps = activity.read(), list_replicas(), list_gaps()
    for alias in outbox_databases():
        try:
            if backlog := read_backlog(alias):
                status.outboxes.append(backlog)
            if settings.enabled:
                status.triggers[alias] = find_trigger_problems(alias)
        except Error as error:
            status.unreadable[alias] = first_line(error)
    if settings.enabled and broker_patience:
        _ask_broker(status, broker_patience)
    status.queues = [replace(queue, is_disconnected=_is_disconnected(queue, status)) for queue in status.queues]
    return status


def _is_disconnected(queue: QueueStatus, status: Status) -> bool:
    """A worker that still measures the queue has its broker, even if this process cannot reach it."""
    outages = [worker.report.get("outage") for worker in status.living("consumer", queue.name)]
    return queue.waiting is None and (status.is_broker_down or all(outages))


def _ask_broker(status: Status, patience: float) -> None:
    """Also for the depth of each paused queue that no worker measures."""
    deadline = time.monotonic() + patience
    unmeasured = [queue.name for queue in status.queues if queue.paused and queue.waiting is None]
    answer = ask_depths(unmeasured) if unmeasured else None
    status.brokers = ask_brokers(patience)
    if answer and wait([answer], max(0, deadline - time.monotonic())).done and not answer.exception():
        depths = answer.result()
        status.queues = [
            replace(each, waiting=depths[each.name] + each.deferred) if each.name in depths else each
            for each in status.queues
        ]


def _by_reason(model: type[FailedEvent]) -> dict[str, int]:
    rows: Rows = own_rows(model)
    return dict(rows.values_list("reason").annotate(count=Count("*")).order_by("-count", "reason"))
