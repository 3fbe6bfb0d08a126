"""The start of a lane is found without reading the lane."""

import pytest
from django.db import transaction

from flu_django.consumers.queue.table import DeferredTable
from flu_django.models.deferred import DeferredEvent

LENGTH = 3000


def rows_read(connection):
    """By this session so far. PostgreSQL must be in a transaction."""
    with connection.cursor() as cursor:
        if connection.vendor == "mysql":
            cursor.execute("SHOW SESSION STATUS LIKE 'Handler_read%%'", [])
            return sum(int(count) for _, count in cursor.fetchall())
        cursor.execute(
            "SELECT seq_tup_read + idx_tup_fetch FROM pg_stat_xact_user_tables WHERE relname = %s",
            [DeferredEvent._meta.db_table],
        )
        return cursor.fetchone()[0]


@pytest.mark.parametrize("kind", ["postgresql", "mariadb"])
def test_page_of_a_long_lane_takes_few_rows_whatever_the_statistics_say(use_database, configure, kind):
    connection = use_database(kind)
    configure(QUEUES={"work": {"concurrency": 2}})
    DeferredEvent.with_queued.bulk_create(
        (
            DeferredEvent(digest=f"{lane}{number}", lane=lane, body=b"x" * 400, published=0)
            for lane in "bca"
            for number in range(LENGTH)
        ),
        batch_size=500,
    )
    first = DeferredEvent.with_queued.filter(lane="c").order_by("pk").first().pk
    for is_analyzed in (False, True):
        if is_analyzed:
            connection.cursor().execute(f"ANALYZE {'TABLE' * (kind == 'mariadb')} {DeferredEvent._meta.db_table}")
        with transaction.atomic(connection.alias):
            before = rows_read(connection)
            pages = DeferredTable("work").first_entries(["bb", "c", "d"], 64)
            assert rows_read(connection) - before < LENGTH / 3
        assert {lane: [entry.id for entry in page] for lane, page in pages.items()} == {
            "c": [*range(first, first + 64)]
        }
