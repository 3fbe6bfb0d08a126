from flu_django.management.failures import FailuresCommand
from flu_django.models import AbandonedEvent


class Command(FailuresCommand):
    """List, retry or purge events that could not be published."""

    model = AbandonedEvent
