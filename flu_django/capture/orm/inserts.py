"""Observes an INSERT: from `save()`, `bulk_create()`, and the adding of many-to-many links."""

from collections.abc import Iterable, Iterator, Sequence

from django.db import OperationalError
from django.db.models import Model
from django.db.models.constants import OnConflict

from flu_django.capture.meta import AnyField, Key, pk_fields, unique_sets
from flu_django.capture.orm.plans import Plan
from flu_django.capture.orm.rows import (
    FEW,
    Clause,
    Lock,
    Raw,
    Reader,
    Row,
    in_order,
    qualified,
    warn_of_unseen_rows,
)
from flu_django.capture.orm.statements import Statement
from flu_django.capture.orm.tables import Table
from flu_django.db.errors import code_of
from flu_django.db.own_transaction import OwnTransaction, undoable
from flu_django.db.tables import chunks

_MYSQL_SUBQUERY_HAS_MANY_ROWS = 1242
_POSTGRESQL_SERIALIZATION_FAILURE = "40001"
_MAX_FRUITLESS_TRIES = 5


def observe(statement: Statement, plan: Plan, table: Table, own: OwnTransaction) -> Iterable[list[Row]] | None:
    """Run the statement. What it did comes in chunks, which may be read only as they are asked for."""
    query, traits, names = statement.query, table.traits, plan.needs["create"]
    written = frozenset([field.attname for field in (*query.fields, *(statement.compiler.returning_fields or ()))])
    updates = query.on_conflict is OnConflict.UPDATE
    # RETURNING makes the policies for reading apply, which they do already in these two cases.
    returns = bool(statement.returning) or (traits.returns and (updates or not traits.has_row_security))
    is_small = len(query.objs) <= FEW or plan.wide.isdisjoint(names)
    vendor = statement.connection.vendor
    # SQLite returns a value without its column's type, and so does MariaDB once it has to leave large ones out.
    returns_rows = returns and not traits.rewrites and (vendor == "postgresql" or (vendor == "mysql" and is_small))
    if returns_rows and not updates:
        reader = Reader(table, names, written)
        own.begin(statement.cursor)
        return _insert_returning(statement, reader, is_small=is_small)
    own.begin()
    reader = Reader(table, names, written)
    if updates:
        returns_rows = returns_rows and is_small and vendor == "postgresql"
        return _Upsert(statement, reader, returns=returns, returns_rows=returns_rows).run()
    return _Insert(statement, reader, returns=returns).run()


def _insert_returning(statement: Statement, reader: Reader, *, is_small: bool) -> Iterable[list[Row]]:
    selection = reader.selection
    is_whole = is_small or not selection.is_wide
    raws = statement.run(returning=selection.columns if is_whole else selection.without_large_values())
    instances: Sequence[Model | None] = statement.query.objs
    if len(raws) != len(instances):
        if not statement.query.on_conflict:
            warn_of_unseen_rows(reader.table.model, len(instances) - len(raws), "were taken by a new trigger")
        instances = [None] * len(raws)
    if len(raws) == 1 and is_whole:
        return [[Row(None, reader.values(raws[0]), instances[0])]]
    return _returned_rows(reader, zip(raws, instances, strict=True), is_whole=is_whole) if raws else []


def _returned_rows(
    reader: Reader, returned: Iterable[tuple[Raw, Model | None]], *, is_whole: bool
) -> Iterator[list[Row]]:
    for chunk in chunks(returned):
        if is_whole or all(raw[-1] for raw, _ in chunk):
            yield [Row(None, reader.values(raw), instance) for raw, instance in chunk]
            continue
        # The statement left large values out. They are read a few at a time.
        held = {reader.key(raw): instance for raw, instance in chunk}
        for keys, raws in reader.read(held):
            yield [Row(None, reader.values(raws[key]), held[key]) for key in keys if key in raws]


