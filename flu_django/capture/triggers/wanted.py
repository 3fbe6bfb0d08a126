"""The functions and triggers that the tracked models call for, on the tables as they are now."""

import hashlib
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

from django.apps import apps
from django.db.backends.base.base import BaseDatabaseWrapper
from django.db.migrations.executor import MigrationExecutor
from django.db.models import Model

from flu_django.capture.build.entities import Entity
from flu_django.capture.build.methods import TRIGGER_NAME, has_triggers
from flu_django.capture.build.registry import derived, tracked_entities
from flu_django.capture.build.relations import Relation
from flu_django.capture.triggers import catalog
from flu_django.capture.triggers.catalog import Part, Table
from flu_django.capture.triggers.comments import mute_marks
from flu_django.capture.triggers.layouts import Layout, describe_links, describe_rows, in_transition, parse_layout
from flu_django.capture.triggers.links import TRANSITIONS, LinkField, links_body
from flu_django.capture.triggers.records import literal
from flu_django.capture.triggers.rows import rows_body
from flu_django.conf import get_settings
from flu_django.db.raw import raw_query
from flu_django.models.outbox import OutboxEvent, TriggerLayout

ROWS = f"{TRIGGER_NAME}_rows_"
LINKS = {action: f"{TRIGGER_NAME}_links_{action.lower()}_" for action in TRANSITIONS}

# The text of these types depends on the writer's settings. Each that a function sets costs time, so it sets no more.
_SETTINGS = {
    "SET DateStyle = ISO": ("daterange", "tsrange", "tstzrange", "datemultirange", "tsmultirange", "tstzmultirange"),
    "SET IntervalStyle = postgres": ("interval",),
    "SET extra_float_digits = 1": ("real", "double precision"),
}


class Trigger(NamedTuple):
    place: tuple[int, str]
    definition: str


@dataclass
class Function:
    # Whose table it is for.
    model: type[Model]
    table: Table
    sql: str
    source: str
    layouts: list[Layout]
    triggers: list[Trigger]

    @property
    def definition(self) -> str:
        """It runs with its owner's rights, so that a role which writes to the table needs none on the outbox."""
        slots = [slot for layout in self.layouts for slot in (*layout.slots, layout.link) if slot]
        types = {slot.type.removesuffix("[]") for slot in slots}
        settings = "".join(f" {setting}" for setting, needy in _SETTINGS.items() if types.intersection(needy))
        return (
            f"CREATE OR REPLACE FUNCTION {self.sql}() RETURNS trigger LANGUAGE plpgsql\n"
            f"SECURITY DEFINER SET search_path = pg_catalog, pg_temp{settings} AS $flu${self.source}$flu$"
        )


@derived
def entities_with_triggers(using: str) -> list[Entity]:
    return [entity for entity in tracked_entities() if has_triggers(entity, using) and not entity.model._meta.proxy]


def models_of(entity: Entity) -> list[type[Model]]:
    """Those whose tables have triggers for it."""
    return [entity.model, *(relation.through for relation in entity.relations)]


def application_mark() -> str:
    """Projects may share a database, and each leaves the other's triggers alone."""
    return get_settings().application_name.encode().hex()


