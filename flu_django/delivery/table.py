"""A sender's queries. They are SQL, because the ORM takes longer over a thousand ids than the database does."""

import json
import time
from collections import defaultdict
from collections.abc import Mapping, Sequence
from datetime import timedelta
from functools import partial
from typing import Any, NamedTuple

from django.db import connections
from django.db.models import BooleanField, Count, Max, Q, QuerySet
from django.db.models.expressions import RawSQL
from django.db.models.functions import Left
from django.db.models.sql import UpdateQuery

from flu_django.broker.publisher import WINDOW_EVENTS
from flu_django.db.floor import floor_of
from flu_django.db.tables import by_id, delete_by_id, own_rows
from flu_django.delivery import origins
from flu_django.delivery.rows import Row
from flu_django.delivery.sequences import Sequences
from flu_django.models.clock import UtcNow, age_of
from flu_django.models.outbox import OutboxEvent

State = OutboxEvent.State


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
    """No statement here opens a transaction, so a sender that freezes holds no lock.

    With a `destination`, the rows that were written for another are not its to send.
    """

    def __init__(self, database: str, destination: str | None = None) -> None:
        self.database = database
        self.destination = destination
        self._takes_unaddressed = destination is None or origins.takes_unaddressed(destination)
        self.sequences = Sequences(database)
        # What the last look for rows took.
        self.poll_seconds = 0.0
        # Whether the last look met rows that have been put off.
        self.has_put_off = False
        self._last_put_off: int | None = None
        self._floor = floor_of(database, OutboxEvent)
        self._vendor = connections[database].vendor

    def rows(self) -> QuerySet[OutboxEvent]:
        return own_rows(OutboxEvent, self.database)

    def ours(self) -> QuerySet[OutboxEvent]:
        return self._where("1 = 1")

    def waiting(self) -> QuerySet[OutboxEvent]:
        """Those that it has yet to send."""
        return self._where(f"state = {State.WAITING:d}")

    def oldest_age(self) -> float | None:
        """In seconds. None if it has no rows."""
        age = self.ours().order_by("id").values_list(age_of("created_at"), flat=True).first()
        return None if age is None else float(age.total_seconds())

    def last_id(self) -> int:
        return self.rows().aggregate(last=Max("id"))["last"] or 0

    def has_settled(self) -> bool:
        """Whether some rows wait only for the failure callback or the history."""
        return self._where(f"state <> {State.WAITING:d}").exists()

    def abandoned(self) -> list[Head]:
        return heads_of(self._where(f"state = {State.ABANDONED:d}"))

    def unrecorded(self, after: int, last: int) -> list[Head]:
        """Those that the history lacks, and those that can go since it has them."""
        rows = self._where(f"(NOT is_recorded OR state = {State.SETTLED:d})")
        return heads_of(rows.filter(id__gt=after, id__lte=last))

    def overflow(self, limit: int) -> list[Head]:
        """The oldest rows of a thread that has more than `limit` waiting."""
        rows = self.waiting().exclude(origin="").annotate(thread=Left("origin", origins.THREAD))
        crowded = rows.values_list("thread").annotate(count=Count("*")).filter(count__gt=limit).order_by("-count")
        for thread, count in crowded[:1]:
            return heads_of(rows.filter(thread=thread), min(count - limit, WINDOW_EVENTS))
        return []

    def forget(self) -> None:
        """Another sender may have been at work."""
        self._last_put_off, self._floor = None, floor_of(self.database, OutboxEvent)
        self.sequences = Sequences(self.database)

    def heads(self, limit: int) -> list[Head]:
        """The oldest rows that need not wait.

        In one statement, from below every row that is there. A second page could miss a row that commits late, and
        then meet a newer row of the same key.
        """
        return list(map(Head._make, self._floor.scan(partial(self._heads_from, limit))))

    def read(self, ids: Sequence[int]) -> list[Row]:
        columns = 'id, event_id, routing_key, "key", body, attempts, notes, is_recorded'
        source, condition = self._by_id(ids)
        rows = self._run(f"SELECT {columns} FROM {source} WHERE {condition} ORDER BY id")
        return [Row._make((*row[:6], row[6] and json.loads(row[6]), bool(row[7]), False)) for row in rows]

    def delete(self, ids: Sequence[int], only: str = "1 = 1") -> None:
        self._run(delete_by_id(self._vendor, '"table"', ids) + f" AND {only}")

    def delete_settled(self) -> bool:
        """For a sender that keeps no history. Says whether more may be left."""
        if heads := heads_of(self._where(f"state = {State.SETTLED:d}")):
            self.delete([head.id for head in heads])
        return len(heads) == WINDOW_EVENTS

    def set_state(self, ids: Sequence[int], state: int) -> None:
        source, condition = self._by_id(ids)
        self._run(f"UPDATE {source} SET state = {state:d} WHERE {condition}")

    def set_recorded(self, ids: Sequence[int]) -> None:
        """Those that waited only for that are deleted."""
        self.delete(ids, only=f"state = {State.SETTLED:d}")
        source, condition = self._by_id(ids)
        if self._vendor == "postgresql":  # A sender may be writing them in another order, and the two would deadlock.
            condition = f'id IN (SELECT id FROM "table" WHERE {condition} FOR UPDATE SKIP LOCKED)'
        self._run(f"UPDATE {source} SET is_recorded = TRUE WHERE {condition}")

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
            " WHERE outbox.id = built.id AND outbox.event_id = ''",
            [*map(list, zip(*values, strict=True))],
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

    def _where(self, condition: str) -> QuerySet[OutboxEvent]:
        return self.rows().filter(RawSQL(self._condition(condition), [], BooleanField()))

    def _condition(self, condition: str) -> str:
        if self.destination:
            unaddressed = ", ''" if self._takes_unaddressed else ""
            condition += f" AND SUBSTR(origin, 1, {origins.DESTINATION}) IN ('{self.destination}'{unaddressed})"
        # PostgreSQL takes a <> to hold for most rows. It would otherwise sort the whole table for each batch.
        return f"CASE WHEN {condition} THEN 1 ELSE 0 END <> 0"

    def _by_id(self, ids: Sequence[int]) -> tuple[str, str]:
        return by_id(self._vendor, '"table"', ids)

    def _heads_from(self, limit: int, start: int) -> tuple[int | None, list[Any]]:
        columns = 'id, "key", size, retry_at IS NOT NULL'
        started, condition = time.monotonic(), f"id >= {start:d} AND {self._condition(f'state = {State.WAITING:d}')}"
        heads = self._run(f'SELECT {columns} FROM "table" WHERE {condition} ORDER BY id LIMIT {limit:d}')
        lowest = heads[0][0] if heads else None
        self.has_put_off = any(head[-1] for head in heads)
        if self.has_put_off:
            heads = self._heads_past_waiting_keys(limit, start)
        self.poll_seconds = time.monotonic() - started
        return lowest, heads

    def _heads_past_waiting_keys(self, limit: int, start: int) -> list[Any]:
        rows = self.waiting().filter(id__gte=start)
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


def heads_of(rows: QuerySet[OutboxEvent], limit: int = WINDOW_EVENTS) -> list[Head]:
    found = rows.order_by("id").values_list("id", "size")[:limit]
    return [Head(row_id, None, size, put_off=False) for row_id, size in found]
