"""Turns the outbox's ids into sequences that never fall.

A sequence is a row's id plus an offset, so a repeat has the same one at no cost. `TRUNCATE` and `sqlsequencereset` make
ids start again. That shows as a new row with an old id, and the offset then rises to the highest sequence so far.
"""

import logging
from collections.abc import Sequence
from functools import cache

from django.db import connections
from django.db.models import F, Max, Subquery
from django.db.models.sql import Query

from flu_django.db.tables import own_rows
from flu_django.models.clock import UtcNow
from flu_django.models.outbox import HighestSequence, OutboxEvent

logger = logging.getLogger("flu_django")


class Sequences:
    """One outbox's. Any number of these may be at work on it."""

    def __init__(self, database: str) -> None:
        self._database = database
        # The highest sequence and the offset, as this one last left them.
        self._known: tuple[int, int] | None = None

    def reserve(self, ids: Sequence[int]) -> int | None:
        """Note that these rows are about to be sent or recorded, and return their offset.

        None if another sender, or an operator, has been at work since the ids were read.
        """
        if (known := self._known) and min(ids) > known[0] - known[1] and self._raise(*known, max(ids), known[1]):
            return known[1]
        database, self._known = self._database, None
        records, rows = own_rows(HighestSequence, database), own_rows(OutboxEvent, database)
        # After `manage.py flush` there is none. It is read again, since another sender may have made and raised one.
        while (highest := records.order_by("sequence").last()) is None:
            records.bulk_create([HighestSequence(sequence=0, offset=0, reached_at=UtcNow())], ignore_conflicts=True)
        offset = highest.offset
        # An old id is also that of a repeat, or of a transaction that commits late. But those rows are old too.
        if min(ids) <= (last_id := highest.sequence - offset):
            old_ids = rows.filter(id__gte=min(ids), id__lte=min(last_id, max(ids)))
            if old_ids.filter(created_at__gt=_reached_at(database, highest)).exists():
                _keep_earlier_sequences(database, highest)
                offset = highest.sequence
                logger.warning("The outbox of %r has had its ids reset. Sequences go on from %d.", database, offset)
        if max(ids) + offset <= highest.sequence:
            return offset
        return offset if self._raise(highest.sequence, highest.offset, max(ids), offset) else None

    def _raise(self, sequence: int, offset: int, last_id: int, new_offset: int) -> bool:
        """Unless the record has changed, or the row is gone. It is SQL, since each lone event waits for it."""
        with connections[self._database].cursor() as cursor:
            cursor.execute(_raise_sql(self._database), [last_id + new_offset, new_offset, sequence, offset, last_id])
            self._known = (last_id + new_offset, new_offset) if cursor.rowcount else None
        return self._known is not None


@cache
def _raise_sql(database: str) -> str:
    quote = connections[database].ops.quote_name
    records, rows = (quote(model._meta.db_table) for model in (HighestSequence, OutboxEvent))
    sequence, offset = quote("sequence"), quote("offset")
    now, _ = Query(None).get_compiler(database).compile(UtcNow())
    return (
        f"UPDATE {records} SET {sequence} = %s, {offset} = %s, reached_at = {now}"
        f" WHERE {sequence} = %s AND {offset} = %s AND EXISTS (SELECT 1 FROM {rows} WHERE id = %s)"
    )


def offset_of(database: str) -> int:
    """What is added to the id of a row that waits, to give its sequence."""
    return int(own_rows(HighestSequence, database).aggregate(offset=Max("offset", default=0))["offset"])


def skip(database: str, count: int) -> None:
    """Leave out so many sequences. A sender that is at work finds the record changed, and reads it again."""
    own_rows(HighestSequence, database).update(sequence=F("sequence") + count, offset=F("offset") + count)


def _reached_at(database: str, highest: HighestSequence) -> Subquery:
    """Not through Python: without USE_TZ it would be a local time, and one hour of those comes twice a year."""
    return Subquery(own_rows(HighestSequence, database).filter(sequence=highest.sequence).values("reached_at"))


def _keep_earlier_sequences(database: str, highest: HighestSequence) -> None:
    """Rows from before the reset may have been sent once, and a repeat must have the same bytes."""
    rows = own_rows(OutboxEvent, database)
    earlier = rows.filter(id__lte=highest.sequence - highest.offset, created_at__lte=_reached_at(database, highest))
    for row_id, notes in earlier.values_list("id", "notes"):
        rows.filter(id=row_id).update(notes={"sequence": row_id + highest.offset, **(notes or {})})
