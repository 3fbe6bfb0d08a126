"""Events that wait for an operator."""

import hashlib
from datetime import datetime
from typing import ClassVar

from django.db import models
from django.utils import timezone

from flu_django.events.printing import printable

KEY_LENGTH = 255
ROW_PREFIX = "row:"


def stored_key(key: str | None) -> str:
    """An event's key as it is stored and looked up: one that would not fit an index ends in its digest."""
    if key is None or len(key) <= KEY_LENGTH:
        return key or ""
    digest = hashlib.sha256(key.encode()).hexdigest()
    return key[: KEY_LENGTH - len(digest)] + digest


def _newest_first(prefix: str, time_field: str, *filters: str) -> list[models.Index]:
    """Indexes in the list's order: one for no filter, and one for each filter."""
    return [
        models.Index(fields=[time_field, "id"], name=f"{prefix}_by_time"),
        *(models.Index(fields=[field, time_field, "id"], name=f"{prefix}_by_{field}") for field in filters),
    ]


class FailedEvent(models.Model):
    TIME_FIELD: ClassVar[str]

    id = models.BigAutoField(primary_key=True)
    name = models.CharField(max_length=255, blank=True)
    key = models.CharField(max_length=KEY_LENGTH, blank=True, db_index=True)
    routing_key = models.TextField()
    body = models.BinaryField()
    error = models.TextField()
    attempts = models.PositiveIntegerField(default=0)

    class Meta:
        abstract = True

    @property
    def failed_at(self) -> datetime:
        instant: datetime = getattr(self, self.TIME_FIELD)
        return instant

    @property
    def reference(self) -> str:
        """What an operator types to name this row. An undecodable message has no event id."""
        return getattr(self, "event_id", "") or f"{ROW_PREFIX}{self.pk}"

    def __str__(self) -> str:
        return printable(f"{self.name or 'message'} {self.reference}")


class AbandonedEvent(FailedEvent):
    """An event that could not be published."""

    TIME_FIELD = "abandoned_at"

    class Reason(models.TextChoices):
        REFUSED = "refused"
        OVERFLOW = "overflow"
        OVERSIZED = "oversized"
        UNBUILDABLE = "unbuildable"
        SHUTDOWN = "shutdown"

    event_id = models.CharField(max_length=36, unique=True)
    # Set where the event was meant for one queue alone.
    queue = models.CharField(max_length=255, blank=True)
    reason = models.CharField(max_length=16, choices=Reason.choices)
    abandoned_at = models.DateTimeField(default=timezone.now)

    class Meta:
        default_permissions = ("view", "delete")
        permissions = [("retry_abandonedevent", "Can retry abandoned event")]
        indexes = _newest_first("flu_abandoned", "abandoned_at", "reason", "name")


class ParkedEvent(FailedEvent):
    """A message that a queue's handler could not handle."""

    TIME_FIELD = "parked_at"

    class Reason(models.TextChoices):
        FAILED = "failed"
        CRASHED = "crashed"
        UNDECODABLE = "undecodable"
        UNMATCHED = "unmatched"

    event_id = models.CharField(max_length=255, blank=True, db_index=True)
    queue = models.CharField(max_length=255)
    handler = models.CharField(max_length=255, blank=True)
    reason = models.CharField(max_length=16, choices=Reason.choices)
    parked_at = models.DateTimeField(default=timezone.now)

    class Meta:
        default_permissions = ("view", "delete")
        permissions = [("retry_parkedevent", "Can retry parked event")]
        indexes = _newest_first("flu_parked", "parked_at", "reason", "name", "queue")
