"""Committed events, kept for HISTORY_DAYS."""

from collections.abc import Callable
from contextvars import ContextVar
from datetime import datetime
from typing import Any, Self

from django.conf import settings
from django.db import models
from django.db.models.sql import Query
from django.utils import timezone
from django.utils.functional import cached_property

from flu_django.events import wire
from flu_django.events.event import Event
from flu_django.models.failures import KEY_LENGTH, label

# Only capture knows a row's key and emitter, and models cannot import it. The last of these answers for it.
row_matchers: list[Callable[[models.Model], models.Q]] = []
# Likewise for a body under today's masks.
maskers: list[Callable[[bytes], bytes]] = []

# Each is called before a query of the history. Delivery adds one that records what this process has just committed.
before_reading: list[Callable[[], None]] = []
# Set while events are being recorded, which reads the history too.
is_recording: ContextVar[bool] = ContextVar("flu_recording", default=False)

OLDEST_FIRST = ("occurred_at", "id")


def as_stored(instant: datetime) -> datetime:
    """An aware time, as this project's DateTimeFields hold it."""
    return instant if settings.USE_TZ else timezone.make_naive(instant, timezone.get_default_timezone())


class _Reading(Query):
    def get_compiler(self, *args: Any, **kwargs: Any) -> Any:
        """Every way to evaluate a queryset comes here, and none to build one."""
        for prepare in before_reading:
            prepare()
        return super().get_compiler(*args, **kwargs)


class RecordedEventQuerySet(models.QuerySet["RecordedEvent"]):
    def __init__(self, model: Any = None, query: Query | None = None, *args: Any, **kwargs: Any) -> None:
        super().__init__(model, query or _Reading(model), *args, **kwargs)

    def of(self, instance: models.Model) -> Self:
        """The events of one row, oldest first."""
        return self.filter(row_matchers[-1](instance)).order_by(*OLDEST_FIRST)


class RecordedEvent(models.Model):
    TIME_FIELD = "occurred_at"

    id = models.BigAutoField(primary_key=True)
    event_id = models.CharField(max_length=36)
    name = models.CharField(max_length=255)
    emitter = models.CharField(max_length=255)
    key = models.CharField(max_length=KEY_LENGTH, blank=True)
    request_id = models.CharField(max_length=KEY_LENGTH, blank=True)
    causation_id = models.CharField(max_length=KEY_LENGTH, blank=True)
    sequence = models.BigIntegerField(null=True)
    # The event's timestamp. Where clocks differ, it is raised to that of the key's event before it.
    occurred_at = models.DateTimeField()
    body = models.BinaryField()

    objects = RecordedEventQuerySet.as_manager()

    class Meta:
        default_permissions = ("view",)
        permissions = [("replay_recordedevent", "Can replay recorded event")]
        # Not unique=True, for which PostgreSQL would get a second index that only LIKE uses.
        constraints = [models.UniqueConstraint(fields=["event_id"], name="flu_recorded_by_id")]
        # Each can answer for a page by itself. If it could not, PostgreSQL would look for a common value along the
        # index of time, where that value may be years away.
        indexes = [
            models.Index(fields=["occurred_at", "id"], name="flu_recorded_by_time"),
            models.Index(fields=["key", "occurred_at", "id", "emitter"], name="flu_recorded_by_key"),
            models.Index(fields=["name", "occurred_at", "id"], name="flu_recorded_by_name"),
            models.Index(fields=["request_id", "occurred_at", "id"], name="flu_recorded_by_request"),
            models.Index(fields=["causation_id", "occurred_at", "id"], name="flu_recorded_by_cause"),
        ]

    def __str__(self) -> str:
        return label(self.name, self.event_id)

    @cached_property
    def event(self) -> Event:
        """With today's masks."""
        return wire.decode(maskers[-1](bytes(self.body)))
