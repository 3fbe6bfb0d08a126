"""Sends `rows_changed` for the rows that a write changed."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextvars import ContextVar
from operator import itemgetter

from django.db.backends.base.base import BaseDatabaseWrapper
from django.db.models import Model

from flu_django.capture.build.entities import Entity
from flu_django.capture.build.methods import has_hooks
from flu_django.capture.build.relations import Relation
from flu_django.capture.changes import Change, same
from flu_django.capture.meta import pk_fields
from flu_django.capture.muting import is_muted
from flu_django.capture.orm.families import Family, RowsByTable
from flu_django.capture.orm.links import Links
from flu_django.capture.orm.plans import Plan
from flu_django.capture.orm.rows import Row
from flu_django.db.tables import chunks
from flu_django.signals import rows_changed

# Whose rows they are: an entity's, or the links of a many-to-many field.
Subject = Entity | Relation
# What one statement did.
Observed = tuple[Plan, Iterable[list[Row]]]

# A `watch()` block takes the rows that it will report itself, and returns the rest.
watcher: ContextVar[Callable[[BaseDatabaseWrapper, Subject, list[Row]], list[Row]] | None] = ContextVar(
    "flu_watcher", default=None
)
# A running `delete()` amends the changes of its statements.
amender: ContextVar[Callable[[BaseDatabaseWrapper, Entity, list[Change]], list[Change]] | None] = ContextVar(
    "flu_amender", default=None
)


def report(connection: BaseDatabaseWrapper, writer: type[Model], subject: Subject, rows: list[Row]) -> None:
    if isinstance(subject, Entity) and is_muted(writer, subject.model):
        return
    if take := watcher.get():
        rows = take(connection, subject, rows)
    for entity, changes in changes_of(connection, subject, rows):
        if amend := amender.get():
            changes = amend(connection, entity, changes)
        if changes and has_hooks(entity, connection.alias) and not is_muted(writer, entity.model):
            rows_changed.send(entity.model, using=connection.alias, changes=changes)


def changes_of(
    connection: BaseDatabaseWrapper, subject: Subject, rows: list[Row], *, done: bool = True
) -> Iterable[tuple[Entity, list[Change]]]:
    if isinstance(subject, Relation):
        return Links(subject, connection).changes(rows, done=done)
    # As with `pk`, the getter gives a tuple only for several names.
    pk_of = itemgetter(*[field.attname for field in subject.model._meta.pk_fields])
    changes = [
        Change(row.action, pk_of(row.values), row.before or {}, row.after or {}, None, row.instance)
        for row in rows
        if _differs(row)
    ]
    return [(subject, changes)]


def by_subject(connection: BaseDatabaseWrapper, observed: list[Observed]) -> Iterator[tuple[Subject, list[Row]]]:
    """The rows of a write's statements, for each one that they concern."""
    if len(observed) == 1:
        yield from _of_table(connection, *observed[0], {})
        return
    plans, written = {plan.table: plan for plan, _ in observed}, _merged(observed)
    # Children first: they take their parents' rows along.
    for table in sorted(plans, key=lambda table: -len(table._meta.all_parents)):
        yield from _of_table(connection, plans[table], chunks(written.pop(table).values()), written)


def has_users_receiver(observed: list[Observed]) -> bool:
    return len(rows_changed.receivers) > 1 and any(
        sum(map(len, rows_changed._live_receivers(entity.model))) > 1
        for plan, _ in observed
        for entity in plan.audience
    )


def joined(parts: Iterable[tuple[Subject, list[Row]]]) -> Iterable[tuple[Subject, list[Row]]]:
    whole: dict[Subject, list[Row]] = defaultdict(list)
    for subject, rows in parts:
        whole[subject] += rows
    return whole.items()


def _of_table(
    connection: BaseDatabaseWrapper, plan: Plan, parts: Iterable[list[Row]], others: RowsByTable
) -> Iterator[tuple[Subject, list[Row]]]:
    links: list[tuple[Subject, list[Row]]] = []
    if plan.relations:  # All at once, so that an owner has one event.
        rows = [row for part in parts for row in part]
        parts, links = chunks(rows), [(relation, rows) for relation in plan.relations]
        if all(row.after is None for row in rows):  # A link is lost before its own row is.
            yield from links
            links = []
    for part in parts if plan.entities else ():
        if plan.stands_alone and plan.entity:
            yield plan.entity, part
        else:
            yield from Family(connection, others).assemble(plan, part)
    yield from links


def _merged(observed: list[Observed]) -> RowsByTable:
    written: RowsByTable = {}
    for plan, parts in observed:
        rows, fields = written.setdefault(plan.table, {}), pk_fields(plan.table)
        for row in (row for part in parts for row in part):
            if first := rows.get(key := row.key(fields)):
                row = Row(
                    first.before and (row.before or {}) | first.before,
                    row.after and first.values | row.after,
                    row.instance,
                )
            rows[key] = row
    return written


def _differs(row: Row) -> bool:
    before, after = row.before, row.after
    if before is None or after is None:
        return before is not after
    for name, value in before.items():  # noqa: SIM110 (a generator costs as much as the comparison)
        if not same(value, after.get(name, value)):
            return True
    return False
