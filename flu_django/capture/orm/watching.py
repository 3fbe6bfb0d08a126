"""`watch()`: events for raw SQL, from the difference that it makes to some rows."""

import contextlib
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from django.db import connections, router, transaction
from django.db.backends.base.base import BaseDatabaseWrapper
from django.db.models import Manager, Model, QuerySet

from flu_django.capture.build.entities import Entity
from flu_django.capture.changes import Values
from flu_django.capture.meta import Key, concrete, lineage, pk_fields
from flu_django.capture.orm.families import read_entities
from flu_django.capture.orm.plans import Plan, active_plan, plan_of
from flu_django.capture.orm.reporting import Subject, amender, report, watcher
from flu_django.capture.orm.rows import Lock, Reader, Row, in_order, keys_of
from flu_django.capture.orm.tables import table_of
from flu_django.capture.orm.writes import running
from flu_django.db.own_transaction import reserve_sqlite
from flu_django.exceptions import ConfigurationError

Snapshot = dict[Subject, dict[Key, Values | None]]

# How the statements start that Django sends between its writes.
_HARMLESS = ("SELECT", "SAVEPOINT", "RELEASE")


@contextlib.contextmanager
def watch(queryset: "QuerySet[Any]") -> Iterator[None]:
    """Report what the block does to the rows of this queryset, also with raw SQL. It all runs in one transaction."""
    if not isinstance(queryset, QuerySet | Manager):
        raise ConfigurationError(
            f"watch() takes a queryset, such as Order.objects.all(), not a {type(queryset).__name__}."
        )
    queryset, model = queryset.all(), queryset.model
    tables = [table for table in lineage(model) if plan_of(model, table).audience]
    if not tables:
        raise ConfigurationError(
            f"{model._meta.label} is not tracked, so watch() has nothing to report. Use @flu.track."
        )
    connection = connections[queryset._db or router.db_for_write(model)]  # type: ignore[attr-defined]
    with transaction.atomic(connection.alias):
        if not (plan := active_plan(model, tables[0], connection.alias)):
            yield
            return
        watching = _Watch(plan, queryset, connection)
        token = watcher.set(watching.take)
        connection.execute_wrappers.append(watching.follow)
        try:
            yield
        finally:
            connection.execute_wrappers.remove(watching.follow)
            watcher.reset(token)
        if not connection.needs_rollback:
            watching.report()


class _Watch:
    def __init__(self, plan: Plan, queryset: "QuerySet[Any]", connection: BaseDatabaseWrapper) -> None:
        self._plan = plan
        self._queryset = queryset
        self._connection = connection
        self._outer = watcher.get()
        self._may_have_new_rows = False
        # The `delete()` that took each row. It has asked the user's functions, while the row was there.
        self._deleted_by: dict[tuple[Subject, Key], Any] = {}
        reserve_sqlite(connection)
        self._before = self._read(plan, self._matching())

    def follow(self, execute: Callable[..., Any], sql: Any, *args: Any) -> Any:
        """Sees each statement. A row that raw SQL has added must be known as new before the ORM changes it."""
        if not running.get():
            self._may_have_new_rows |= not (isinstance(sql, str) and sql.startswith(_HARMLESS))
        elif self._may_have_new_rows:
            self._may_have_new_rows = False
            known = {key for rows in self._before.values() for key in rows}
            for subject, rows in self._read(self._plan, [key for key in self._matching() if key not in known]).items():
                self._before[subject] = dict.fromkeys(rows) | self._before[subject]
        return execute(sql, *args)

    def take(self, connection: BaseDatabaseWrapper, subject: Subject, rows: list[Row]) -> list[Row]:
        """What the ORM changes is reported with the rest, so it is reported once, and in the right order."""
        if connection is not self._connection or subject not in (*self._plan.entities, *self._plan.relations):
            return self._outer(connection, subject, rows) if self._outer else rows
        before, fields = self._before[subject], pk_fields(_table_of(subject))
        for row in rows:
            if row.after is None:
                self._deleted_by[subject, row.key(fields)] = amender.get()
            if known := before.setdefault(row.key(fields), row.before):
                before[row.key(fields)] = (row.before or {}) | known
        return []

    def report(self) -> None:
        plan = self._plan
        after = self._read(plan, self._matching())
        for subject, known in list(self._before.items()):  # They may have left the queryset.
            own = plan_of(plan.writer, _table_of(subject))
            for other, found in self._read(own, [key for key in known if key not in after[subject]]).items():
                after[other] |= found
        for subject in dict.fromkeys([*self._before, *after]):
            old, new = self._before[subject], after[subject]
            by_delete = defaultdict(list)
            for key, values in old.items():
                if values and key not in new:
                    by_delete[self._deleted_by.get((subject, key))].append(Row(values, None))
            by_delete[None] += [Row(old.get(key), values) for key, values in new.items()]
            for amend, rows in by_delete.items():
                token = amender.set(amend or amender.get())
                try:
                    report(self._connection, plan.writer, subject, rows)
                finally:
                    amender.reset(token)

    def _matching(self) -> list[Key]:
        return in_order(keys_of(self._queryset, self._connection, self._plan.table))

    def _read(self, plan: Plan, keys: list[Key]) -> Snapshot:
        snapshot: Snapshot = defaultdict(dict)
        found: list[tuple[Subject, Iterable[Row]]] = []
        if plan.entities:
            found += read_entities(plan, self._connection, keys, Lock.WAIT, Lock.WAIT)
        if plan.relations:
            reader = Reader(table_of(plan.table, self._connection), plan.needs["update"] - plan.wide)
            rows = [Row(None, reader.values(raw)) for _, raws in reader.read(keys, Lock.WAIT) for raw in raws.values()]
            found += [(relation, rows) for relation in plan.relations]
        for subject, some in found:
            snapshot[subject] |= {row.key(pk_fields(_table_of(subject))): row.after for row in some}
        return snapshot


def _table_of(subject: Subject) -> type[Model]:
    return concrete(subject.model) if isinstance(subject, Entity) else subject.through
