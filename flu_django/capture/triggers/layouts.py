"""What one version of a trigger records, and all that its events need besides.

A row may wait in the outbox while its model is changed or removed, so the sender goes by this and not by the model.
"""

import hashlib
import json
from collections.abc import Iterable, Mapping
from dataclasses import asdict, dataclass, replace
from functools import cached_property
from typing import Self

from django.db.models import Field, JSONField

from flu_django.capture.build.columns import Column, Columns, shown_columns, wire_names
from flu_django.capture.build.entities import Entity
from flu_django.capture.build.options import emitter_of
from flu_django.capture.build.relations import Relation
from flu_django.capture.meta import AnyField, stored_as
from flu_django.capture.triggers.catalog import ColumnType, Table
from flu_django.conf import get_settings
from flu_django.events.names import segment

# Of a layout, and of the rows that name it. Raise it with any change that an older sender would misread.
FORMAT = 1

_STOCK_MODULES = ("django.db.", "django.contrib.postgres.")
_READING_METHODS = ("from_db_value", "get_col", "get_db_converters", "select_format")


@dataclass(frozen=True)
class Slot:
    """A column. In a record, its key is its position in the layout."""

    column: str
    attname: str
    # As events spell it.
    name: str
    # The parts of an event that have it: "pk", "tracked", "associations" and "state".
    roles: list[str]
    masked: bool
    automatic: bool
    # The class of a field that converts its own values, which only the sender's code can do.
    custom: str
    # The column is cast to `written_as`, if that is given. It is read back as `type`, in the form of a stock field:
    # "plain", "json", "range" or "ranges".
    written_as: str = ""
    type: str = ""
    form: str = "plain"

    @property
    def is_context(self) -> bool:
        """Whether events show it also when it has not changed."""
        return self.roles != ["tracked"]

    def typed(self, kind: ColumnType) -> Self:
        form = "json" if kind.name in ("json", "jsonb", "hstore") else "plain"
        if kind.is_range and kind.is_built_in:
            form = "ranges" if kind.is_array else "range"
        if self.custom:
            # An extension's cast to JSON may lose something, and its type could not read that back.
            return replace(self, form=form, type=kind.sql, written_as="" if kind.is_built_in else "text")
        if form == "json" or kind.is_built_in:
            return replace(self, form=form, type="jsonb" if form == "json" else kind.sql, written_as="")
        text = "text[]" if kind.is_array else "text"  # As a driver gives a type that it does not know.
        return replace(self, form=form, type=text, written_as=text)


@dataclass(frozen=True)
class Layout:
    model: str
    entity: str
    root: str
    emitter: str
    pk_name: str
    # The attributes of the primary key, in its order.
    pk: list[str]
    snapshot: bool
    slots: list[Slot]
    # The model's other columns.
    omitted: list[str]
    # In the layout of a many-to-many field: the other end of a link, with the field's name as its attribute.
    link: Slot | None = None

    @cached_property
    def description(self) -> str:
        return json.dumps({"format": FORMAT, **asdict(self)})

    @cached_property
    def digest(self) -> str:
        return hashlib.blake2b(self.description.encode(), digest_size=8).hexdigest()


def parse_layout(description: str) -> Layout | None:
    """None for one that a later release wrote."""
    given = json.loads(description)
    if given.pop("format") != FORMAT:
        return None
    slots, link = [Slot(**slot) for slot in given["slots"]], given["link"] and Slot(**given["link"])
    return Layout(**given | {"slots": slots, "link": link})


def describe_rows(entity: Entity, table: Table) -> Layout | None:
    """With the columns that the table has now, or None if that lacks the key."""
    columns, fields = shown_columns(entity), [field for field in entity.known if not field.many_to_many]
    if not all(table.column_of(column.field) for column in columns.pk):
        return None
    slots = _slots(columns, fields, table)
    shown = {slot.column for slot in slots}
    return Layout(
        entity.label,
        columns.entity_name,
        columns.root_name,
        segment(str(emitter_of(entity.options.emitter) or get_settings().application_name)),
        columns.pk_name,
        [column.attname for column in columns.pk],
        entity.options.snapshot,
        slots,
        [name for name in map(table.column_of, fields) if name and name not in shown],
    )


