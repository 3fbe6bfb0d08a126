"""Declares a queue as its handlers need it, and remembers the bindings."""

from django.db import router
from django.db.models import QuerySet

from flu_django.broker.queues import QueueLink
from flu_django.conf import get_settings
from flu_django.consumers import subscriptions
from flu_django.models.consumers import QueueBinding, digest


def declare(link: QueueLink) -> None:
    """It unbinds nothing: during a deploy, an older worker may still want what this one does not."""
    _bindings().bulk_create(_wanted(link.name), ignore_conflicts=True)  # First, so that no binding goes unrecorded.
    with link.guarded():
        link.declare(subscriptions.patterns(link.name))


def unwanted_bindings() -> list[QueueBinding]:
    """Those that this application made, and that none of its handlers wants any more."""
    application = get_settings().application_name
    wanted = {binding.digest for queue in subscriptions.registry for binding in _wanted(queue)}
    others = [binding for binding in _bindings().order_by("queue", "pattern") if binding.digest not in wanted]
    return [binding for binding in others if binding.application == application]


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


def _bindings() -> QuerySet[QueueBinding]:
    return QueueBinding.objects.using(router.db_for_write(QueueBinding))