class _Insert:
    """Learns the keys of the new rows, and reads them."""

    def __init__(self, statement: Statement, reader: Reader, *, returns: bool) -> None:
        self._statement = statement
        self._reader = reader
        self._returns = returns
        self._table = reader.table
        self._key_reader = Reader(reader.table)
        # What the statement is asked to return, and what it did return.
        self._asked, self._returned = self._key_reader, dict[Key, Raw]()
        self._instances: Sequence[Model] = statement.query.objs
        self._unique_sets = (
            [list(statement.query.unique_fields)] if statement.query.unique_fields else unique_sets(reader.table.model)
        )

    def run(self) -> Iterator[list[Row]]:
        statement, traits = self._statement, self._table.traits
        ignores = statement.query.on_conflict is not None
        if self._returns and not traits.diverts_inserts:
            keys = self._run()
        elif ignores and not traits.diverts_inserts and traits.locks:
            keys = self._ignore_blindly()
        else:
            existing = set(self._find() if ignores or traits.diverts_inserts else ())
            keys = self._run()
            if len(keys) < len(self._instances):
                keys = list(dict.fromkeys([*keys, *(key for key in self._find() if key not in existing)]))
        held = {}
        if self._returns and len(keys) == len(self._instances) and not traits.diverts_inserts:
            held = dict(zip(keys, self._instances, strict=True))
        elif len(self._instances) == 1:
            held = dict.fromkeys(keys, self._instances[0])
        is_counted = ignores or not traits.diverts_inserts
        expected = statement.count if is_counted else max(statement.count, self._unfindable())
        return self._read(keys, held, max(expected, len(keys)))

    def _read(self, keys: list[Key], held: dict[Key, Model], expected: int) -> Iterator[list[Row]]:
        for part, raws in self._reader.read(keys):
            yield [Row(None, self._reader.values(raws[key]), held.get(key)) for key in part if key in raws]
            expected -= len(raws)
        if expected > 0:
            warn_of_unseen_rows(self._table.model, expected, "cannot be found again after their insert")

    def _ignore_blindly(self) -> list[Key]:
        """Without RETURNING, the new rows are those that were not there before, unless another writer came between."""
        statement, too_few = self._statement, 0
        while True:
            existing = set(self._find())
            with undoable(statement.connection) as undo:
                self._run()
                keys = [key for key in self._find() if key not in existing]
                # Someone deleted a row that was in the way. Or, if it goes on, the database changes a value to find.
                too_few = too_few + 1 if len(keys) < statement.count - self._unfindable() else 0
                if len(keys) <= statement.count and too_few in (0, _MAX_FRUITLESS_TRIES):
                    return keys
                undo()

    def _run(self, instead: Clause | None = None) -> list[Key]:
        """The keys that the statement itself tells."""
        statement, keys = self._statement, self._key_reader
        if self._returns:
            raws = statement.run(instead, returning=self._asked.selection.columns)
            told = [keys.key(raw) for raw in raws]
            self._returned = dict(zip(told, raws, strict=True))
            return told
        statement.run(instead)
        is_one_new_row = len(self._instances) == statement.count == 1 and not statement.query.on_conflict
        auto_field = self._table.model._meta.auto_field
        is_numbered = auto_field is self._table.model._meta.pk and auto_field not in statement.query.fields
        if is_one_new_row and is_numbered and statement.connection.vendor == "mysql":
            return [keys.key([statement.cursor.lastrowid])]
        return []

    def _find(self, lock: Lock = Lock.NONE) -> list[Key]:
        """The rows that share a unique value with an instance."""
        raws: list[Raw] = []
        for fields in self._unique_sets:
            if self._table.missing.isdisjoint(field.attname for field in fields):
                known = [key for instance in self._instances if (key := _key(instance, fields))]
                raws += self._key_reader.find(fields, known, lock)
        return in_order(set(map(self._key_reader.key, raws)))

    def _unfindable(self) -> int:
        """How many instances have no unique value that Python knows."""
        return sum(not any(_key(each, fields) for fields in self._unique_sets) for each in self._instances)


