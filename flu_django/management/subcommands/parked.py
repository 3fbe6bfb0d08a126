from flu_django.management.failures import FailuresCommand
from flu_django.models import ParkedEvent


class Command(FailuresCommand):
    """List, retry or purge events that could not be handled.

    A retry runs only the handler that the row names, on the queue that parked it.
    """

    model = ParkedEvent
    extra_fields = ("queue", "handler")
