"""Events that wait for an operator."""

import hashlib
from datetime import datetime
from typing import ClassVar

from django.db import models
from django.utils import timezone

from flu_django.events.printing import printable, shorten

KEY_LENGTH = 255
ROW_PREFIX = "row:"


def stored_key(key: str | None) -> str:
    """An event's key as it is stored and looked up: one that would not fit an index ends in its digest."""
    if key is None or len(key) <= KEY_LENGTH:
        return key or ""
    digest = hashlib.sha256(key.encode()).hexdigest()
    return key[: KEY_LENGTH - len(digest)] + digest


def label(name: str, event_id: str) -> str:
    """The word between the two keeps a right-to-left name from drawing the id's first digits to itself."""
    return f"{shorten(printable(name), 60)}, id {shorten(printable(event_id), 60)}"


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
        return label(self.name or "message", self.reference)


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
    # The id of a later event of its key that has been published.
    overtaken_by = models.CharField(max_length=255, blank=True, default="", db_default="")

    class Meta:
        default_permissions = ("view", "delete")
        permissions = [("retry_abandonedevent", "Can retry abandoned event")]
        indexes = _newest_first("flu_abandoned", "abandoned_at", "reason", "name")


class _StillParked(models.Manager["ParkedEvent"]):
    def get_queryset(self) -> "models.QuerySet[ParkedEvent]":
        return super().get_queryset().filter(retried_at=None)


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
    # The id of a later event of its key that has been handled.
    overtaken_by = models.CharField(max_length=255, blank=True, default="", db_default="")
    # A retry joins the end of its queue. Until its turn comes, the row stays out of sight, and can still be marked.
    retried_at = models.DateTimeField(null=True, db_index=True)

    objects = _StillParked()
    with_retried = models.Manager["ParkedEvent"]()

    class Meta:
        default_permissions = ("view", "delete")
        permissions = [("retry_parkedevent", "Can retry parked event")]
        indexes = _newest_first("flu_parked", "parked_at", "reason", "name", "queue")
