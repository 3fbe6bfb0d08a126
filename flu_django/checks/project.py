"""Checks of how the rest of the project fits the FLU setting."""

import itertools
from collections.abc import Iterator

import django
from django.apps import apps
from django.conf import settings
from django.db import DEFAULT_DB_ALIAS, connections, router

from flu_django.capture.build.registry import entity_of, tracked_entities
from flu_django.capture.orm.hooks import TESTED_DJANGO
from flu_django.checks.options import why_not_callable
from flu_django.checks.tenants import public_schema
from flu_django.conf import get_settings
from flu_django.conf.rules import Problem, suggest
from flu_django.consumers.handlers import subscriptions
from flu_django.events.event import ACTIONS, STATUSES
from flu_django.events.names import snake_case
from flu_django.models import OutboxEvent

MIDDLEWARE = "flu_django.middleware.FluMiddleware"


def check_dotted_paths() -> Iterator[Problem]:
    for key in ("ON_PUBLICATION_FAILURE", "REQUEST_METADATA"):
        if why := why_not_callable(getattr(get_settings(), key.lower())):
            yield Problem(
                "E004", f"FLU[{key!r}] cannot be used: {why}.", "Give a path such as 'shop.events.on_failure'."
            )


def check_django() -> Iterator[Problem]:
    if django.VERSION[:2] > TESTED_DJANGO:
        tested = ".".join(map(str, TESTED_DJANGO))
        yield Problem(
            "W009",
            f"Capture wraps private methods of Django, and is tested up to {tested}. This is {django.get_version()}.",
            "Upgrade flu_django. Or test that your writes make their events, and silence this warning.",
        )


def has_middleware() -> bool:
    return _count_middleware() > 0


def _count_middleware() -> int:
    return sum(path.endswith(".FluMiddleware") for path in settings.MIDDLEWARE or ())


def check_middleware() -> Iterator[Problem]:
    flu = get_settings()
    if (flu.track_requests or flu.request_metadata) and not has_middleware():
        yield Problem(
            "W001",
            "TRACK_REQUESTS and REQUEST_METADATA do nothing without the middleware.",
            f"Add {MIDDLEWARE!r} to MIDDLEWARE.",
        )
    if _count_middleware() > 1:
        yield Problem(
            "W011",
            "FluMiddleware is in MIDDLEWARE more than once, so TRACK_REQUESTS reports each request several times.",
            "Keep only the first of those entries.",
        )


def check_queues() -> Iterator[Problem]:
    for name in get_settings().queues:
        if subscriptions.registry and name not in subscriptions.registry:
            message = f"FLU['QUEUES'] names {name!r}, which no handler subscribes to."
            yield Problem("W004", message, suggest(name, subscriptions.registry))
    for subscription in itertools.chain(*subscriptions.registry.values()):
        for status in (subscription.statuses or set()) - set(STATUSES):
            message = f"{subscription.id} asks for the status {status!r}, which no event of ours has."
            yield Problem("W005", message, suggest(status, STATUSES))


def check_entities() -> Iterator[Problem]:
    """Only a name that is one of ours in another spelling: any other may be another service's."""
    known = {entity.name for entity in tracked_entities()}
    for subscription in itertools.chain(*subscriptions.registry.values()):
        parts = (name.partition(" ") for name in subscription.names or ())
        for entity in sorted({entity for action, _, entity in parts if action in ACTIONS} - known):
            if snake_case(entity) in known:
                message = f"{subscription.id} asks for the entity {entity!r}, which no event of ours has."
                yield Problem("W010", message, f"Did you mean {snake_case(entity)!r}?")


def event_databases() -> set[str]:
    """Those that events are written on, and that need an outbox."""
    return {DEFAULT_DB_ALIAS, *map(router.db_for_write, filter(entity_of, apps.get_models()))}


def check_databases() -> Iterator[Problem]:
    for alias in sorted(event_databases()):
        connection = connections[alias]
        if not _admits_outbox(alias):
            yield Problem(
                "E008",
                f"Events are written on database {alias!r}, but a router keeps the outbox table out of it.",
                f"Let allow_migrate() admit the app 'flu_django' there, and run: migrate --database {alias}",
            )
        mode = connection.settings_dict["OPTIONS"].get("transaction_mode") or ""
        if connection.vendor == "sqlite" and mode.upper() == "DEFERRED":
            yield Problem(
                "W002",
                f"On SQLite, the sender's writes can fail a DEFERRED transaction of database {alias!r} "
                "with 'database is locked'.",
                f"Remove 'transaction_mode' from DATABASES[{alias!r}]['OPTIONS'], or set it to 'IMMEDIATE'.",
            )


def _admits_outbox(alias: str) -> bool:
    with public_schema():
        return router.allow_migrate_model(alias, OutboxEvent)
