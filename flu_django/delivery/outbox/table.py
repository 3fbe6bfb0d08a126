"""The relay's queries. They are SQL, because the ORM takes longer over a thousand ids than the database does."""

import json
import time
from collections import defaultdict
from collections.abc import Mapping, Sequence
from datetime import timedelta
from functools import partial
from typing import Any, NamedTuple

from django.db import connections
from django.db.models import Max, Q, QuerySet
from django.db.models.sql import UpdateQuery

from flu_django.db.tables import own_rows
from flu_django.delivery.outbox.floor import Floor
from flu_django.delivery.outbox.rows import UNBUILT, Row
from flu_django.models.clock import UtcNow
from flu_django.models.outbox import OutboxEvent


class Head(NamedTuple):
    """What decides whether a row goes into a batch, without the cost of its body."""

    id: int
    key: str | None
    size: int
    put_off: bool


class Delay(NamedTuple):
    seconds: float
    attempts: int
    # As JSON, so that rows with one fate can be grouped. None keeps the notes, which may have gained a sequence.
    notes: str | None


class OutboxTable:
    """No statement here opens a transaction, so a relay that freezes holds no lock."""

    def __init__(self, database: str) -> None:
        self.database = database
        # What the last look past waiting rows took.
        self.poll_seconds = 0.0
        # Whether the last look met rows that have been put off.
        self.has_put_off = False
        self._last_put_off: int | None = None
        self._floor = Floor(database)
        self._vendor = connections[database].vendor

    def rows(self) -> QuerySet[OutboxEvent]:
        return own_rows(OutboxEvent, self.database)

    def forget(self) -> None:
        """Another relay may have been at work."""
        self._last_put_off, self._floor = None, Floor(self.database)

    def heads(self, limit: int) -> list[Head]:
        """The oldest rows that need not wait.

        In one statement, from below every row that is there. A second page could miss a row that commits late, and
        then meet a newer row of the same key.
        """
        return list(map(Head._make, self._floor.scan(partial(self._heads_from, limit))))

    def read(self, ids: Sequence[int]) -> list[Row]:
        columns = 'id, event_id, routing_key, "key", body, attempts, notes'
        rows = self._run(f'SELECT {columns} FROM "table" WHERE {self._among(ids)} ORDER BY id')
        return [Row._make((*row[:-1], row[-1] and json.loads(row[-1]), False)) for row in rows]

    def delete(self, ids: Sequence[int]) -> None:
        source, condition = self._by_id(ids)
        self._run(f"DELETE {'outbox ' if self._vendor == 'mysql' else ''}FROM {source} WHERE {condition}")

    def save(self, rows: Sequence[Row]) -> None:
        """Put built events in the place of what triggers wrote, so on PostgreSQL alone."""
        if not rows:
            return
        values = [
            (row.id, row.event_id, row.routing_key, row.key, row.body, row.notes and json.dumps(row.notes))
            for row in rows
        ]
        self._run(
            'UPDATE "table" AS outbox SET (event_id, routing_key, "key", body, size, notes) ='
            ' (built.event_id, built.routing_key, built."key", built.body, length(built.body), built.notes::jsonb)'
            " FROM unnest(%s::bigint[], %s::text[], %s::text[], %s::text[], %s::bytea[], %s::text[])"
            ' AS built(id, event_id, routing_key, "key", body, notes)'
            " WHERE outbox.id = built.id AND outbox.notes->>'reason' = %s",
            [*map(list, zip(*values, strict=True)), UNBUILT],
        )

    def put_off(self, delays: Mapping[int, Delay]) -> None:
        """Have rows wait, and with them the other rows of their keys."""
        groups = defaultdict(list)
        for row_id, delay in delays.items():
            groups[delay].append(row_id)
            if self._last_put_off is not None:
                self._last_put_off = max(self._last_put_off, row_id)
        for (seconds, attempts, notes), ids in groups.items():
            update = UpdateQuery(OutboxEvent)
            retry_at = UtcNow() + timedelta(seconds=seconds)
            update.add_update_values({"retry_at": retry_at, "attempts": attempts})
            if notes:
                update.add_update_values({"notes": json.loads(notes)})
            sql, params = update.get_compiler(self.database).as_sql()
            source, condition = self._by_id(ids)
            self._run(f"UPDATE {source} SET {sql.partition(' SET ')[2]} WHERE {condition}", params)

    def _by_id(self, ids: Sequence[int]) -> tuple[str, str]:
        """The table and the condition of a statement that writes these rows, and waits for no other."""
        if self._vendor != "mysql":
            return '"table"', self._among(ids)
        # Where a list names most of a table, InnoDB scans the table whatever the hints, and waits at each row that is
        # not committed yet. In a join it looks each row up.
        wanted = " UNION ALL ".join(f"SELECT {row_id:d} AS wanted_id" for row_id in ids)
        return f'({wanted}) AS wanted STRAIGHT_JOIN "table" AS outbox FORCE INDEX (PRIMARY)', "id = wanted_id"

    def _among(self, ids: Sequence[int]) -> str:
        listed = ",".join(map(str, ids))
        # PostgreSQL parses one array sooner than a thousand numbers.
        return f"id = ANY('{{{listed}}}')" if self._vendor == "postgresql" else f"id IN ({listed})"

    def _heads_from(self, limit: int, start: int) -> tuple[int | None, list[Any]]:
        columns = 'id, "key", size, retry_at IS NOT NULL'
        heads = self._run(f'SELECT {columns} FROM "table" WHERE id >= {start:d} ORDER BY id LIMIT {limit:d}')
        lowest, started = heads[0][0] if heads else None, time.monotonic()
        self.has_put_off = any(head[-1] for head in heads)
        if self.has_put_off:
            heads = self._heads_past_waiting_keys(limit, start)
        self.poll_seconds = time.monotonic() - started
        return lowest, heads

    def _heads_past_waiting_keys(self, limit: int, start: int) -> list[Any]:
        rows = self.rows().filter(id__gte=start)
        if self._last_put_off is None:  # It bounds the subquery, which would read the whole table for each batch.
            self._last_put_off = rows.filter(retry_at__isnull=False).aggregate(last=Max("id"))["last"] or -1
        waiting_keys = rows.filter(id__lte=self._last_put_off, retry_at__gt=UtcNow(), key__isnull=False).values("key")
        due = rows.filter(Q(retry_at=None) | Q(retry_at__lte=UtcNow()), Q(key=None) | ~Q(key__in=waiting_keys))
        heads = due.order_by("id").annotate(put_off=Q(retry_at__isnull=False))
        return list(heads.values_list("id", "key", "size", "put_off")[:limit])

    def _run(self, sql: str, params: Sequence[Any] | None = None) -> Any:
        connection = connections[self.database]
        quote = connection.ops.quote_name
        sql = sql.replace('"key"', quote("key")).replace('"table"', quote(OutboxEvent._meta.db_table))
        with connection.cursor() as cursor:
            cursor.execute(sql, params)
            return cursor.fetchall() if cursor.description else None
