"""How the installed triggers differ from the wanted ones, and the statements that mend that."""

import contextlib
from collections.abc import Iterable, Iterator, Sequence
from typing import Literal, NamedTuple

from django.apps import apps
from django.db import DatabaseError, router, transaction
from django.db.backends.base.base import BaseDatabaseWrapper

from flu_django.advice import manage, migrate_command
from flu_django.capture.build.entities import Entity
from flu_django.capture.triggers.catalog import InstalledFunction, InstalledTrigger, Table, read_functions, read_tables
from flu_django.capture.triggers.records import identifier, literal
from flu_django.capture.triggers.wanted import (
    ROWS,
    Function,
    Survey,
    application_mark,
    entities_with_triggers,
    models_of,
)
from flu_django.db.errors import first_line
from flu_django.db.raw import raw_query
from flu_django.exceptions import FluError
from flu_django.models.outbox import TriggerLayout

# Every later statement on a table queues behind one that waits for its lock.
LOCK_SECONDS = 2
_LOCK_NOT_AVAILABLE = "55P03"


class Difference(NamedTuple):
    # A model's label, or a table's name.
    subject: str
    state: Literal["missing", "disabled", "out of date", "not wanted", "impossible", "unused"]
    statements: Sequence[str] = ()
    # Why no statement can mend it, and what can.
    obstacle: str = ""

    @property
    def is_reported(self) -> bool:
        """A function that has no trigger does no harm, so it is removed in silence."""
        return self.state != "unused"

    @property
    def report(self) -> str:
        """What to say once `mend` has had it."""
        if self.obstacle:
            return f"The trigger of {self.subject} is {self.state}. {self.obstacle}"
        done = {"missing": "Installed", "disabled": "Enabled", "out of date": "Updated"}.get(self.state, "Removed")
        return f"{done} the trigger of {self.subject}."


def compare(connection: BaseDatabaseWrapper, entities: Sequence[Entity] | None = None) -> list[Difference]:
    """For these entities, or else for all, with the triggers that none of them wants. It locks no tracked table."""
    survey = Survey(connection, entities_with_triggers(connection.alias) if entities is None else entities)
    wanted = list(survey.functions())
    differences = [*_obstacles(survey), *_of_wanted(survey, wanted)]
    if entities is not None or (survey.entities and not survey.has_outbox):  # Then none can be told to be surplus.
        return differences
    return [*differences, *_of_surplus(survey, wanted)]


def compare_while_migrating(
    connection: BaseDatabaseWrapper, entities: Sequence[Entity], earlier: Sequence[Table] = ()
) -> list[Difference]:
    """Nothing is taken away, since the code that still runs may rely on it."""
    survey = Survey(connection, entities, earlier)
    return list(_of_wanted(survey, survey.functions()))


def compare_with_none(connection: BaseDatabaseWrapper) -> list[Difference]:
    """What removes all of this application's triggers."""
    return [
        difference
        for function in _ours(read_functions(connection))
        for difference in _removal(function, function.triggers)
    ]


def mend(connection: BaseDatabaseWrapper, difference: Difference) -> None:
    """In one transaction for each table, so that none stays locked while the next is waited for."""
    if not difference.statements:
        return
    try:
        with transaction.atomic(connection.alias), _short_waits(connection):
            for statement in difference.statements:
                raw_query(connection, statement)
    except DatabaseError as error:
        cause = error.__cause__
        if _LOCK_NOT_AVAILABLE in (getattr(cause, "sqlstate", None), getattr(cause, "pgcode", None)):
            why = f"another transaction held a lock on its table for over {LOCK_SECONDS} s"
            way_out = "Run the command again once that has ended: pg_stat_activity shows it."
        else:
            why = first_line(error)
            way_out = "Run the command as the role that owns the table, and flu_django's tables."
        where = f"{difference.subject} on database {connection.alias!r}"
        raise FluError(f"The trigger of {where} is still {difference.state}: {why}. {way_out}") from error


@contextlib.contextmanager
def _short_waits(connection: BaseDatabaseWrapper) -> Iterator[None]:
    """A migration's transaction goes on afterwards, with its own limit."""
    ((before,),) = raw_query(connection, "SHOW lock_timeout")
    raw_query(connection, f"SET LOCAL lock_timeout = '{LOCK_SECONDS}s'")
    yield
    raw_query(connection, f"SET LOCAL lock_timeout = {literal(before)}")


def _obstacles(survey: Survey) -> Iterator[Difference]:
    migrate = f"Let any router admit them, and run {migrate_command(survey.connection.alias)}."
    for entity in survey.entities:
        label = entity.model._meta.label
        if not all(survey.tables[model].is_table for model in models_of(entity) if model in survey.tables):
            way_out = "Track a model of the table beneath it, or give this one capture='orm'."
            yield Difference(label, "impossible", obstacle=f"It is on a view or a foreign table. {way_out}")
        elif entity.model in survey.tables and not survey.has_outbox:
            yield Difference(label, "missing", obstacle=f"It needs flu_django's tables. {migrate}")
        elif (table := survey.tables.get(entity.model)) and not all(map(table.column_of, entity.root_key)):
            way_out = f"Run {manage('migrate', '--database', survey.connection.alias)}."
            yield Difference(label, "out of date", obstacle=f"Its table lacks the primary key's column. {way_out}")


