"""Turns the outbox's ids into sequences that never fall.

A sequence is a row's id plus an offset, so a repeat has the same one at no cost. `TRUNCATE` and `sqlsequencereset` make
ids start again. That shows as a new row with an old id, and the offset then rises to the highest sequence so far.
"""

import logging
from collections.abc import Sequence

from django.db.models import Exists, F, Subquery

from flu_django.db.tables import own_rows
from flu_django.models.clock import UtcNow
from flu_django.models.outbox import HighestSequence, OutboxEvent

logger = logging.getLogger("flu_django")


def reserve(database: str, ids: Sequence[int]) -> int | None:
    """Note that these rows are about to be sent, and return their offset.

    None if another relay, or an operator, has been at work since the ids were read.
    """
    records, rows = own_rows(HighestSequence, database), own_rows(OutboxEvent, database)
    if (highest := records.order_by("sequence").last()) is None:  # After `manage.py flush`.
        highest = HighestSequence(sequence=0, offset=0, reached_at=UtcNow())
        records.bulk_create([highest], ignore_conflicts=True)
    offset = highest.offset
    # An old id is also that of a repeat, or of a transaction that commits late. But those rows are old too.
    old_ids = rows.filter(id__gte=min(ids), id__lte=(last_id := highest.sequence - offset))
    if min(ids) <= last_id and old_ids.filter(id__lte=max(ids), created_at__gt=_reached_at(database, highest)).exists():
        _keep_earlier_sequences(database, highest)
        offset = highest.sequence
        logger.warning("The outbox of %r has had its ids reset. Sequences go on from %d.", database, offset)
    if max(ids) + offset <= highest.sequence:
        return offset
    unchanged = records.filter(Exists(rows.filter(id=max(ids))), sequence=highest.sequence)
    return offset if unchanged.update(sequence=max(ids) + offset, offset=offset, reached_at=UtcNow()) else None


def skip(database: str, count: int) -> None:
    """Leave out so many sequences. A relay that is at work finds the record changed, and reads it again."""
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
