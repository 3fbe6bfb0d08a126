"""The admin lists pages, and grants permissions, only by model."""

from flu_django.models.failures import AbandonedEvent


class Overview(AbandonedEvent):
    """Stands for the overview page. A proxy, because `dumpdata` would look for the table of an unmanaged model."""

    class Meta:
        proxy = True
        verbose_name_plural = "overview"
        default_permissions = ("view",)
        permissions = [("pause_queue", "Can pause and resume queues")]