def in_transition(entity: Entity, new: Layout, old: Layout, table: Table, renamed: Mapping[str, str]) -> Layout:
    """For a table that its migrations have yet to bring from the old model to the new.

    A column may still be another field's than its name says, so it is hidden if either model hides it. One that only
    the old model knows goes on being reported. `renamed` has the present names of columns, by those in `old`.
    """
    former = {renamed.get(slot.column, slot.column): slot for slot in old.slots}
    names = wire_names(entity.model)
    for field in set(entity.model._meta.concrete_fields).difference(entity.known):
        if (column := table.column_of(field)) and column in former:
            former[column] = replace(former[column], attname=field.attname, name=names[field.attname])
    if not entity.name:  # The new code does not track it.
        new = replace(new, entity=old.entity, root=old.root, emitter=old.emitter, snapshot=old.snapshot)
    omitted = {*new.omitted, *(renamed.get(name, name) for name in old.omitted)} & table.columns.keys()
    slots = [
        replace(slot, masked=True, custom="").typed(table.columns[slot.column])
        if slot.column in former and former[slot.column].masked and "pk" not in slot.roles
        else slot
        for slot in new.slots
        if slot.column not in omitted or "pk" in slot.roles
    ]
    unclaimed = table.columns.keys() - omitted - {slot.column for slot in slots}
    taken = {slot.attname for slot in slots}
    slots += [
        replace(slot, column=name).typed(table.columns[name])
        for name, slot in former.items()
        if name in unclaimed and slot.attname not in taken and "pk" not in slot.roles
    ]
    return replace(new, slots=slots, omitted=[*new.omitted, *sorted(omitted.difference(new.omitted))])


def describe_links(entity: Entity, rows: Layout, table: Table, relation: Relation, through: Table) -> Layout | None:
    """`rows` is the layout of the owner's table. None while either table lacks a column that links hang on."""
    target = through.column_of(relation.target)
    if not (target and table.column_of(relation.owner_key) and all(map(through.column_of, relation.ends))):
        return None
    link = _slot(shown_columns(entity).links[relation.field.name], target, [], through)
    slots = [slot for slot in rows.slots if slot.is_context]
    return replace(rows, slots=slots, link=replace(link, attname=relation.field.name))


def custom_class(field: AnyField) -> str:
    """The path of a field's class, or nothing if its values are read as a stock field's are."""
    stored = stored_as(field)
    kind = type(stored)
    stock = next(base for base in kind.__mro__ if base.__module__.startswith(_STOCK_MODULES))
    is_custom = (
        stock is Field
        or any(getattr(kind, method, None) is not getattr(stock, method, None) for method in _READING_METHODS)
        or (isinstance(stored, JSONField) and stored.decoder)
        or (not hasattr(stored, "range_type") and hasattr(stored, "base_field") and custom_class(stored.base_field))
    )
    return f"{kind.__module__}.{kind.__qualname__}" if is_custom else ""


def _slots(columns: Columns, fields: Iterable[AnyField], table: Table) -> list[Slot]:
    parts = {"pk": columns.pk, "tracked": columns.tracked, "associations": columns.associations, "state": columns.state}
    shown = {role: {column.attname: column for column in part or ()} for role, part in parts.items()}
    slots = []
    for field in fields:
        roles = [role for role, part in shown.items() if field.attname in part]
        if roles and (name := table.column_of(field)):
            slots.append(_slot(shown[roles[0]][field.attname], name, roles, table))
    return slots


def _slot(column: Column, name: str, roles: list[str], table: Table) -> Slot:
    custom = "" if column.masked else custom_class(column.field)
    slot = Slot(name, column.attname, column.name, roles, column.masked, bool(column.automatic), custom)
    return slot.typed(table.columns[name])
