"""Observes an UPDATE or a DELETE: from `save()`, `update()`, `bulk_update()`, `delete()` and its cascades."""

from collections.abc import Iterable, Iterator
from functools import cache

from django.db.models import Value

from flu_django.capture.meta import Key, pk_fields, stored_as
from flu_django.capture.orm.locking import Matches
from flu_django.capture.orm.plans import Plan
from flu_django.capture.orm.rows import (
    Lock,
    Raw,
    Reader,
    Row,
    in_order,
    match_sql,
    select,
    warn_of_unseen_rows,
)
from flu_django.capture.orm.statements import FilteredStatement
from flu_django.capture.orm.tables import Table
from flu_django.db.own_transaction import OwnTransaction, undoable
from flu_django.db.raw import raw_query
from flu_django.db.tables import CHUNK_SIZE, chunks

_MOST_RETURNED = 10_000


def observe(statement: FilteredStatement, plan: Plan, table: Table, own: OwnTransaction) -> Iterable[list[Row]] | None:
    """Run the statement. What it did comes in chunks, which may be read only as they are asked for."""
    written = frozenset([] if statement.deletes else [field.attname for field, _, _ in statement.query.values])
    if (names := _columns_to_read(statement, plan, table, written)) is None:
        statement.run()
        return None
    moves_keys = not written.isdisjoint(table.key_names)
    if not moves_keys and _can_return(statement, table, is_narrow=plan.wide.isdisjoint(names)):
        reader = Reader(table, names, written)
        own.begin(statement.cursor)
        return _delete_returning(statement, reader) if statement.deletes else _update_returning(statement, reader)
    own.begin()
    write = _ReadAround(statement, Reader(table, names, written))
    if moves_keys:
        return write.move_keys()
    write.run(may_reorder=written.isdisjoint(plan.unique))
    return write.compare() if write.before.count else None


def _columns_to_read(
    statement: FilteredStatement, plan: Plan, table: Table, written: frozenset[str]
) -> frozenset[str] | None:
    """None if the statement can change nothing that is tracked."""
    if not written.isdisjoint(table.key_names):
        return plan.needs["create"]
    if table.traits.rewrites:
        return plan.needs["update"] | plan.tracked
    if statement.deletes:
        return plan.needs["destroy"]
    if not (changing := plan.tracked & (written | table.computed)):
        return None
    if statement.connection.vendor == "mysql":  # It hides triggers from a role that may not create them.
        changing |= plan.tracked - plan.wide
    return plan.needs["update"] | changing


def _can_return(statement: FilteredStatement, table: Table, *, is_narrow: bool) -> bool:
    """Whether the statement can hand back all that is needed, and in little memory."""
    traits = table.traits
    if statement.connection.vendor != "postgresql" or traits.rewrites or not traits.returns:
        return False
    if not statement.deletes:
        return statement.named_keys == 1 and traits.locks and not statement.is_random
    # RETURNING makes the policies for reading apply, as a filter on a column has done already.
    is_allowed = not traits.has_row_security or f"{table.sql}." in statement.where[0]
    return is_allowed and (statement.named_keys == 1 or (is_narrow and not _is_better_spooled(statement, table)))


def _is_better_spooled(statement: FilteredStatement, table: Table) -> bool:
    """Whether a delete takes many rows that can be read ahead of it. The driver would hold all that it returns."""
    if statement.named_keys or not Matches(statement, table).can_lock or not statement.can_be_rehearsed:
        return False
    where, params = statement.where
    sql = f"SELECT 1 FROM {table.sql} WHERE {where} OFFSET {_MOST_RETURNED} LIMIT 1"
    return bool(raw_query(statement.connection, sql, params))


def _update_returning(statement: FilteredStatement, reader: Reader) -> list[list[Row]]:
    """Join the row's former self to the update. The subquery waits for other writers, and then sees their values."""
    (head, head_params), (where, params), _ = statement.parts
    selection = reader.selection
    alias, former = _former_names(width := len(selection.columns))
    # The filter names one key, so each side has one row at most, and the join needs no condition to plan.
    locked = f"SELECT {selection.sql} FROM {reader.table.sql} WHERE {where} FOR NO KEY UPDATE"
    clause = f"{head} FROM ({locked}) {alias} WHERE {where}", [*head_params, *params, *params]
    raws = statement.run(clause, returning=former + selection.columns)
    return [[Row(reader.values(raw), reader.values(raw[width:])) for raw in raws]] if raws else []


@cache
def _former_names(width: int) -> tuple[str, list[str]]:
    """The subquery's alias, and its columns. Under their own names, they would make those in a `RawSQL` ambiguous."""
    names = [f"flu_{index}" for index in range(width)]
    return f"flu_old ({', '.join(names)})", [f"flu_old.{name}" for name in names]


def _delete_returning(statement: FilteredStatement, reader: Reader) -> Iterable[list[Row]]:
    raws = statement.run(returning=reader.selection.columns)
    return ([Row(reader.values(raw), None) for raw in chunk] for chunk in chunks(raws)) if raws else []


