"""What consumers remember."""

import hashlib

from django.db import models
from django.utils import timezone


def digest(*parts: str) -> str:
    """A short primary key for names that may be long, and that MySQL would compare without their case."""
    return hashlib.blake2b("\0".join(parts).encode(), digest_size=16).hexdigest()


class HandledEvent(models.Model):
    """The inbox. A row commits with the work that one handler of one queue did for one event."""

    # Of queue, handler and event id.
    digest = models.CharField(max_length=32, primary_key=True)
    queue = models.CharField(max_length=255)
    handler = models.CharField(max_length=255)
    event_id = models.CharField(max_length=255)
    handled_at = models.DateTimeField(db_index=True)

    class Meta:
        default_permissions = ()

    def __str__(self) -> str:
        return f"{self.event_id} by {self.handler}"


class UnfinishedAttempt(models.Model):
    """Exists while a handler runs for a redelivered event, and so outlives a worker that dies of it."""

    # Of queue, handler and event id.
    digest = models.CharField(max_length=32, primary_key=True)
    count = models.PositiveIntegerField()
    started_at = models.DateTimeField()

    class Meta:
        default_permissions = ()

    def __str__(self) -> str:
        return self.digest


class QueueBinding(models.Model):
    """A binding that this package made. AMQP cannot list bindings, and others' must be left alone."""

    # Of the other fields.
    digest = models.CharField(max_length=32, primary_key=True)
    application = models.CharField(max_length=255)
    exchange = models.CharField(max_length=255)
    queue = models.CharField(max_length=255)
    pattern = models.CharField(max_length=255)
    # Whether a worker that lacks its handler keeps its events for one that has it.
    is_awaited = models.BooleanField(db_default=False)

    class Meta:
        default_permissions = ()

    def __str__(self) -> str:
        return f"{self.queue} to {self.pattern}"


class Route(models.Model):
    """A queue that this project has declared on a broker, so that its absence is a loss and not a first start."""

    # Of the destination and the queue.
    digest = models.CharField(max_length=32, primary_key=True)
    # Stands for the broker and the exchange: see `delivery.origins`.
    destination = models.CharField(max_length=8)
    # Or `broker.protocol.EXCHANGE`, where a process has no queue, or `MARK`.
    queue = models.CharField(max_length=255, blank=True)
    # All four times are on the database's clock.
    declared_at = models.DateTimeField()
    seen_at = models.DateTimeField()
    # Until an operator has dealt with a loss: what had vanished, when that was found, and when it was last seen before.
    vanished = models.CharField(max_length=16, blank=True)
    lost_at = models.DateTimeField(null=True)
    gap_from = models.DateTimeField(null=True)

    class Meta:
        default_permissions = ()

    def __str__(self) -> str:
        return self.queue or "the exchange"


class QueuePrefetch(models.Model):
    """The most events that a worker may have given back to an ordered quorum queue."""

    # Of the queue.
    digest = models.CharField(max_length=32, primary_key=True)
    size = models.IntegerField()
    # The id of the last worker that took the queue over.
    worker = models.CharField(max_length=32)

    class Meta:
        default_permissions = ()

    def __str__(self) -> str:
        return f"{self.size} events"


class PausedQueue(models.Model):
    # Of the queue.
    digest = models.CharField(max_length=32, primary_key=True)
    queue = models.CharField(max_length=255)
    paused_at = models.DateTimeField(default=timezone.now)

    class Meta:
        default_permissions = ()

    def __str__(self) -> str:
        return self.queue
