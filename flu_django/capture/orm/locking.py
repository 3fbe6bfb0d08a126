"""Finds and locks the rows that an UPDATE or a DELETE is about to change, and waits for no other."""

from collections.abc import Iterator

from flu_django.capture.orm.rows import CHUNK_SIZE, Lock, Raw, Reader, in_order, locking
from flu_django.capture.orm.spool import Spool
from flu_django.capture.orm.statements import FilteredStatement
from flu_django.capture.orm.tables import Table


def can_lock(statement: FilteredStatement, table: Table) -> bool:
    # Under row security a lock takes the rows that may be updated, which are not those that may be deleted.
    return table.traits.locks and not (statement.deletes and table.traits.has_row_security)


def read_matching(statement: FilteredStatement, reader: Reader, lock: Lock) -> Spool:
    """The rows that match, as they are before the write."""
    table, spool = reader.table, Spool()
    source, lock_first, recheck = table.sql, lock, None
    on_mysql = statement.connection.vendor == "mysql"
    if on_mysql:
        source, waits = _mysql_source(statement, table)
        if lock is Lock.WAIT and not waits:
            lock_first, recheck = Lock.NONE, None if _joins(statement, table) else statement.where
    # MySQL's drivers hold a whole result in memory.
    is_small = statement.named_keys == 1 or not (reader.selection.wide or (on_mysql and not statement.named_keys))
    if is_small and lock_first is lock:
        for raws in _stream(statement, reader, source, lock):
            spool.add(raws)
        return spool
    keys, found = Reader(table), Spool()
    for raws in _stream(statement, keys, source, lock_first):
        found.add(raws)
    for raws in found:
        for _, rows in reader.read(in_order(map(keys.key, raws)), lock, recheck):
            spool.add(list(rows.values()))
    return spool


def would_wait(statement: FilteredStatement, table: Table) -> bool:
    """Whether another transaction holds one of the rows."""
    keys = Reader(table)
    return read_matching(statement, keys, Lock.SKIP).count < read_matching(statement, keys, Lock.NONE).count


def _stream(statement: FilteredStatement, reader: Reader, source: str, lock: Lock) -> Iterator[list[Raw]]:
    connection, (where, params) = statement.connection, statement.where
    if statement.deletes:
        params = statement.params  # With those of its joins.
    sql = f"SELECT {reader.selection.sql} FROM {source} WHERE {where}{locking(reader.table, lock)}"
    is_bounded = (statement.named_keys or CHUNK_SIZE + 1) <= CHUNK_SIZE
    streams = not (is_bounded or connection.settings_dict.get("DISABLE_SERVER_SIDE_CURSORS"))
    with connection.chunked_cursor() if streams else connection.cursor() as cursor:
        cursor.execute(sql, params)
        while len(raws := list(cursor.fetchmany(CHUNK_SIZE))) == CHUNK_SIZE:
            yield raws
        yield raws


def _mysql_source(statement: FilteredStatement, table: Table) -> tuple[str, bool]:
    """What to select from, and whether the statement itself waits for each locked row that it comes by.

    InnoDB locks what it scans, so a read must scan the very index that the statement will. Under READ COMMITTED, an
    UPDATE that scans the table itself passes locked rows that do not match, which no locking read can do.
    """
    if _joins(statement, table):
        return statement.parts[0][0].partition(" FROM ")[2], False
    if statement.named_keys == 1 or (statement.named_keys and len(statement.query.where.children) == 1):
        return table.by_key(), True
    index = None if table.traits.is_view else _index_used(statement, table)
    passes = not (statement.deletes or table.traits.reads_snapshot) and index in (None, "", "PRIMARY")
    if passes or index is None:
        return table.sql, not passes
    names = ", ".join(statement.connection.ops.quote_name(name) for name in index.split(",") if name)
    return f"{table.sql} {'FORCE' if names else 'USE'} INDEX ({names})", True


def _joins(statement: FilteredStatement, table: Table) -> bool:
    """Whether it is MySQL's `DELETE table FROM table JOIN ...`."""
    return statement.deletes and statement.parts[0][0] != f"DELETE FROM {table.sql}"


def _index_used(statement: FilteredStatement, table: Table) -> str | None:
    """Its name, or several with commas. Empty for a scan of the table, and None if the plan does not say."""
    with statement.connection.cursor() as cursor:
        cursor.execute(f"EXPLAIN {statement.sql}", statement.params)
        names = [column[0] for column in cursor.description]
        steps = [dict(zip(names, row, strict=True)) for row in cursor.fetchall()]
    return next((step["key"] or "" for step in steps if step.get("table") == table.model._meta.db_table), None)
