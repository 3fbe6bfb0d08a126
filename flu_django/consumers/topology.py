"""Declares a queue as its handlers need it, and remembers the bindings."""

from collections.abc import Iterable

from flu_django.broker.protocol import QueueLink
from flu_django.conf import get_settings
from flu_django.consumers import subscriptions
from flu_django.db.tables import own_rows
from flu_django.events.event import Event
from flu_django.events.topics import topic_matches
from flu_django.models.consumers import QueueBinding, digest


def record(queues: Iterable[str]) -> None:
    """Call it before `declare`, so that no binding goes unrecorded."""
    own_rows(QueueBinding).bulk_create([each for queue in queues for each in _wanted(queue)], ignore_conflicts=True)


def declare(link: QueueLink) -> None:
    """It unbinds nothing: during a deploy, an older worker may still want what this one does not."""
    with link.guarded():
        link.declare(subscriptions.patterns(link.name))


def is_wanted_elsewhere(queue: str, event: Event) -> bool:
    """Whether a binding that was recorded for another version of the handlers takes the event."""
    recorded = own_rows(QueueBinding).filter(queue=queue, exchange=get_settings().exchange)
    patterns = {*recorded.values_list("pattern", flat=True)} - {*subscriptions.patterns(queue)}
    return any(topic_matches(pattern.split("."), event.routing_key.split(".")) for pattern in patterns)


def unwanted_bindings() -> list[QueueBinding]:
    """Those that this application made, and that none of its handlers wants any more."""
    application = get_settings().application_name
    wanted = {binding.digest for queue in subscriptions.registry for binding in _wanted(queue)}
    recorded = own_rows(QueueBinding).order_by("queue", "pattern")
    return [binding for binding in recorded if binding.application == application and binding.digest not in wanted]


def unbind(link: QueueLink, binding: QueueBinding) -> None:
    with link.guarded():
        link.unbind(binding.exchange, binding.pattern)
    binding.delete()


def _wanted(queue: str) -> list[QueueBinding]:
    settings = get_settings()
    names = {"application": settings.application_name, "exchange": settings.exchange, "queue": queue}
    return [
        QueueBinding(digest=digest(*names.values(), pattern), pattern=pattern, **names)
        for pattern in subscriptions.patterns(queue)
    ]
