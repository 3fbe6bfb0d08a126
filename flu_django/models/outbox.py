"""Committed events that wait for a sender."""

from django.db import models

from flu_django.models.clock import UtcNow
from flu_django.models.failures import KEY_LENGTH


class OutboxEvent(models.Model):
    """Every tracked write inserts one of these, so it has few columns and no index but its key."""

    class State(models.IntegerChoices):
        WAITING = 0
        # Given up, and yet to be passed to the failure callback and the signal.
        ABANDONED = 1
        # Confirmed or abandoned. It stays only until the history has it.
        SETTLED = 2

    # With the offset of `HighestSequence`, it becomes the event's `sequence`.
    id = models.BigAutoField(primary_key=True)
    event_id = models.CharField(max_length=36)
    routing_key = models.TextField()
    key = models.CharField(max_length=KEY_LENGTH, null=True)
    body = models.BinaryField()
    # Of the body, which MySQL would read whole to measure.
    size = models.IntegerField(db_default=0)
    # What few events have: see `delivery.rows`.
    notes = models.JSONField(null=True)
    created_at = models.DateTimeField(db_default=UtcNow())
    attempts = models.PositiveIntegerField(db_default=0)
    # Set once the row has been put off, as after a refusal.
    retry_at = models.DateTimeField(null=True)
    # Who wrote it, and for which broker: see `delivery.origins`.
    origin = models.CharField(max_length=32, db_default="")
    state = models.SmallIntegerField(db_default=0)
    # Set only on a row that stays after the history has taken it.
    is_recorded = models.BooleanField(db_default=False)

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
