"""Handlers, run by a test instead of a worker."""

from flu_django.consumers import subscriptions
from flu_django.events.event import Event
from flu_django.exceptions import InvalidEventError


def deliver(event: Event, *, queue: str | None = None) -> list[str]:
    """Run the matching handlers of every queue, or of one, through the inbox. Returns the ids of those that ran.

    A handler's error is raised here, after its work is rolled back: nothing is retried or parked.
    """
    from flu_django.consumers.handling import run  # It needs the models, which a conftest.py may be ahead of.

    if not isinstance(event, Event):
        raise InvalidEventError(f"deliver() takes one Event, not a {type(event).__name__}. Build it with make_event().")
    queues = list(subscriptions.registry) if queue is None else [subscriptions.find_queue(queue)]
    return [each.id for name in queues for each in subscriptions.matching(name, event) if run(each, event)]