class Survey:
    """One reading of the catalog."""

    def __init__(
        self, connection: BaseDatabaseWrapper, entities: Sequence[Entity], earlier: Sequence[Table] | None = None
    ) -> None:
        """`earlier` is given while migrations run. It has tables as they were before the last statement."""
        self.connection = connection
        self.entities = entities
        self._migrating = earlier is not None
        self._earlier = {table.oid: table for table in earlier or ()}
        self._content_type = apps.all_models["contenttypes"].get("contenttype")
        models = [OutboxEvent, TriggerLayout, self._content_type, *(each for e in entities for each in models_of(e))]
        self.installed = catalog.read_functions(connection)
        self.tables = catalog.read_tables(connection, filter(None, models)) if entities else {}
        # With its newest column, which triggers write. Until that is there, those of an earlier release stay.
        outbox, origin = self.tables.get(OutboxEvent), OutboxEvent._meta.get_field("origin")
        self.has_outbox = bool(outbox and outbox.column_of(origin)) and TriggerLayout in self.tables
        # Both by a trigger's place.
        own = [(each, function) for function in self.installed for each in function.triggers if not each.is_clone]
        self.triggers = {trigger.place: trigger for trigger, _ in own}
        self.behind = {trigger.place: function for trigger, function in own}
        self.layouts = self._read_layouts() if self.has_outbox else {}

    def functions(self) -> Iterator[Function]:
        """None for a table that is missing, or that lacks its key for the moment."""
        if not self.has_outbox:
            return
        throughs: dict[type[Model], list[tuple[Entity, Relation]]] = defaultdict(list)
        for entity in self.entities:
            if (table := self._table_of(entity.model)) and (function := self._of_rows(entity, table)):
                yield function
            for relation in entity.relations:
                throughs[relation.through].append((entity, relation))
        for model, relations in throughs.items():
            if (table := self._table_of(model)) and (function := self._of_links(model, table, relations)):
                yield function

    def _table_of(self, model: type[Model]) -> Table | None:
        return table if (table := self.tables.get(model)) and table.is_table else None

    def _read_layouts(self) -> dict[str, str]:
        digests = [digest for function in self.installed for digest in function.layouts]
        sql = f"SELECT digest, description FROM {self.tables[TriggerLayout].sql.replace('%', '%%')}"
        return dict(raw_query(self.connection, f"{sql} WHERE digest = ANY(%s::text[])", [digests]))

    def _of_rows(self, entity: Entity, table: Table) -> Function | None:
        if not (layout := self._describe(entity, table)):
            return None
        body = rows_body(layout, table, self.tables[OutboxEvent].sql, mute_marks(entity.model))
        function = self._function(entity.model, table, ROWS, body, [layout])
        for part in (table.parts[0], *(child for child in table.parts[1:] if not child.is_partition)):
            self._attach(function, part, ROWS, "INSERT OR UPDATE OR DELETE", "FOR EACH ROW")
        return function

    def _describe(self, entity: Entity, table: Table) -> Layout | None:
        new, installed = describe_rows(entity, table), self.behind.get((table.oid, ROWS))
        description = installed and self.layouts.get(installed.layouts[0])
        if not (new and installed and description and (old := parse_layout(description))):
            return new if entity.name else None
        if not entity.name and installed.application != application_mark():
            return None
        names = {kind.number: name for name, kind in table.columns.items()}
        earlier = self._earlier.get(table.oid, table).columns
        careful = in_transition(
            entity, new, old, table, {name: names.get(kind.number, "") for name, kind in earlier.items()}
        )
        if careful == new or self._migrating or not all(map(table.column_of, entity.model._meta.concrete_fields)):
            return careful
        return careful if entity.model._meta.app_label in self._unmigrated_apps else new

    @cached_property
    def _unmigrated_apps(self) -> set[str]:
        executor = MigrationExecutor(self.connection)
        return {migration.app_label for migration, _ in executor.migration_plan(executor.loader.graph.leaf_nodes())}

    def _of_links(self, model: type[Model], table: Table, relations: list[tuple[Entity, Relation]]) -> Function | None:
        content_types = self.tables.get(self._content_type) if self._content_type else None
        fields = [
            LinkField(relation, layout, owner, mute_marks(entity.model, model))
            for entity, relation in relations
            if (owner := self._table_of(entity.model))
            and (rows := self._describe(entity, owner))
            and (layout := describe_links(entity, rows, owner, relation, table))
            and (content_types or not relation.content_type)
            and (layout := layout if relation.field in entity.known else self._as_installed(layout, table))
        ]
        # An owner's table may be about to get its new name, and until then the installed function knows better.
        is_installed = (table.oid, LINKS["INSERT"]) in self.behind
        if not fields or (len(fields) < len(relations) and self._migrating and is_installed):
            return None
        body = links_body(fields, table, content_types, self.tables[OutboxEvent].sql)
        function = self._function(model, table, LINKS["INSERT"], body, [field.layout for field in fields])
        for part in table.parts:  # A statement fires the triggers of the one table that it names.
            for action, sides in TRANSITIONS.items():
                transitions = " ".join(f"{side} TABLE AS flu_{side.lower()}" for side in sides)
                self._attach(function, part, LINKS[action], action, f"REFERENCING {transitions} FOR EACH STATEMENT")
        return function

    def _as_installed(self, layout: Layout, through: Table) -> Layout | None:
        """For links that the new code does not have. They are reported if they have been so far, and as before."""
        installed = self.behind.get((through.oid, LINKS["INSERT"]))
        descriptions = filter(None, map(self.layouts.get, installed.layouts if installed else ()))
        if not (layout.link and (links := [old.link for old in map(parse_layout, descriptions) if old and old.link])):
            return None
        return replace(layout, link=replace(layout.link, masked=any(link.masked for link in links)))

    def _function(self, model: type[Model], table: Table, kind: str, body: str, layouts: list[Layout]) -> Function:
        heading = " ".join([application_mark(), *(layout.digest for layout in layouts)])
        source = f"{catalog.HEADING}{heading}\n{body}\n"
        return Function(model, table, self._name_for(table, kind), source, layouts, [])

    def _name_for(self, table: Table, kind: str) -> str:
        """A function stays with its table when that is renamed, and is not passed on with the table's name."""
        found, parts = self.behind.get((table.oid, kind)), {part.oid for part in table.parts}
        if found and all(trigger.table in parts for trigger in found.triggers):  # A copied schema may share it.
            return found.sql
        digest = hashlib.blake2b(f"{kind}{table.oid}{table.sql}".encode(), digest_size=8).hexdigest()
        return f"{self.tables[OutboxEvent].schema_sql}.{catalog.FUNCTION_PREFIX}{digest}"

    def _attach(self, function: Function, table: Part, kind: str, actions: str, level: str) -> None:
        # No two tables share a name, or one could not become a partition of the other.
        name = found.name if (found := self.triggers.get((table.oid, kind))) else f"{kind}{table.oid}"
        # Always true. It makes the trigger depend on our tables, so that it cannot outlast them and fail every write.
        ours = ", ".join(f"{literal(self.tables[model].sql)}::regclass" for model in (OutboxEvent, TriggerLayout))
        definition = (
            f'CREATE OR REPLACE TRIGGER "{name}" AFTER {actions} ON {table.sql} {level}\n'
            f"WHEN (coalesce({ours}) IS NOT NULL) EXECUTE FUNCTION {function.sql}()"
        )
        function.triggers.append(Trigger((table.oid, kind), definition))
