"""The queue table: events that a consumer cannot finish yet and, without a broker, those that await their turn."""

from django.db import models
from django.utils import timezone

from flu_django.models.consumers import digest
from flu_django.models.failures import KEY_LENGTH, FailedEvent

# The reason of a row that stands for a message in a broker. It has no `queue_digest` until it is deferred.
QUEUED = "queued"
# The lowest and the highest lane of such rows.
QUEUED_LANES = "0" * 32, "0" * 8 + "f" * 24


def queued_lane(queue: str) -> str:
    """The lane of a queue's queued rows. It sorts first, so that no look at another lane walks their dead rows."""
    return "0" * 8 + digest(queue)[8:]


class _Deferred(models.Manager["DeferredEvent"]):
    def get_queryset(self) -> "models.QuerySet[DeferredEvent]":
        return super().get_queryset().filter(queue_digest__gt="")


class DeferredEvent(FailedEvent):
    """Rows that must be handled in order form a lane, which is taken in the order of `id`."""

    TIME_FIELD = "deferred_at"

    class Reason(models.TextChoices):
        RETRY = "retry"
        DEPLOY = "deploy"
        BEHIND = "behind"

    # Of the queue and the message, so that a repeat adds no row.
    digest = models.CharField(max_length=32, unique=True)
    # Of the queue and the event's key.
    key_digest = models.CharField(max_length=32)
    queue_digest = models.CharField(max_length=32)
    # One of those three, as the queue's options say. Or else that of the key, which is then set apart from its queue.
    lane = models.CharField(max_length=32, db_default="")

    event_id = models.CharField(max_length=255)
    key = models.CharField(max_length=KEY_LENGTH, blank=True)
    queue = models.CharField(max_length=255)
    # Like `attempts` and `error`, it shows an operator what `progress` says of the handler that is due first.
    handler = models.CharField(max_length=255, blank=True)
    reason = models.CharField(max_length=16, choices=Reason.choices)
    # In JSON: which handlers are done, and the others' attempts and due times.
    progress = models.TextField(blank=True)
    # The worker that has it in hand, if any.
    holder = models.CharField(max_length=32, blank=True)
    deferred_at = models.DateTimeField(default=timezone.now)
    # These two are seconds since the epoch, which without USE_TZ would otherwise jump twice a year.
    published = models.FloatField()
    # When to look at its lane. Only a lane's first row needs one, so a poll reads none of those behind it.
    due = models.FloatField(null=True)

    objects = _Deferred()
    with_queued = models.Manager["DeferredEvent"]()

    class Meta:
        default_permissions = ("view",)
        permissions = [("run_deferredevent", "Can run or park deferred event")]
        indexes = [
            models.Index(fields=["lane", "id"], name="flu_deferred_in_lane"),
            models.Index(fields=["queue_digest", "due"], name="flu_deferred_by_due"),
            models.Index(fields=["event_id"], name="flu_deferred_by_event"),
            models.Index(fields=["key"], name="flu_deferred_by_key"),
        ]
