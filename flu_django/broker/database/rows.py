"""The queued rows of the queue table. Their queries are SQL, because the ORM would take longer than the database.

Each write is a single statement, so a process that freezes holds no lock.
"""

import json
import time
from collections.abc import Collection, Mapping, Sequence
from functools import cache
from typing import Any, NamedTuple

from django.db import connections, router
from django.db.models import QuerySet
from django.utils import timezone

from flu_django.broker.protocol import own_headers
from flu_django.db.floor import floor_of
from flu_django.db.inserts import insert_bodies
from flu_django.db.raw import raw_query
from flu_django.db.tables import by_id, chunks, delete_by_id, own_rows_of
from flu_django.events import wire
from flu_django.events.event import key_of_event
from flu_django.events.ids import new_id
from flu_django.events.message import Message
from flu_django.models.consumers import digest
from flu_django.models.deferred import QUEUED, DeferredEvent, queued_lane
from flu_django.models.failures import stored_key

_OF_QUEUE = ("digest", "key_digest", "queue", "lane")
_FIXED = {"queue_digest": "", "reason": QUEUED, "handler": "", "holder": "", "error": "", "attempts": 0}
_OF_MESSAGE = ("event_id", "name", "key", "published", "routing_key", "progress", "body")
_COLUMNS = (*_OF_QUEUE, *_FIXED, "deferred_at", *_OF_MESSAGE)


class QueuedRow(NamedTuple):
    id: int
    digest: str
    routing_key: str
    # In JSON. It has the message's headers, if there are any.
    progress: str
    body: bytes


def queue_database() -> str:
    return router.db_for_write(DeferredEvent)


def insert(targets: Mapping[Message, Sequence[str]]) -> None:
    """Add each message to the end of its queues. A repeat gets a row too, or its key could end on an older event."""
    connection, lane_of = connections[queue_database()], cache(queued_lane)
    fixed = (*_FIXED.values(), connection.ops.adapt_datetimefield_value(timezone.now()))
    rows = []
    for message, queues in targets.items():
        if queues:
            key, values = _describe(message)
            for queue in queues:
                rows.append((new_id().replace("-", ""), digest(queue, key), queue, lane_of(queue), *fixed, *values))
    if rows:
        insert_bodies(connection, DeferredEvent, _COLUMNS, rows)


def _describe(message: Message) -> tuple[str, tuple[Any, ...]]:
    """Its key, and the values of `_OF_MESSAGE`."""
    headers = own_headers(message.headers)
    rest = message.routing_key, json.dumps({"headers": headers}) if headers else "", bytes(message.body)
    if (event := wire.decode_or_none(message.body)) is None:
        return "", ("", "", "", time.time(), *rest)
    key = key_of_event(event)
    return key, (event.id, event.name[:255], stored_key(key), event.timestamp.timestamp(), *rest)


def rows_after(last_id: int, limit: int) -> list[tuple[int, str]]:
    """The id and the lane of the next rows. Not of the newest, since InnoDB would walk back over all dead rows."""
    # MySQL would read the whole index of lanes, which has both columns, when it takes the table for empty.
    hint = " FORCE INDEX (PRIMARY)" if connections[queue_database()].vendor == "mysql" else ""
    return _run(f"SELECT id, lane FROM {{table}}{hint} WHERE id > {last_id:d} ORDER BY id LIMIT {limit:d}")


def newest_id() -> int:
    """Quick only if there is a new row."""
    return _run("SELECT MAX(id) FROM {table}")[0][0] or 0


class QueuedRows:
    """Of one queue."""

    def __init__(self, queue: str) -> None:
        self.lane = queued_lane(queue)
        self.floor = floor_of(queue_database(), DeferredEvent)
        self._vendor = connections[queue_database()].vendor

    def rows(self) -> QuerySet[DeferredEvent]:
        return own_rows_of(DeferredEvent.with_queued).filter(lane=self.lane)

    def heads(self, limit: int, *, not_held_by: Collection[str] = ()) -> dict[int, str]:
        """The holder of each of the first rows, by id."""
        if self._vendor == "postgresql":
            # Its planner must not see the lane, or it may walk the primary key, or sort a lane that it takes for short.
            where, order, lanes = "(lane, id) >= ((SELECT %s), {start}) AND lane <= (SELECT %s)", "lane, id", 2
        else:
            where, order, lanes = "lane = %s AND id >= {start}", "id", 1
        where += " AND holder <> %s" * len(not_held_by)

        def read(start: int) -> tuple[int | None, dict[int, str]]:
            source = "{table}"
            if self._vendor == "mysql":  # In the index of lanes, it would go on over the next lane's dead rows.
                source += f" FORCE INDEX ({'PRIMARY' if start else 'flu_deferred_in_lane'})"
            sql = f"SELECT id, holder FROM {source} WHERE {where.format(start=start)} ORDER BY {order} LIMIT {limit:d}"
            found = dict(_run(sql, [*[self.lane] * lanes, *not_held_by]))
            return next(iter(found), None), found

        return self.floor.scan(read)

    def hold(self, ids: Collection[int], holder: str, *, taken_from: Collection[str] | None = None) -> None:
        """With `taken_from`, only the rows that one of those holders has."""
        only = "" if taken_from is None else f" AND holder IN ({', '.join(['%s'] * len(taken_from))})"
        for source, among in self._among(ids):
            _run(f"UPDATE {source} SET holder = %s WHERE {among}{only}", [holder, *(taken_from or ())])

    def read(self, ids: Collection[int], *, held_by: str | None = None) -> list[QueuedRow]:
        """In order."""
        only, params = ("", None) if held_by is None else (" AND holder = %s", [held_by])
        select = "SELECT id, digest, routing_key, progress, body FROM {} WHERE {}"
        found = (row for part in self._among(ids) for row in _run(select.format(*part) + only, params))
        return sorted(QueuedRow._make((*row[:-1], bytes(row[-1]))) for row in found)

    def delete(self, ids: Collection[int]) -> None:
        for part in chunks(sorted(ids)):
            _run(delete_by_id(self._vendor, "{table}", part) + self._still_queued(part))

    def _among(self, ids: Collection[int]) -> list[tuple[str, str]]:
        parts = ((part, *by_id(self._vendor, "{table}", part)) for part in chunks(sorted(ids)))
        return [(source, condition + self._still_queued(part)) for part, source, condition in parts]

    def _still_queued(self, ids: Sequence[int]) -> str:
        """The condition that these rows, in order, have not been deferred since."""
        if self._vendor != "postgresql":  # The reason has no index that a planner could prefer to the key.
            return f" AND reason = '{QUEUED}'"
        # Once its statistics have no living row, it may look for ids in the index of lanes. That must be bounded too.
        return f" AND lane = '{self.lane}' AND id BETWEEN {ids[0]:d} AND {ids[-1]:d}"


def _run(sql: str, params: Sequence[Any] | None = None) -> list[Any]:
    connection = connections[queue_database()]
    return raw_query(
        connection, sql.replace("{table}", connection.ops.quote_name(DeferredEvent._meta.db_table)), params
    )
