from flu_django.management.failures import FailuresCommand
from flu_django.models import ParkedEvent


class Command(FailuresCommand):
    """List, retry or purge events that could not be handled.

    A retry reaches only the queue that parked the event.
    """

    model = ParkedEvent
    extra_fields = ("queue", "handler")
