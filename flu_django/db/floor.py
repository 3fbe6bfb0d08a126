"""Where a poll of a table may start, so that it does not walk the rows that were deleted before.

While any old transaction is open, PostgreSQL and InnoDB keep every deleted row, and a poll from the start reads them
all. A plain cursor would miss a transaction that commits late, so each database needs its own way to learn of those.
"""

import re
import time
from collections import deque
from collections.abc import Callable
from typing import Any, TypeVar

from django.db import ProgrammingError, connections
from django.db.models import Model

from flu_django.db.raw import raw_query
from flu_django.db.transactions import in_transaction

Found = TypeVar("Found")
# A poll. It takes the id to start at, and returns the lowest id that its first statement met, and its result.
Read = Callable[[int], tuple[int | None, Found]]

# The lock table is read once for this many ids, which is how many deleted rows a poll may still walk.
_STEP = 1000
# Each poll starts this far below the floor. A row there shows that the ids were reset and have come round again.
_MARGIN = 100
_CHECK_SECONDS = 1.0
# A poll from the very start takes this share of the time at most. It finds a row that was inserted with an old id.
_SWEEP_SHARE = 0.01
# On InnoDB: a slow poll, how often the floor is raised, and the longest that a row takes from its id to its page.
_SLOW_SECONDS, _RAISE_SECONDS, _WRITING_SECONDS = 0.01, 0.1, 2.0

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
    """Every poll starts at 0, which suits SQLite. A poll's conditions must be the same each time."""

    def __init__(self, database: str, model: type[Model]) -> None:
        self._database = database
        self._table = connections[database].ops.quote_name(model._meta.db_table)
        self.id = 0
        self._check_at = self._sweep_at = float("-inf")
        self._sweep_seconds = 0.0

    def scan(self, read: Read[Found]) -> Found:
        return read(0)[1]

    def lower(self, row_id: int) -> None:
        """A row that polls have passed meets their conditions again."""
        self.id = min(self.id, row_id)

    def _read(self, read: Read[Found]) -> tuple[int, int | None, Found]:
        """From the floor, or now and then from the very start. Also returns which of the two it was."""
        started = time.monotonic()
        start = self.id if started < self._sweep_at else 0
        lowest, found = read(max(start - _MARGIN, 0))
        if not start:
            self._sweep_seconds = time.monotonic() - started
            self._sweep_at = started + max(_CHECK_SECONDS, self._sweep_seconds / _SWEEP_SHARE)
        return start, lowest, found


def floor_of(database: str, model: type[Model]) -> Floor:
    kinds: dict[str, type[Floor]] = {"postgresql": _PostgresFloor, "mysql": _InnoDBFloor}
    return kinds.get(connections[database].vendor, Floor)(database, model)


class _InnoDBFloor(Floor):
    """InnoDB shows uncommitted rows to a reader who asks for them.

    It cannot show a row between taking its id and being written, which is a matter of microseconds. So the floor stays
    below the ids of the last seconds, and is used only while polls from the start are slow.
    """

    def __init__(self, database: str, model: type[Model]) -> None:
        super().__init__(database, model)
        # The table's next id, and when that was read. Oldest first.
        self._next_ids: deque[tuple[int, float]] = deque()

    def scan(self, read: Read[Found]) -> Found:
        if self._sweep_seconds < _SLOW_SECONDS:
            self.id = 0
        elif time.monotonic() >= self._check_at and not in_transaction(connections[self._database]):
            self._raise(read)
        _, lowest, found = self._read(read)
        self.lower(self.id if lowest is None else lowest)
        return found

    def _raise(self, read: Read[Found]) -> None:
        connection, samples = connections[self._database], self._next_ids
        ((_, definition),) = raw_query(connection, f"SHOW CREATE TABLE {self._table}")  # MySQL caches its catalog.
        next_id = int(found[1]) if (found := re.search(r" AUTO_INCREMENT=(\d+)", definition)) else 0
        if samples and next_id < samples[-1][0]:  # The ids have started again.
            self.id = 0
            samples.clear()
        samples.append((next_id, now := time.monotonic()))
        self._check_at = now + _RAISE_SECONDS
        while len(samples) > 1 and samples[1][1] <= now - _WRITING_SECONDS:
            samples.popleft()
        if (ceiling := samples[0][0]) >= self.id + _MARGIN and samples[0][1] <= now - _WRITING_SECONDS:
            raw_query(connection, "SET TRANSACTION ISOLATION LEVEL READ UNCOMMITTED")  # For the next statement.
            lowest, _ = read(self.id)
            self.id = ceiling if lowest is None else min(lowest, ceiling)


class _PostgresFloor(Floor):
    """Whoever inserts a row locks the table before taking an id.

    So below the last id that was handed out, only the transactions that hold this lock can still add rows. They are
    remembered, and when one ends, the next poll goes back to where its rows may be. For a role that may not read the
    ids' sequence, every poll starts at 0.
    """

    def __init__(self, database: str, model: type[Model]) -> None:
        super().__init__(database, model)
        self._is_usable = True
        # Rows below this id are visible or gone for good, except those of `_writers`.
        self._ceiling = 0
        # The lowest id that each open transaction may have, by its transaction id.
        self._writers: dict[int, int] = {}
        self._last_id = 0
        self._era: object = None

    def scan(self, read: Read[Found]) -> Found:
        while True:
            start, lowest, found = self._read(read)
            try:
                if not self._is_usable or self._move(start, lowest):
                    return found
            except ProgrammingError:
                self._is_usable, self.id = False, 0

    def _move(self, start: int, lowest: int | None) -> bool:
        """After a scan. False if it may have passed over a committed row, and must be made again."""
        expected, self.id = self.id, self._ceiling if lowest is None else min(lowest, self._ceiling)
        if lowest is None and not self._writers and time.monotonic() < self._check_at:
            return True
        ((snapshot, last_id, file),) = self._ask(_STATE)
        self._check_at = time.monotonic() + _CHECK_SECONDS
        # Whoever is still open now was open during the scan too, so the scan could not have seen its rows.
        ended = [self._writers.pop(writer) for writer in list(self._writers) if not _is_open(writer, snapshot)]
        # Ids may start again lower after a TRUNCATE, which gives the sequence a new file, and after a crash.
        era = file, connections[self._database].connection
        if last_id < self._last_id or era != self._era or (lowest is not None and lowest < min([expected, *ended])):
            self._ceiling, self.id, self._writers = 0, 0, {}
        self._last_id, self._era = last_id, era
        self.id = min([self.id, *ended])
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
        return raw_query(connections[self._database], sql, [self._table])


def _is_open(writer: int, snapshot: str) -> bool:
    """A snapshot lists the open transactions below its upper bound. Locks give only the low 32 bits of an id."""
    _, upper, listed = snapshot.split(":")
    is_newer = (writer - int(upper)) % 2**32 < 2**31
    return is_newer or any(int(each) % 2**32 == writer for each in listed.split(",") if each)
