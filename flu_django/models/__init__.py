from flu_django.models import consumers, deferred, overview, replicas, workers  # noqa: F401 (it registers them)
from flu_django.models.failures import AbandonedEvent, ParkedEvent
from flu_django.models.history import RecordedEvent
from flu_django.models.outbox import OutboxEvent

__all__ = ["AbandonedEvent", "OutboxEvent", "ParkedEvent", "RecordedEvent"]
