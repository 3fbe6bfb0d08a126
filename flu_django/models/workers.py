"""Running relays and consumers. Their instants are read from the database's clock."""

from django.db import models


class WorkerRecord(models.Model):
    """A worker's entry in the registry."""

    id = models.CharField(primary_key=True, max_length=32)
    host = models.CharField(max_length=255)
    pid = models.PositiveIntegerField()
    role = models.CharField(max_length=16)
    # Names of databases or queues, and those among them whose lease it lacks.
    serves = models.JSONField()
    standing_by = models.JSONField()
    priority = models.IntegerField()
    report = models.JSONField()
    started_at = models.DateTimeField()
    heartbeat_at = models.DateTimeField()

    class Meta:
        default_permissions = ()

    def __str__(self) -> str:
        return f"{self.role} {self.host}:{self.pid}"


class LeaseRecord(models.Model):
    """Who may work on one outbox or ordered queue, and until when."""

    # Of its name, which may be too long for a key, or differ from another only in case.
    digest = models.CharField(primary_key=True, max_length=64)
    holder = models.CharField(max_length=32)
    expires_at = models.DateTimeField()

    class Meta:
        default_permissions = ()

    def __str__(self) -> str:
        return f"lease of {self.holder}"


class ActivityCount(models.Model):
    """How many events were published, or handled, in one minute. Its times are those of the processes that count."""

    id = models.BigAutoField(primary_key=True)
    kind = models.CharField(max_length=16)
    # Both are counted from the epoch, in minutes and in seconds.
    minute = models.IntegerField()
    last_at = models.FloatField()
    events = models.BigIntegerField()

    class Meta:
        default_permissions = ()
        constraints = [models.UniqueConstraint(fields=["kind", "minute"], name="flu_activity_by_minute")]

    def __str__(self) -> str:
        return f"{self.events} {self.kind}"