def _of_wanted(survey: Survey, wanted: Iterable[Function]) -> Iterator[Difference]:
    installed = {function.sql: function for function in survey.installed}
    for function in wanted:
        found = installed.get(function.sql)
        statements = [
            f"INSERT INTO {survey.tables[TriggerLayout].sql} (digest, description)\n"
            f"VALUES ('{layout.digest}', {literal(layout.description)}) ON CONFLICT DO NOTHING"
            for layout in function.layouts
            if layout.digest not in survey.layouts
        ]
        if not found or found.source != function.source:  # Replacing a function locks no table.
            statements += [function.definition, *_grants(function)]
        behind = [survey.behind.get(trigger.place) for trigger in function.triggers]
        statements += [
            trigger.definition
            for trigger, own in zip(function.triggers, behind, strict=True)
            if not own or own is not found
        ]
        statements += map(_drop, _doubles(survey, function))
        parts = {part.oid for part in function.table.parts}
        disabled = [each for each in (found.triggers if found else ()) if each.table in parts and not each.is_enabled]
        statements += [f"ALTER TABLE {each.table_sql} ENABLE TRIGGER {identifier(each.name)}" for each in disabled]
        if statements:
            label = function.model._meta.label
            yield Difference(
                label, "missing" if None in behind else "disabled" if disabled else "out of date", statements
            )


def _doubles(survey: Survey, function: Function) -> list[InstalledTrigger]:
    """A table that has become a partition has its parent's trigger, and would report each row once more by its own."""
    partitions = {part.oid for part in function.table.parts if part.is_partition}
    partitions -= {table.oid for table in survey.tables.values()}
    is_for_rows = any(trigger.place[1] == ROWS for trigger in function.triggers)
    return [each for (oid, kind), each in survey.triggers.items() if is_for_rows and kind == ROWS and oid in partitions]


def _drop(trigger: InstalledTrigger) -> str:
    return f"DROP TRIGGER IF EXISTS {identifier(trigger.name)} ON {trigger.table_sql}"


def _grants(function: Function) -> Iterator[str]:
    """Whoever may execute it could put it on a table of their own. The table's owner needs to, for a new partition."""
    yield f"REVOKE ALL ON FUNCTION {function.sql}() FROM PUBLIC"
    if function.table.owner_sql:
        yield f"GRANT EXECUTE ON FUNCTION {function.sql}() TO {function.table.owner_sql}"


def _ours(installed: list[InstalledFunction]) -> list[InstalledFunction]:
    return [function for function in installed if function.application == application_mark()]


def _of_surplus(survey: Survey, wanted: list[Function]) -> Iterator[Difference]:
    replaced = {trigger.place for function in wanted for trigger in function.triggers}
    replaced |= {trigger.place for function in wanted for trigger in _doubles(survey, function)}
    ours = _ours(survey.installed)
    left = {each for function in ours for each in function.triggers if not (each.is_clone or each.place in replaced)}
    surplus = _unwanted(survey, wanted, left) if left else set()
    for function in ours:
        own = [trigger for trigger in function.triggers if trigger in left]
        stays = not surplus.issuperset(own) or any(each.sql == function.sql for each in wanted)
        yield from _removal(function, [trigger for trigger in own if trigger in surplus], stays=stays)


def _unwanted(survey: Survey, wanted: list[Function], left: set[InstalledTrigger]) -> set[InstalledTrigger]:
    """Of the triggers that nothing replaces, those that may go. It reads the table of every model in the project."""
    asked_for = {model for entity in survey.entities for model in models_of(entity)}
    # Such a table has a migration ahead of it, and keeps its trigger meanwhile.
    unserved = asked_for - {function.model for function in wanted}
    undecided = _oids(table for model, table in survey.tables.items() if model in unserved)
    known = _oids(read_tables(survey.connection, apps.get_models(include_auto_created=True)).values())
    # So may one that no model has, under its former name. One outside the search path is another tenant's.
    awaits_a_table = any(
        model not in survey.tables and model._meta.can_migrate(survey.connection)
        for model in asked_for
        if router.allow_migrate_model(survey.connection.alias, model)
    )
    return {
        trigger
        for trigger in left
        if trigger.table not in undecided
        and (trigger.table in known or (trigger.is_on_search_path and not awaits_a_table))
    }


def _oids(tables: Iterable[Table]) -> set[int]:
    return {part.oid for table in tables for part in table.parts}


def _removal(
    function: InstalledFunction, triggers: list[InstalledTrigger], *, stays: bool = False
) -> Iterator[Difference]:
    triggers = [trigger for trigger in triggers if not trigger.is_clone]
    for table in dict.fromkeys(trigger.table_sql for trigger in triggers):
        yield Difference(table, "not wanted", [_drop(trigger) for trigger in triggers if trigger.table_sql == table])
    if not stays:
        yield Difference(function.sql, "unused", [f"DROP FUNCTION IF EXISTS {function.sql}()"])
