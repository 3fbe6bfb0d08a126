"""Remembers which handler has handled which event."""

from datetime import datetime, timedelta
from functools import cache

from django.db import connections
from django.db.backends.base.base import BaseDatabaseWrapper
from django.db.models.constants import OnConflict
from django.utils import timezone

from flu_django.conf import get_settings
from flu_django.consumers.subscriptions import Subscription
from flu_django.db.tables import own_rows
from flu_django.models.consumers import HandledEvent, digest

PRUNED_TOGETHER = 900  # Within SQLite's 999 parameters.

_COLUMNS = ("digest", "queue", "handler", "event_id", "handled_at")
_MAX_DAYS = 36_500  # More could reach back past the year 1.


def claim(connection: BaseDatabaseWrapper, subscription: Subscription, event_id: str) -> bool:
    """Add the row to the open transaction, unless it exists. Waits for another transaction that is adding it."""
    names = (subscription.queue, subscription.id, event_id)
    now = connection.ops.adapt_datetimefield_value(timezone.now())
    with connection.cursor() as cursor:
        cursor.execute(_insert_sql(connection.alias), (digest(*names), *names, now))
        return bool(cursor.rowcount)


def horizon() -> datetime:
    """What happened before this is forgotten."""
    return timezone.now() - timedelta(days=min(get_settings().inbox_days, _MAX_DAYS))


def prune(using: str) -> int:
    """Forget one batch of old rows. Returns how many."""
    rows = own_rows(HandledEvent, using)
    if digests := list(rows.filter(handled_at__lt=horizon()).values_list("pk", flat=True)[:PRUNED_TOGETHER]):
        rows.filter(pk__in=digests).delete()
    return len(digests)


@cache
def _insert_sql(alias: str) -> str:
    """The ORM does not tell whether an insert that ignores conflicts has inserted."""
    ops = connections[alias].ops
    return (
        f"{ops.insert_statement(on_conflict=OnConflict.IGNORE)} {ops.quote_name(HandledEvent._meta.db_table)} "
        f"({', '.join(map(ops.quote_name, _COLUMNS))}) VALUES ({', '.join(['%s'] * len(_COLUMNS))}) "
        f"{ops.on_conflict_suffix_sql([], OnConflict.IGNORE, None, None)}"
    )
