"""Where a poll of the outbox may start on PostgreSQL, so that it does not walk the rows that were deleted before.

While any old transaction is open, PostgreSQL keeps every deleted row, and a poll from the start reads them all. A plain
cursor would miss a transaction that commits late. But whoever inserts a row locks the table before taking an id. So
below the last id that was handed out, only the transactions that hold this lock can still add rows. They are
remembered, and when one ends, the next poll goes back to where its rows may be.
"""

import time
from collections.abc import Callable
from typing import Any, TypeVar

from django.db import ProgrammingError, connections

from flu_django.db.raw import raw_query
from flu_django.models.outbox import OutboxEvent

Found = TypeVar("Found")

# The lock table is read once for this many ids, which is how many deleted rows a poll may still walk.
_STEP = 1000
# Each poll starts this far below the floor. A row there shows that the ids were reset and have come round again.
_MARGIN = 100
_CHECK_SECONDS = 1.0
# A poll from the very start takes this share of the time at most. It finds a row that was inserted with an old id.
_SWEEP_SHARE = 0.01

_WRITERS = """
WITH locks AS MATERIALIZED (SELECT * FROM pg_locks)
SELECT own.transactionid::text::bigint FROM locks AS writing
LEFT JOIN locks AS own ON own.virtualtransaction = writing.virtualtransaction
    AND own.locktype = 'transactionid' AND own.mode = 'ExclusiveLock'
WHERE writing.relation = %s::regclass AND writing.mode NOT IN ('AccessShareLock', 'ShareUpdateExclusiveLock')
    AND writing.database = (SELECT oid FROM pg_database WHERE datname = current_database())
"""
_STATE = """
SELECT pg_current_snapshot()::text, coalesce(pg_sequence_last_value(ids), 0), pg_relation_filenode(ids)
FROM CAST(pg_get_serial_sequence(%s, 'id') AS regclass) AS ids
"""


class Floor:
    """On another database, or for a role that may not read the ids' sequence, every poll starts at 0."""

    def __init__(self, database: str) -> None:
        self._database = database
        self._is_usable = connections[database].vendor == "postgresql"
        self._floor = 0
        # Rows below this id are visible or gone for good, except those of `_writers`.
        self._ceiling = 0
        # The lowest id that each open transaction may have, by its transaction id.
        self._writers: dict[int, int] = {}
        self._last_id = 0
        self._era: object = None
        self._check_at = self._sweep_at = float("-inf")

    def scan(self, read: Callable[[int], tuple[int | None, Found]]) -> Found:
        """`read` takes the id to start at. It returns the lowest id that it met, and its result."""
        while True:
            started = time.monotonic()
            start = self._floor if started < self._sweep_at else 0
            lowest, found = read(max(start - _MARGIN, 0))
            if not start:
                self._sweep_at = started + max(_CHECK_SECONDS, (time.monotonic() - started) / _SWEEP_SHARE)
            try:
                if not self._is_usable or self._move(start, lowest):
                    return found
            except ProgrammingError:
                self._is_usable, self._floor = False, 0

    def _move(self, start: int, lowest: int | None) -> bool:
        """After a scan. False if it may have passed over a committed row, and must be made again."""
        expected, self._floor = self._floor, self._ceiling if lowest is None else min(lowest, self._ceiling)
        if lowest is None and not self._writers and time.monotonic() < self._check_at:
            return True
        ((snapshot, last_id, file),) = self._ask(_STATE)
        self._check_at = time.monotonic() + _CHECK_SECONDS
        # Whoever is still open now was open during the scan too, so the scan could not have seen its rows.
        ended = [self._writers.pop(writer) for writer in list(self._writers) if not _is_open(writer, snapshot)]
        # Ids may start again lower after a TRUNCATE, which gives the sequence a new file, and after a crash.
        era = file, connections[self._database].connection
        if last_id < self._last_id or era != self._era or (lowest is not None and lowest < min([expected, *ended])):
            self._ceiling, self._floor, self._writers = 0, 0, {}
        self._last_id, self._era = last_id, era
        self._floor = min([self._floor, *ended])
        if start > min([self._ceiling, *ended]):
            return False
        if last_id >= self._ceiling + _STEP:
            self._raise_ceiling(last_id + 1)
        return True

    def _raise_ceiling(self, ceiling: int) -> None:
        writers = [writer for (writer,) in self._ask(_WRITERS)]
        if None not in writers:  # One that has no transaction id yet could not be followed.
            self._writers = dict.fromkeys(writers, self._ceiling) | self._writers
            self._ceiling = ceiling

    def _ask(self, sql: str) -> list[Any]:
        connection = connections[self._database]
        return raw_query(connection, sql, [connection.ops.quote_name(OutboxEvent._meta.db_table)])


def _is_open(writer: int, snapshot: str) -> bool:
    """A snapshot lists the open transactions below its upper bound. Locks give only the low 32 bits of an id."""
    _, upper, listed = snapshot.split(":")
    is_newer = (writer - int(upper)) % 2**32 < 2**31
    return is_newer or any(int(each) % 2**32 == writer for each in listed.split(",") if each)
