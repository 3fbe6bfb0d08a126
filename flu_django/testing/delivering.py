"""Handlers, run by a test instead of a worker."""

import logging
from collections.abc import Iterator, Sequence
from typing import TypeVar

from flu_django.conf.rules import suggest
from flu_django.consumers.handlers import subscriptions
from flu_django.consumers.handlers.calls import Call
from flu_django.consumers.handlers.subscriptions import Subscription
from flu_django.events.event import Event
from flu_django.exceptions import ConfigurationError, InvalidEventError

logger = logging.getLogger("flu_django")

Item = TypeVar("Item")

_MAX_EXPLAINED = 5


def deliver(event: Event, *more: Event, queue: str | None = None, attempt: int = 1) -> list[str]:
    """Run the matching handlers of every queue, or of one, through the inbox. Returns an id for each call made.

    A batch handler gets its events together. A handler's error is raised here, after its work is rolled back: nothing
    is split, retried or parked. `attempt` is what `current_attempt()` gives.
    """
    from flu_django.consumers.handlers.handling import run  # It needs the models, which a conftest.py may be ahead of.

    events = [event, *more]
    for each in events:
        if not isinstance(each, Event):
            raise InvalidEventError(
                f"deliver() takes one Event for each argument, not a {type(each).__name__}. "
                "Build one with make_event(), and write deliver(*events) for a list."
            )
    if type(attempt) is not int or attempt < 1:
        raise ConfigurationError("deliver() takes a whole number from 1 up for attempt.")
    queues = list(subscriptions.registry) if queue is None else [subscriptions.find_queue(queue)]
    for each in events:
        if not any(subscriptions.matching(name, each) for name in queues):
            logger.warning("No handler wants event %r. %s", each.routing_key, _explain(each, queues))
    calls = (call for name in queues for call in plan_calls(events, [subscriptions.matching(name, e) for e in events]))
    return [each.id for each, its_events in calls if run(Call(each, its_events, attempt=attempt))]


def plan_calls(
    events: Sequence[Item], pending: Sequence[dict[str, Subscription]]
) -> Iterator[tuple[Subscription, list[Item]]]:
    """As on a queue that keeps its whole order: a batch ends at the first event that its handler does not want.

    `pending` has the handlers of each event, and is used up.
    """
    for start, wanting in enumerate(pending):
        for subscription in list(wanting.values()):
            batch: list[Item] = []
            for event, handlers in zip(events[start:], pending[start:], strict=True):
                if len(batch) == (subscription.batch or 1) or (handlers and subscription.id not in handlers):
                    break
                if handlers.pop(subscription.id, None):
                    batch.append(event)
            yield subscription, batch


def _explain(event: Event, queues: Sequence[str]) -> str:
    """What the handlers that come closest ask for instead."""
    misses = [(each.id, each.misses(event)) for name in queues for each in subscriptions.registry[name]]
    if not misses:
        return "Nothing is subscribed. Is the handler in the subscribers.py of an installed app?"
    fewest = min(len(missed) for _, missed in misses)
    sentences = [
        f"{handler} does not take the {part} {getattr(event, part)!r}. {suggest(getattr(event, part), sorted(wanted))}"
        for handler, missed in misses
        if len(missed) == fewest
        for part, wanted in missed.items()
    ]
    return " ".join(sorted(sentences, key=lambda text: "Did you mean" not in text)[:_MAX_EXPLAINED])
