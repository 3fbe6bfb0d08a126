"""Keeps this project's queues bound, and remembers when the broker turned out to have lost them."""

import logging
import math
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from datetime import timedelta
from typing import NamedTuple

from django.db.models import F, QuerySet
from django.db.models.functions import Coalesce

from flu_django.advice import command
from flu_django.broker.protocol import EXCHANGE, MARK, PublishLink, Routes
from flu_django.broker.publisher import Outcomes, Publisher
from flu_django.conf import Settings, get_settings
from flu_django.db.outages import RetriedStep
from flu_django.db.tables import own_rows
from flu_django.delivery.origins import destination_of
from flu_django.events.message import Message
from flu_django.models.clock import UtcNow, age_of
from flu_django.models.consumers import Route, digest

logger = logging.getLogger("flu_django")

# How often a sender or a consumer declares its routes again, and how often it writes down that they were there.
CHECK_SECONDS = 5.0
_NOTE_SECONDS = 30.0
# Hosts' clocks differ, and an event is sent a little after its time.
_GAP_MARGIN_SECONDS = 60.0

# Consumers, which delivery cannot import, add the one that gives this project's queues and records their bindings.
route_finders: list[Callable[[Settings], Routes]] = []


class Check(NamedTuple):
    """One declaration of some queues."""

    queues: Sequence[str]
    # Those that it had to make, with EXCHANGE and MARK if it had to make those.
    missing: set[str]
    # On the monotonic clock.
    started_at: float


@dataclass(frozen=True)
class Gap:
    # Empty where the project has no queue of its own.
    queue: str
    vanished: str
    # Seconds since that was found, and since the first event that may have been dropped.
    age: float
    start_age: float


def next_check_at(check: Check) -> float:
    """Thousands of bindings are checked more rarely."""
    now = time.monotonic()
    return now + max(CHECK_SECONDS, min(20 * (now - check.started_at), 12 * CHECK_SECONDS))


def is_worth_noting(check: Check, noted_at: float) -> bool:
    return bool(check.missing) or check.started_at >= noted_at + _NOTE_SECONDS


def note(check: Check, settings: Settings) -> None:
    """What is missing has vanished only if somebody had declared it before this check began."""
    destination = destination_of(settings)
    digests = {name: digest(destination, name) for name in {*(check.queues or [EXCHANGE]), *(check.missing & {MARK})}}
    rows = own_rows(Route).filter(destination=destination)
    earlier = rows.filter(declared_at__lt=UtcNow() - timedelta(seconds=time.monotonic() - check.started_at))
    if EXCHANGE in check.missing or (MARK in check.missing and earlier.filter(pk=digests[MARK]).exists()):
        routes = earlier.exclude(pk=digest(destination, MARK))
        queue_routes = routes.exclude(pk=digest(destination, EXCHANGE))
        _mark_lost(queue_routes if queue_routes.exists() else routes, "exchange")
    if queues := check.missing - {EXCHANGE, MARK}:
        _mark_lost(earlier.filter(pk__in=[digests[name] for name in queues]), "queue")
    if rows.filter(pk__in=digests.values()).update(seen_at=UtcNow()) < len(digests):
        times = {"declared_at": UtcNow(), "seen_at": UtcNow()}
        new = [Route(digests[name], destination, name, **times) for name in sorted(digests)]
        rows.bulk_create(new, ignore_conflicts=True)


def _mark_lost(rows: QuerySet[Route], vanished: str) -> None:
    if queues := sorted(rows.values_list("queue", flat=True)):
        rows.update(vanished=vanished, lost_at=UtcNow(), gap_from=Coalesce(F("gap_from"), F("seen_at")))
        logger.error(
            "The broker had lost the %s, and may have dropped events. It is declared again. See %s.",
            "exchange" if vanished == "exchange" else f"queue {', '.join(map(repr, queues))}",
            command("status"),
        )


def list_gaps() -> list[Gap]:
    rows = _own_routes().exclude(lost_at=None).order_by("queue")
    return [
        Gap(queue, vanished, age.total_seconds(), start_age.total_seconds() + _GAP_MARGIN_SECONDS)
        for queue, vanished, age, start_age in rows.values_list(
            "queue", "vanished", age_of("lost_at"), age_of("gap_from")
        )
    ]


def close_gaps(queues: Iterable[str] | None = None, *, older_than: float = 0.0) -> int:
    """Of these queues, or all. One that was found in the last so many seconds stays."""
    rows = _own_routes().filter(lost_at__lte=UtcNow() - timedelta(seconds=older_than))
    if queues is not None:
        rows = rows.filter(pk__in=[digest(destination_of(get_settings()), queue) for queue in queues])
    return rows.update(vanished="", lost_at=None, gap_from=None)


def _own_routes() -> QuerySet[Route]:
    return own_rows(Route).filter(destination=destination_of(get_settings()))


class RoutedPublisher(Publisher):
    """It sends nothing before this project's queues are there. In memory it makes none: they might only fill up."""

    def __init__(self, settings: Settings) -> None:
        super().__init__(settings)
        self._routes: Mapping[str, Sequence[str]] = {}
        self._check_at = self._noted_at = -math.inf
        self._unnoted: list[Check] = []
        self._trouble = RetriedStep("Noting the state of the broker's queues")

    def publish(self, messages: Sequence[Message], *, meanwhile: Callable[[], None] | None = None) -> Outcomes:
        """Raises if the bindings cannot be recorded."""
        if not (self.is_connected or self._settings.in_memory):
            self._routes = route_finders[-1](self._settings)
        outcomes = super().publish(messages, meanwhile=meanwhile)
        self._note()
        return outcomes

    def tick(self) -> None:
        super().tick()
        self._note()

    def _declare(self, link: PublishLink, *, is_needed: bool) -> None:
        if is_needed or link.declares_cheaply or time.monotonic() >= self._check_at:
            started_at = time.monotonic()
            check = Check(list(self._routes), link.declare(self._routes), started_at)
            self._check_at = next_check_at(check)
            if is_worth_noting(check, self._noted_at) and not self._settings.in_memory:
                self._noted_at = started_at
                self._unnoted = [*(each for each in self._unnoted if each.missing), check]

    def _note(self) -> None:
        if self._unnoted:
            with self._trouble:
                while self._unnoted:
                    note(self._unnoted[0], self._settings)
                    del self._unnoted[0]
