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
    rows, wanted = own_rows(QueueBinding), [each for queue in queues for each in _wanted(queue)]
    rows.bulk_create(wanted, ignore_conflicts=True)
    if forgotten := {*rows.filter(is_awaited=False).values_list("pk", flat=True)} & {each.pk for each in wanted}:
        rows.filter(pk__in=forgotten).update(is_awaited=True)


def declare(link: QueueLink) -> None:
    """It unbinds nothing: during a deploy, an older worker may still want what this one does not."""
    with link.guarded():
        link.declare(subscriptions.patterns(link.name))


def awaited_bindings(queue: str, event: Event) -> list[str]:
    """The digests of those that take the event, and that another version of the handlers has recorded."""
    recorded = own_rows(QueueBinding).filter(queue=queue, exchange=get_settings().exchange, is_awaited=True)
    own, words = subscriptions.patterns(queue), event.routing_key.split(".")
    return [each.pk for each in recorded if each.pattern not in own and topic_matches(each.pattern.split("."), words)]


def stop_awaiting(digests: list[str]) -> None:
    """Until they are recorded again."""
    own_rows(QueueBinding).filter(pk__in=digests).update(is_awaited=False)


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
        QueueBinding(digest=digest(*names.values(), pattern), pattern=pattern, is_awaited=True, **names)
        for pattern in subscriptions.patterns(queue)
    ]
