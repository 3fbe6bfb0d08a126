"""`delete()`, with all that it cascades to. Django chooses its statements as ever, fast deletes included."""

from collections.abc import Callable, Iterator
from typing import Any

from django.db import connections
from django.db.backends.base.base import BaseDatabaseWrapper
from django.db.models import CASCADE, Model

from flu_django.capture.build.entities import Entity
from flu_django.capture.changes import Change, Values, same
from flu_django.capture.meta import Key, concrete, lineage, pk_fields
from flu_django.capture.orm.plans import Plan, active_plan
from flu_django.capture.orm.reporting import amender, by_subject, changes_of
from flu_django.capture.orm.rows import Reader, Row, keys_of
from flu_django.capture.orm.tables import table_of
from flu_django.db.own_transaction import reserve_sqlite
from flu_django.signals import rows_deleting


def delete(original: Callable[..., Any], collector: Any) -> Any:
    collected = [*collector.data.items(), *((queryset.model, queryset) for queryset in collector.fast_deletes)]
    using = collector.using
    plans = [(plan, rows) for model, rows in collected if (plan := active_plan(model, concrete(model), using))]
    if not plans:
        return original(collector)
    deletion = _Deletion(connections[using], collector)
    for plan, rows in plans:
        if any(entity.options.needs_instance for entity in plan.audience) and not deletion.connection.needs_rollback:
            deletion.announce(plan, rows)
    token = amender.set(deletion.amend)
    try:
        return original(collector)
    finally:
        amender.reset(token)


class _Deletion:
    def __init__(self, connection: BaseDatabaseWrapper, collector: Any) -> None:
        self.connection = connection
        self._notes: dict[tuple[Entity, str, Any], Any] = {}
        # A multi-table row is deleted from each of its tables, and reported with the first.
        self._reported: set[tuple[type[Model], Key]] = set()
        # On MySQL, Django clears a cascading key just before it deletes the row. That is no change of its own.
        self._cleared = [field for field, _ in collector.field_updates if field.remote_field.on_delete is CASCADE]
        self._uncleared: dict[tuple[Entity, Any], Values] = {}
        self._instances = {(concrete(type(each)), each.pk): each for group in collector.data.values() for each in group}

    def announce(self, plan: Plan, collected: Any) -> None:
        """Send `rows_deleting` for some instances, or for a queryset."""
        connection = self.connection
        reserve_sqlite(connection)
        for subject, rows in by_subject(connection, [(plan, self._read(plan, collected))]):
            for entity, changes in changes_of(connection, subject, rows, done=False):
                changes = [change for change in changes if _name(entity, change) not in self._notes]
                for change in changes:
                    change.instance = self._instances.get((concrete(entity.model), change.pk))
                rows_deleting.send(entity.model, using=connection.alias, changes=changes)
                self._notes |= {_name(entity, change): change.note for change in changes}

    def _read(self, plan: Plan, collected: Any) -> Iterator[list[Row]]:
        if not (table := table_of(plan.table, self.connection)).is_readable:
            return
        fields = pk_fields(plan.table)
        if hasattr(collected, "query"):
            keys = keys_of(collected, self.connection, plan.table)
        else:
            keys = [tuple(getattr(instance, field.attname) for field in fields) for instance in collected]
        reader = Reader(table, plan.needs["destroy"])
        for _, raws in reader.read(keys):
            yield [Row(reader.values(raw), None) for raw in raws.values()]

    def amend(self, connection: BaseDatabaseWrapper, entity: Entity, changes: list[Change]) -> list[Change]:
        if connection is not self.connection:
            return changes
        tables = lineage(entity.model)
        if len(tables) == 1 and not (self._reported or self._cleared or self._notes):
            return changes
        kept = []
        for change in changes:
            if change.action == "destroy":
                if self._is_repeat(tables, change):
                    continue
                change.before |= self._uncleared.pop((entity, change.pk), {})
            elif self._cleared and not change.links and (former := self._cleared_keys(entity, change)):
                self._uncleared.setdefault((entity, change.pk), {}).update(former)
                continue
            if change.links or change.action == "destroy":
                change.note = self._notes.get(_name(entity, change))
            kept.append(change)
        return kept

    def _is_repeat(self, tables: list[type[Model]], change: Change) -> bool:
        if len(tables) == 1 and not self._reported:
            return False
        rows = [(table, Row(change.before, None).key(pk_fields(table))) for table in tables]
        if rows[0] in self._reported:
            return True
        self._reported.update(rows if len(tables) > 1 else ())
        return False

    def _cleared_keys(self, entity: Entity, change: Change) -> Values:
        """The former values, if nothing happened but the clearing."""
        if not any((table, change.pk) in self._instances for table in lineage(entity.model)):
            return {}
        former = {name: value for name, value in change.before.items() if not same(value, change.after.get(name))}
        cleared = {field.attname for field in self._cleared if issubclass(entity.model, field.model)}
        return former if all(name in cleared and change.after[name] is None for name in former) else {}


def _name(entity: Entity, change: Change) -> tuple[Entity, str, Any]:
    return entity, next(iter(change.links)) if change.links else "", change.pk
