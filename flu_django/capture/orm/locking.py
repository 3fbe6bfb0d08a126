"""Finds and locks the rows that an UPDATE or a DELETE is about to change, and waits for no other."""

from collections.abc import Iterator

from flu_django.capture.orm.rows import Lock, Raw, Reader, in_order, locking
from flu_django.capture.orm.spool import Spool
from flu_django.capture.orm.statements import FilteredStatement
from flu_django.capture.orm.tables import Table
from flu_django.db.tables import CHUNK_SIZE


class Matches:
    """The rows that a statement's filter chooses.

    InnoDB locks what it scans, so on MySQL a read must scan the very index that the statement will. Under READ
    COMMITTED, an UPDATE that scans the table itself passes locked rows that do not match, which no locking read can
    do. Such a statement's rows are found without a lock, and then locked by their keys.
    """

    def __init__(self, statement: FilteredStatement, table: Table) -> None:
        self._statement = statement
        self._table = table
        self._on_mysql = statement.connection.vendor == "mysql"
        # Under row security a lock takes the rows that may be updated, which are not those that may be deleted.
        self.can_lock = table.traits.locks and not (statement.deletes and table.traits.has_row_security)
        # As in MySQL's `DELETE table FROM table JOIN ...`.
        self._joins = statement.deletes and statement.parts[0][0] != f"DELETE FROM {table.sql}"
        self._source, self.locks_by_key = self._mysql_source() if self._on_mysql else (table.sql, False)

    def read(self, reader: Reader, lock: Lock) -> Spool:
        """The rows, as they are before the write."""
        statement, spool = self._statement, Spool()
        lock_first, recheck = lock, None
        if lock is Lock.WAIT and self.locks_by_key:
            lock_first, recheck = Lock.NONE, None if self._joins or statement.is_random else statement.where
        # MySQL's drivers hold a whole result in memory.
        may_be_large = reader.selection.is_wide or (self._on_mysql and not statement.named_keys)
        if (statement.named_keys == 1 or not may_be_large) and lock_first is lock:
            for raws in self._stream(reader, lock):
                spool.add(raws)
            return spool
        keys, found = Reader(reader.table), Spool()
        for raws in self._stream(keys, lock_first):
            found.add(raws)
        for raws in found:
            for _, rows in reader.read(in_order(map(keys.key, raws)), lock, recheck):
                spool.add(list(rows.values()))
        return spool

    def would_wait(self) -> bool:
        """Whether another transaction holds one of the rows."""
        keys = Reader(self._table)
        return self.read(keys, Lock.SKIP).count < self.read(keys, Lock.NONE).count

    def _stream(self, reader: Reader, lock: Lock) -> Iterator[list[Raw]]:
        statement = self._statement
        connection, (where, params) = statement.connection, statement.where
        if statement.deletes:
            params = statement.params  # With those of its joins.
        sql = f"SELECT {reader.selection.sql} FROM {self._source} WHERE {where}{locking(reader.table, lock)}"
        is_bounded = (statement.named_keys or CHUNK_SIZE + 1) <= CHUNK_SIZE
        streams = not (is_bounded or connection.settings_dict.get("DISABLE_SERVER_SIDE_CURSORS"))
        with connection.chunked_cursor() if streams else connection.cursor() as cursor:
            cursor.execute(sql, params)
            while len(raws := list(cursor.fetchmany(CHUNK_SIZE))) == CHUNK_SIZE:
                yield raws
            yield raws

    def _mysql_source(self) -> tuple[str, bool]:
        """What to select from, and whether a locking read of that would wait where the statement does not."""
        statement, table = self._statement, self._table
        if self._joins:
            return statement.parts[0][0].partition(" FROM ")[2], True
        if statement.named_keys == 1 or (statement.named_keys and len(statement.query.where.children) == 1):
            return table.by_key(), False
        index = None if table.traits.is_view else self._index_used()
        passes = not (statement.deletes or table.traits.reads_snapshot) and index in (None, "", "PRIMARY")
        if index is None:
            return table.sql, passes
        names = ", ".join(statement.connection.ops.quote_name(name) for name in index.split(",") if name)
        return f"{table.sql} {'FORCE' if names else 'USE'} INDEX ({names})", passes

    def _index_used(self) -> str | None:
        """Its name, or several with commas. Empty for a scan of the table, and None if the plan does not say."""
        statement, name = self._statement, self._table.model._meta.db_table
        with statement.connection.cursor() as cursor:
            cursor.execute(f"EXPLAIN {statement.sql}", statement.params)
            columns = [column[0] for column in cursor.description]
            steps = [dict(zip(columns, row, strict=True)) for row in cursor.fetchall()]
        return next((step["key"] or "" for step in steps if step.get("table") == name), None)
