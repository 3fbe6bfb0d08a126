"""Writing the history's rows."""

import logging
from collections.abc import Iterable, Sequence
from datetime import datetime
from typing import NamedTuple

from django.conf import settings
from django.db import DataError, connections, router
from django.db.models import Max

from flu_django.db import packets
from flu_django.db.errors import first_line
from flu_django.db.inserts import copy_if_all_new, insert_bodies
from flu_django.db.tables import chunks, own_rows
from flu_django.events import wire
from flu_django.events.message import Message
from flu_django.exceptions import InvalidEventError
from flu_django.models.failures import stored_key
from flu_django.models.history import RecordedEvent, as_stored

logger = logging.getLogger("flu_django")

_KEYS_TOGETHER = 900  # Within SQLite's 999 parameters.


class _Row(NamedTuple):
    event_id: str
    name: str
    emitter: str
    key: str
    request_id: str
    causation_id: str
    sequence: int | None
    occurred_at: datetime
    body: bytes


def worth_keeping(messages: Iterable[Message]) -> list[Message]:
    """All but exports, which tell of no change."""
    return [message for message in messages if not message.routing_key.startswith("replayed.")]


def store(bodies: Sequence[bytes]) -> None:
    """Add those that the history lacks. Raises over the database; an event that it can never hold is logged."""
    rows, is_naive = [], not settings.USE_TZ
    for body in bodies:
        try:
            event_id, name, emitter, key, request_id, cause, sequence, timestamp = wire.identify(body)
        except InvalidEventError as error:
            logger.error("A message is missing from the history. %s", error)
        else:
            ids = stored_key(key), stored_key(request_id), stored_key(cause)
            occurred_at = as_stored(timestamp) if is_naive else timestamp
            rows.append(_Row(event_id, name, emitter, *ids, sequence, occurred_at, body))
    if rows:
        _insert(_in_order_of_sequence(rows))


def _in_order_of_sequence(rows: list[_Row]) -> list[_Row]:
    """The history is read in the order of time, which a host with a slow clock must not turn round for any key."""
    latest = _latest_by_key([row for row in rows if row.key and row.sequence])
    for place, row in enumerate(rows):
        if row.key and row.sequence:
            sequence, occurred_at = latest.get(row.key, (0, row.occurred_at))
            if row.sequence > sequence:  # Otherwise it is a late retry, which belongs where it happened.
                if row.occurred_at < occurred_at:
                    row = rows[place] = row._replace(occurred_at=occurred_at)
                latest[row.key] = row.sequence or 0, row.occurred_at
    return rows


def _latest_by_key(rows: list[_Row]) -> dict[str, tuple[int, datetime]]:
    """Only for keys with a row that is older than the newest in the table, which nearly none are."""
    table = own_rows(RecordedEvent)
    if not rows or (newest := table.aggregate(newest=Max("occurred_at"))["newest"]) is None:
        return {}
    older = [row for row in rows if row.occurred_at < newest]
    latest: dict[str, tuple[int, datetime]] = {}
    for part in chunks(older, _KEYS_TOGETHER):
        later = table.filter(key__in={row.key for row in part}, occurred_at__gt=min(row.occurred_at for row in part))
        maxima = later.exclude(sequence=None).values_list("key").annotate(Max("sequence"), Max("occurred_at"))
        latest |= {key: (sequence, occurred_at) for key, sequence, occurred_at in maxima}
    return latest


def _insert(rows: list[_Row]) -> None:
    connection = connections[router.db_for_write(RecordedEvent)]
    adapt = connection.ops.adapt_datetimefield_value
    try:
        if not packets.can_hold(connection, size := max(len(row.body) for row in rows)):
            raise DataError(f"It takes {size:,} bytes, which is more than the database stores in one value.")
        if not copy_if_all_new(connection, RecordedEvent, _Row._fields, rows):
            values = [(*row[:-2], adapt(row.occurred_at), row.body) for row in rows]
            insert_bodies(connection, RecordedEvent, _Row._fields, values)
    except DataError as error:
        if half := len(rows) // 2:  # One event must not cost the others, nor be tried for ever.
            _insert(rows[:half])
            _insert(rows[half:])
        else:
            extra = {"event_id": rows[0].event_id}
            logger.error("Event %s is missing from the history. %s", rows[0].event_id, first_line(error), extra=extra)