class _ReadAround:
    """Locks and reads the rows, runs the statement, and reads them again."""

    def __init__(self, statement: FilteredStatement, reader: Reader) -> None:
        self._statement = statement
        self._reader = reader
        self._table = reader.table
        self._matches = Matches(statement, reader.table)
        self.before = self._matches.read(reader, Lock.WAIT if self._matches.can_lock else Lock.NONE)
        # Where a plain read sees a snapshot, only a locking one sees a row as the statement did.
        self._lock_after = Lock.WAIT if reader.table.traits.reads_snapshot else Lock.NONE

    def run(self, *, may_reorder: bool) -> None:
        """A row may have come to match since the read. It must not change unseen."""
        statement, count = self._statement, self.before.count
        vendor = statement.connection.vendor
        # Without a filter, a statement reaches rows that row security keeps from being read.
        reaches_further = self._table.traits.has_row_security and not statement.parts[1][0]
        # MySQL may scan the table for a list of keys. Only an UPDATE under READ COMMITTED then waits for no other row.
        scan_waits = vendor == "mysql" and (statement.deletes or self._table.traits.reads_snapshot)
        if statement.is_random:
            statement.run(statement.only(self._keys()))
        elif not self._matches.can_lock or reaches_further or statement.named_keys == count:
            statement.run()
        elif statement.named_keys == 1 or (may_reorder and count <= CHUNK_SIZE and not scan_waits):
            if self._matches.locks_by_key and not statement.deletes:
                # The statement would take a row that came to match while it waited for another.
                self.before = self._matches.read(self._reader, Lock.SKIP)
            statement.run(statement.only(self._keys()))
        elif vendor == "sqlite":  # Its lock keeps all other writers out.
            statement.run()
        else:
            self._run_and_check()
        if (unseen := statement.count - self.before.count) > 0:
            warn_of_unseen_rows(self._table.model, unseen, "were changed before they could be read")

    def _run_and_check(self) -> None:
        """Run it as it is, with its own plan and locks. Undo that if it took more rows than were read."""
        statement = self._statement
        with undoable(statement.connection) as undo:
            statement.run()
            if statement.count <= self.before.count:
                return
            undo()
        # InnoDB keeps the locks of what was undone, so nothing that matters is skipped.
        lock = Lock.SKIP if statement.connection.vendor == "mysql" else Lock.WAIT
        self.before = self._matches.read(self._reader, lock)
        statement.run(statement.only(self._keys()))

    def compare(self) -> Iterator[list[Row]]:
        statement, traits = self._statement, self._table.traits
        count = statement.count
        # Else a row that cannot be found is hidden by row security, or someone else has deleted it.
        is_gone = (statement.deletes and count > 0) or (traits.rewrites and not traits.has_row_security)
        all_gone = statement.deletes and count == self.before.count and statement.is_steady and not traits.rewrites
        return self._compare(is_gone, all_gone=all_gone)

    def _compare(self, is_gone: bool, *, all_gone: bool) -> Iterator[list[Row]]:
        reader, hidden = self._reader, 0
        for raws in self.before:
            before = {reader.key(raw): raw for raw in raws}
            keys = in_order(before)
            for part, after in [(keys, {})] if all_gone else reader.read(keys, self._lock_after):
                yield [self._row(before[key], after.get(key)) for key in part if is_gone or key in after]
                hidden += 0 if is_gone else len(part) - len(after)
        if hidden and self._table.traits.has_row_security:
            warn_of_unseen_rows(self._table.model, hidden, "cannot be read after their change")

    def move_keys(self) -> list[list[Row]]:
        """An update of the primary key. Rows are told apart by their keys, so one goes and another comes."""
        reader, new_keys = self._reader, self._new_keys()
        self.run(may_reorder=False)
        before = {reader.key(raw): raw for raws in self.before for raw in raws}
        keys = in_order({*before, *new_keys})
        after = {key: raw for _, raws in reader.read(keys, self._lock_after) for key, raw in raws.items()}
        if (lost := len(before) - len(after)) > 0:
            warn_of_unseen_rows(self._table.model, lost, "cannot be found again after an update of their primary key")
        rows = [self._row(raw, None) for key, raw in before.items() if key not in after]
        return list(chunks(rows + [self._row(before.get(key), after[key]) for key in keys if key in after]))

    def _new_keys(self) -> list[Key]:
        """The keys that the rows will have, as the database works them out."""
        statement, connection = self._statement, self._statement.connection
        fields, given = pk_fields(self._table.model), {field: value for field, _, value in statement.query.values}
        parts = []
        for field in fields:
            value = given.get(field, field.get_col(self._table.model._meta.db_table))
            if hasattr(value, "prepare_database_save"):
                value = value.prepare_database_save(field)
            parts.append(
                statement.compiler.compile(value if hasattr(value, "as_sql") else Value(value, stored_as(field)))
            )
        columns, column_params = ", ".join(sql for sql, _ in parts), [param for _, params in parts for param in params]
        keys = []
        for chunk in chunks(self._keys()):
            where, params = match_sql(fields, chunk, connection)
            raws = select(
                connection, f"SELECT {columns} FROM {self._table.sql} WHERE {where}", [*column_params, *params]
            )
            keys += [
                tuple(field.to_python(part) for field, part in zip(fields, self._reader.key(raw), strict=True))
                for raw in raws
            ]
        return keys

    def _keys(self) -> list[Key]:
        return [self._reader.key(raw) for raws in self.before for raw in raws]

    def _row(self, before: Raw | None, after: Raw | None) -> Row:
        return Row(self._reader.values(before) if before else None, self._reader.values(after) if after else None)
