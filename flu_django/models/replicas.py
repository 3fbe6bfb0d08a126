"""What replicas remember, and what `flu verify` last found."""

from django.db import models

from flu_django.models.failures import KEY_LENGTH


class ReplicaRow(models.Model):
    """Beside each replica: the sequences of one of its keys. It outlives the replica's row, as its tombstone."""

    # Of the replica's name and the row's primary key. As text it would double the table's size on PostgreSQL.
    digest = models.UUIDField(primary_key=True)
    replica = models.CharField(max_length=255)
    # That of the row's events. It is kept only together with `kept_since`.
    key = models.CharField(max_length=KEY_LENGTH, blank=True)
    # Both in JSON: see `replicas.bookkeeping`. What is held came before the row's create.
    sequences = models.TextField()
    held = models.TextField(blank=True)
    # In seconds since the epoch. Null unless there is something here that expires.
    kept_since = models.FloatField(null=True, db_index=True)

    class Meta:
        default_permissions = ()

    def __str__(self) -> str:
        return f"{self.digest} of {self.replica}"


class ReplicaLock(models.Model):
    """Beside each replica: the one row that a worker locks while it changes that replica."""

    # Of the replica's name.
    digest = models.CharField(max_length=32, primary_key=True)
    highest_sequence = models.BigIntegerField()

    class Meta:
        default_permissions = ()

    def __str__(self) -> str:
        return self.digest


class Verification(models.Model):
    """The last comparison of a model with the other side, which both sides keep."""

    class Side(models.TextChoices):
        SOURCE = "source"
        REPLICA = "replica"

    # Of the side, the model and the queue.
    digest = models.CharField(max_length=32, primary_key=True)
    side = models.CharField(max_length=16, choices=Side.choices)
    model = models.CharField(max_length=255)
    queue = models.CharField(max_length=255)
    rows = models.BigIntegerField()
    missing = models.BigIntegerField()
    left_over = models.BigIntegerField()
    different = models.BigIntegerField()
    repaired = models.BigIntegerField()
    # On the database's clock.
    finished_at = models.DateTimeField()

    class Meta:
        default_permissions = ()

    def __str__(self) -> str:
        return f"{self.model} through {self.queue}"
