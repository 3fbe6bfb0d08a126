from flu_django.models import consumers, deferred, overview, workers  # noqa: F401 (importing registers their models)
from flu_django.models.failures import AbandonedEvent, ParkedEvent
from flu_django.models.history import RecordedEvent
from flu_django.models.outbox import OutboxEvent

__all__ = ["AbandonedEvent", "OutboxEvent", "ParkedEvent", "RecordedEvent"]
