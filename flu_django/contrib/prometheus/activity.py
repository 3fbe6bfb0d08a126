"""Metrics of what this process does."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any, get_args

from prometheus_client import Counter, Histogram

from flu_django import signals
from flu_django.broker.publisher import Outcomes
from flu_django.events.message import Reason
from flu_django.forks import ForkLock

_BUCKETS = (0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 300)

# The client has locks of its own.
_lock = ForkLock()


@cache  # On first use: with several processes each metric opens a file, which most commands have no need of.
class _Metrics:
    def __init__(self) -> None:
        self.published = Counter("flu_events_published", "Events that the broker confirmed.")
        self.refusals = Counter("flu_refusals", "Attempts at an event that the broker refused.")
        self.outages = Counter("flu_outages", "Batches that found the broker unreachable or silent.")
        self.abandoned = Counter("flu_events_abandoned", "Events that were given up.", ["reason"])
        self.parked = Counter("flu_events_parked", "Messages that were parked.", ["queue", "reason"])
        self.confirms = Histogram(
            "flu_confirm_duration_seconds", "From sending a batch to its last confirm.", buckets=_BUCKETS
        )
        self.handlers = Histogram(
            "flu_handler_duration_seconds",
            "One attempt of a handler, with its commit.",
            ["queue", "handler", "outcome"],
            buckets=_BUCKETS,
        )
        for reason in get_args(Reason):  # Prometheus sees no increase in a series that starts at 1.
            self.abandoned.labels(reason)


def connect() -> None:
    signals.batch_published.connect(_count_batch)
    signals.message_abandoned.connect(_count_abandoned)
    signals.message_parked.connect(_count_parked)
    signals.handler_running.connect(_time_handler)


def register() -> None:
    """Have the metrics show, at zero, before anything has happened."""
    with _lock:
        _Metrics()


def _count_batch(outcomes: Outcomes, seconds: float, **kwargs: Any) -> None:
    with _lock:
        metrics = _Metrics()
        metrics.published.inc(len(outcomes.confirmed))
        metrics.refusals.inc(len(outcomes.refused))
        if outcomes.outage:
            metrics.outages.inc()
        elif outcomes.confirmed:
            metrics.confirms.observe(seconds)


def _count_abandoned(reason: str, **kwargs: Any) -> None:
    with _lock:
        _Metrics().abandoned.labels(reason).inc()


def _count_parked(queue: str, reason: str, **kwargs: Any) -> None:
    with _lock:
        _Metrics().parked.labels(queue, reason).inc()


@contextmanager
def _time_handler(queue: str, handler: str, **kwargs: Any) -> Iterator[None]:
    started, outcome = time.monotonic(), "error"
    try:
        yield
        outcome = "ok"
    finally:
        with _lock:
            _Metrics().handlers.labels(queue, handler, outcome).observe(time.monotonic() - started)
