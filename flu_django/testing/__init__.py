"""For an application's own tests."""

from flu_django.testing.capturing import CapturedEvents, capture
from flu_django.testing.delivering import deliver
from flu_django.testing.making import make_event
from flu_django.testing.running import run_handlers

__all__ = ["CapturedEvents", "capture", "deliver", "make_event", "run_handlers"]
