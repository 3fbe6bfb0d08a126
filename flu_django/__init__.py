"""Transactional event publishing for Django."""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from flu_django.capture.build.registry import track
    from flu_django.capture.manual import apublish, publish
    from flu_django.capture.muting import muted
    from flu_django.capture.orm.watching import watch
    from flu_django.capture.requests.visits import track_requests
    from flu_django.consumers.handlers.calls import current_attempt
    from flu_django.consumers.handlers.subscriptions import subscribe
    from flu_django.delivery.flushing import aflush, flush, scope
    from flu_django.events.event import Event
    from flu_django.events.scopes import current_scope
    from flu_django.exceptions import FluError, Park, Retry
    from flu_django.replicas.registry import replica

__all__ = [
    "Event",
    "FluError",
    "Park",
    "Retry",
    "aflush",
    "apublish",
    "current_attempt",
    "current_scope",
    "flush",
    "muted",
    "publish",
    "replica",
    "scope",
    "subscribe",
    "track",
    "track_requests",
    "watch",
]

_HOMES = {
    "Event": "events.event",
    "FluError": "exceptions",
    "Park": "exceptions",
    "Retry": "exceptions",
    "aflush": "delivery.flushing",
    "apublish": "capture.manual",
    "current_attempt": "consumers.handlers.calls",
    "current_scope": "events.scopes",
    "flush": "delivery.flushing",
    "muted": "capture.muting",
    "publish": "capture.manual",
    "replica": "replicas.registry",
    "scope": "delivery.flushing",
    "subscribe": "consumers.handlers.subscriptions",
    "track": "capture.build.registry",
    "track_requests": "capture.requests.visits",
    "watch": "capture.orm.watching",
}

if not TYPE_CHECKING:
    # Loaded on first use: pytest imports this package in every run, for its plugin.
    def __getattr__(name: str) -> object:
        if name not in _HOMES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        value = globals()[name] = getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)
        return value
