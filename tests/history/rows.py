"""Recorded events, and the ways in which their table can fail."""

import contextlib
import time
from datetime import timedelta

from flu_django.delivery.recording import history
from flu_django.events import wire
from flu_django.events.ids import new_id
from flu_django.models import RecordedEvent

TABLE = RecordedEvent._meta.db_table


def body(name="invoice sent", key=None, data=None, *, age=timedelta(), emitter="shop", sequence=None, **context):
    written = new_id(), int((time.time() - age.total_seconds()) * 1e6)
    kind = "entity_change" if "entityName" in (data or {}) else "manual"
    encoded = wire.encode(name, kind, emitter, data or {}, context, key=key, written=written).body
    return wire.with_sequence(encoded, sequence) if sequence else encoded


def recorded(*arguments, **options):
    history.store([made := body(*arguments, **options)])
    return RecordedEvent.objects.get(event_id=wire.decode(made).id)


def ids():
    return list(RecordedEvent.objects.order_by("occurred_at", "id").values_list("event_id", flat=True))


@contextlib.contextmanager
def locked(connection, name=TABLE):
    """Every statement on the table hangs, as during VACUUM FULL."""
    with contextlib.closing(connection.copy()) as other, other.cursor() as cursor:
        if connection.vendor == "postgresql":
            cursor.execute("BEGIN")
        cursor.execute(f"LOCK TABLE {name}" + (" WRITE" if connection.vendor == "mysql" else ""))
        yield


@contextlib.contextmanager
def missing(connection, *tables):
    names = tables or [TABLE]
    with connection.cursor() as cursor:
        for name in names:
            cursor.execute(f"ALTER TABLE {name} RENAME TO {name}_away")
    try:
        yield
    finally:
        with connection.cursor() as cursor:
            for name in names:
                cursor.execute(f"ALTER TABLE {name}_away RENAME TO {name}")


def sessions(connection, condition):
    with connection.cursor() as cursor:
        cursor.execute(f"SELECT count(*) FROM pg_stat_activity WHERE datname = current_database() AND {condition}")
        return cursor.fetchone()[0]
