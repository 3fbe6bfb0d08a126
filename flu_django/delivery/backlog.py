"""Which databases have an outbox, and what waits in each."""

from dataclasses import dataclass

from django.db import connections, router
from django.db.models import Max

from flu_django.db.tables import has_table, own_rows
from flu_django.delivery import origins
from flu_django.models.clock import age_of
from flu_django.models.outbox import OutboxEvent

COUNTED_UP_TO = 10_000


@dataclass(frozen=True)
class Backlog:
    database: str
    events: int
    # False past COUNTED_UP_TO, where `events` is an upper bound taken from the ids.
    exact: bool
    # In seconds, on the database's clock. None while nothing waits.
    oldest_age: float | None
    # What the oldest waits for, and the destination that it was written for, if any.
    oldest_state: int = OutboxEvent.State.WAITING
    oldest_destination: str = ""


def outbox_databases() -> list[str]:
    """The aliases that may have an outbox: a router admits it, and they are not declared a replica. No query."""
    return [
        alias
        for alias, database in connections.settings.items()
        if database["ENGINE"] != "django.db.backends.dummy"
        and not database["TEST"]["MIRROR"]
        and router.allow_migrate_model(alias, OutboxEvent)
    ]


def migrated_outboxes() -> list[str]:
    return [alias for alias in outbox_databases() if has_table(OutboxEvent, alias)]


def read_backlog(database: str) -> Backlog | None:
    """At the same cost however many events wait. None if there is no such table; raises if the database is down."""
    if not has_table(OutboxEvent, database):
        return None
    rows = own_rows(OutboxEvent, database).order_by("id")
    if (oldest := rows.values_list(age_of("created_at"), "state", "origin").first()) is None:
        return Backlog(database, 0, True, None)
    about_oldest = max(0.0, oldest[0].total_seconds()), oldest[1], oldest[2][: origins.DESTINATION]
    if (first_uncounted := rows.values_list("id", flat=True)[COUNTED_UP_TO:].first()) is None:
        return Backlog(database, rows.values("id")[:COUNTED_UP_TO].count(), True, *about_oldest)
    last = rows.aggregate(last=Max("id", default=first_uncounted))["last"]
    return Backlog(database, COUNTED_UP_TO + 1 + last - first_uncounted, False, *about_oldest)