class _Upsert(_Insert):
    """Updates no row whose former values are unknown: one inserted since the read, or missed by it."""

    def __init__(self, statement: Statement, reader: Reader, *, returns: bool, returns_rows: bool) -> None:
        super().__init__(statement, reader, returns=returns)
        self._before: dict[Key, Raw] = {}
        if returns_rows:
            self._asked = reader

    def run(self) -> Iterator[list[Row]]:
        self._lock(self._find())
        return self._compare(self._upsert())

    def _upsert(self) -> list[Key]:
        statement = self._statement
        if statement.connection.vendor == "sqlite":  # Its lock keeps all other writers out.
            if self._returns and self._unfindable():
                self._lock(self._rehearse())
            return self._run()
        fruitless = 0
        while self._table.traits.locks:
            with undoable(statement.connection) as undo:
                if (keys := self._run_on_locked_rows()) is not None:
                    return keys
                undo()
            count = len(self._before)
            touched = self._rehearse() if self._returns else self._find(Lock.WAIT)
            self._lock(touched)
            if len(self._before) > count:
                continue
            if self._returns and len(set(touched)) < len(self._instances):  # It skips a row, or writes one twice.
                break
            # The row that was in the way may have been deleted since, or be found by an index that the model lacks.
            if (fruitless := fruitless + 1) == _MAX_FRUITLESS_TRIES:
                warn_of_unseen_rows(self._table.model, 1, "could not be found before an upsert changed them")
                break
        return self._run()

    def _run_on_locked_rows(self) -> list[Key] | None:
        """None if it met a row that was not read and locked first."""
        statement, fields = self._statement, pk_fields(self._table.model)
        locked, params = statement.match(fields, list(self._before))
        on_mysql = statement.connection.vendor == "mysql"
        guard = f" WHERE {locked}"
        if on_mysql:  # Its upsert has no WHERE, but it can be made to fail.
            column = qualified(fields[0], statement.connection)
            guard = f", {column} = IF({locked}, {column}, (SELECT {column} UNION ALL SELECT {column}))"
        try:
            keys = self._run((statement.sql + guard, [*statement.params, *params]))
        except OperationalError as error:
            if code_of(error) == _MYSQL_SUBQUERY_HAS_MANY_ROWS:
                return None
            raise
        return keys if on_mysql or statement.count >= len(self._instances) else None

    def _rehearse(self) -> list[Key]:
        """Which rows the statement touches."""
        with undoable(self._statement.connection) as undo:
            keys = self._run()
            undo()
        return keys

    def _lock(self, keys: list[Key]) -> None:
        if not (keys := [key for key in keys if key not in self._before]):
            return
        with undoable(self._statement.connection) as undo:
            try:
                self._before |= {
                    key: raw for _, raws in self._reader.read(keys, Lock.WAIT) for key, raw in raws.items()
                }
                return
            except OperationalError as error:
                if code_of(error) != _POSTGRESQL_SERIALIZATION_FAILURE:
                    raise
                undo()
        # Under REPEATABLE READ, one of them is not as the snapshot has it. If it was deleted, the upsert inserts it
        # anew, and if it was changed, the upsert fails by itself.
        for half in chunks(keys, (len(keys) + 1) // 2) if len(keys) > 1 else ():
            self._lock(half)

    def _compare(self, keys: list[Key]) -> Iterator[list[Row]]:
        reader, before = self._reader, self._before
        if not self._returns or (self._table.traits.diverts_inserts and len(keys) < len(self._instances)):
            keys = [*keys, *self._find()]
            if lost := self._unfindable():
                warn_of_unseen_rows(self._table.model, lost, "cannot be found again after their insert")
        lock = Lock.WAIT if self._table.traits.reads_snapshot else Lock.NONE
        parts = [(part, self._returned) for part in chunks(keys)] if self._asked is reader else None
        for part, after in parts or reader.read(dict.fromkeys([*before, *keys]), lock):
            yield [
                Row(reader.values(before[key]) if key in before else None, reader.values(after[key]))
                for key in part
                if key in after
            ]


def _key(instance: Model, fields: Sequence[AnyField]) -> Key | None:
    """The instance's values for these fields, if Python knows them all."""
    values = tuple([None if field.generated else vars(instance).get(field.attname) for field in fields])
    return None if any(value is None or hasattr(value, "resolve_expression") for value in values) else values
