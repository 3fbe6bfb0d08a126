"""Declares a queue as its handlers need it, and remembers the bindings."""

import contextlib
import time
from collections.abc import Iterable

from django.apps import apps
from django.db import DatabaseError, router, transaction
from django.db.models.signals import post_migrate

from flu_django.broker.protocol import QueueLink, Routes
from flu_django.conf import Settings, get_settings
from flu_django.consumers.handlers import subscriptions
from flu_django.db.tables import own_rows
from flu_django.delivery import routing
from flu_django.events.event import Event
from flu_django.events.topics import topic_matches
from flu_django.exceptions import ConfigurationError
from flu_django.models.consumers import QueueBinding, digest


def connect() -> None:
    routing.route_finders.append(_own_routes)
    post_migrate.connect(_record_after_migrate, sender=apps.get_app_config("flu_django"))


def _record_after_migrate(using: str, **kwargs: object) -> None:
    """Without a broker, that declares the queues, before a process with other code sends their first event."""
    # The table may not be migrated this far, and wrong settings are for the checks to report.
    with contextlib.suppress(DatabaseError, ConfigurationError):
        settings = get_settings()
        if settings.enabled and settings.in_database and using == router.db_for_write(QueueBinding):
            with transaction.atomic(using):
                _own_routes(settings)


def _own_routes(settings: Settings) -> Routes:
    """For a sender, which binds them all."""
    if queues := sorted(subscriptions.registry):
        record(queues, settings)
    return {queue: subscriptions.patterns(queue) for queue in queues}


def record(queues: Iterable[str], settings: Settings) -> None:
    """Call it before `declare`, so that no binding goes unrecorded."""
    rows, wanted = own_rows(QueueBinding), [each for queue in queues for each in _wanted(queue, settings)]
    rows.bulk_create(wanted, ignore_conflicts=True)
    if forgotten := {*rows.filter(is_awaited=False).values_list("pk", flat=True)} & {each.pk for each in wanted}:
        rows.filter(pk__in=forgotten).update(is_awaited=True)


def declare(link: QueueLink) -> routing.Check:
    """It unbinds nothing: during a deploy, an older worker may still want what this one does not."""
    started_at = time.monotonic()
    with link.guarded():
        return routing.Check([link.name], link.declare(subscriptions.patterns(link.name)), started_at)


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
    wanted = {binding.digest for queue in subscriptions.registry for binding in _wanted(queue, get_settings())}
    recorded = own_rows(QueueBinding).order_by("queue", "pattern")
    return [binding for binding in recorded if binding.application == application and binding.digest not in wanted]


def unbind(link: QueueLink, binding: QueueBinding) -> None:
    with link.guarded():
        link.unbind(binding.exchange, binding.pattern)
    binding.delete()


def _wanted(queue: str, settings: Settings) -> list[QueueBinding]:
    names = {"application": settings.application_name, "exchange": settings.exchange, "queue": queue}
    return [
        QueueBinding(digest=digest(*names.values(), pattern), pattern=pattern, is_awaited=True, **names)
        for pattern in subscriptions.patterns(queue)
    ]
