"""Committed events that wait for the relay."""

from django.db import models

from flu_django.models.clock import UtcNow
from flu_django.models.failures import KEY_LENGTH


class OutboxEvent(models.Model):
    """Every tracked write inserts one of these, so it has few columns and no index but its key."""

    # With the offset of `HighestSequence`, it becomes the event's `sequence`.
    id = models.BigAutoField(primary_key=True)
    event_id = models.CharField(max_length=36)
    routing_key = models.TextField()
    key = models.CharField(max_length=KEY_LENGTH, null=True)
    body = models.BinaryField()
    # Of the body, which MySQL would read whole to measure.
    size = models.IntegerField(db_default=0)
    # What few events have: see `delivery.outbox.rows`.
    notes = models.JSONField(null=True)
    created_at = models.DateTimeField(db_default=UtcNow())
    attempts = models.PositiveIntegerField(db_default=0)
    # Set once the row has been put off, as after a refusal.
    retry_at = models.DateTimeField(null=True)

    class Meta:
        default_permissions = ()

    def __str__(self) -> str:
        return f"{self.routing_key} {self.event_id}"


class TriggerLayout(models.Model):
    """How to make events of the rows that one version of a trigger writes. It outlives that version, as they may."""

    # A row of that trigger has it in the place of its routing key.
    digest = models.CharField(max_length=32, primary_key=True)
    description = models.TextField()

    class Meta:
        default_permissions = ()

    def __str__(self) -> str:
        return f"layout {self.digest}"


class HighestSequence(models.Model):
    """One row, beside each outbox: what keeps `sequence` from falling when the outbox's ids start again."""

    # The key, so that reading it passes none of the row's old versions while an old snapshot keeps them.
    sequence = models.BigIntegerField(primary_key=True)
    # What is added to a row's id to give its sequence.
    offset = models.BigIntegerField()
    # By then, every id up to `sequence - offset` had been given to a row.
    reached_at = models.DateTimeField()

    class Meta:
        default_permissions = ()

    def __str__(self) -> str:
        return f"sequence {self.sequence}"
