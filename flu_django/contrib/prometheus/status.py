"""Metrics of the whole system. They come from the database, so every process reports the same."""

import logging
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence

from django.db import Error
from prometheus_client import Metric
from prometheus_client.core import GaugeMetricFamily

from flu_django.db.errors import first_line

logger = logging.getLogger("flu_django")


class StatusCollector:
    def describe(self) -> list[Metric]:
        """Keeps a registry from querying the database as the collector is registered."""
        return []

    def collect(self) -> Iterator[Metric]:
        from flu_django.operations.status import read_status  # It needs the models.

        try:
            status = read_status(None)
        except Error as error:
            logger.warning("Cannot read the status for Prometheus: %s", first_line(error))
            status = None
        readable = status is not None and not status.unreadable
        yield _gauge("status_up", "Whether the status could be read.", [], [[readable]])
        if status is None:
            return
        outboxes, queues = status.outboxes, status.queues
        workers = Counter((worker.role, worker.state) for worker in status.workers)
        failed = [["abandoned", sum(status.abandoned.values())], ["parked", sum(status.parked.values())]]
        yield from (
            _gauge("outbox_events", "Events in the outbox.", ["database"], ([o.database, o.events] for o in outboxes)),
            _gauge(
                "outbox_age_seconds",
                "Age of the oldest event in the outbox.",
                ["database"],
                ([each.database, each.oldest_age or 0] for each in outboxes),
            ),
            _gauge("queue_lag_events", "Events not yet handled.", ["queue"], ([q.name, q.waiting] for q in queues)),
            _gauge("queue_lag_seconds", "How far a queue is behind.", ["queue"], ([q.name, q.age] for q in queues)),
            _gauge("queue_deferred_events", "Deferred events.", ["queue"], ([q.name, q.deferred] for q in queues)),
            _gauge("queue_workers", "Living consumers.", ["queue"], ([q.name, q.workers] for q in queues)),
            _gauge("queue_paused", "Whether a queue is paused.", ["queue"], ([q.name, q.paused] for q in queues)),
            _gauge("workers", "Registered workers.", ["role", "state"], ([*key, n] for key, n in workers.items())),
            _gauge("failed_events", "Events that wait for an operator.", ["kind"], failed),
            _gauge(
                "trigger_problems",
                "Triggers that are missing, disabled, out of date or not wanted.",
                ["database"],
                ([alias, len(problems)] for alias, problems in status.triggers.items()),
            ),
            _gauge(
                "replica_differences",
                "Rows that differed at the last verification, and were not repaired.",
                ["side", "model", "queue"],
                ([each.side, each.model, each.queue, each.unrepaired] for each in status.replicas),
            ),
            _gauge(
                "replica_verified_age_seconds",
                "Time since the last verification.",
                ["side", "model", "queue"],
                ([each.side, each.model, each.queue, each.age] for each in status.replicas),
            ),
        )


def _gauge(name: str, meaning: str, labels: Sequence[str], samples: Iterable[Sequence[object]]) -> Metric:
    """Each sample is its labels' values and then its own. One that is unknown is left out, and is no false zero."""
    family = GaugeMetricFamily(f"flu_{name}", meaning, labels=labels)
    for *values, value in samples:
        if isinstance(value, int | float):
            family.add_metric(list(map(str, values)), value)
    return family
