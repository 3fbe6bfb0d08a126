"""Makes up a row of a tracked model from what a test says of it, and has capture describe its change."""

import contextlib
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from flu_django.capture.build.columns import columns_for
from flu_django.capture.build.draft import Draft
from flu_django.capture.build.entities import Entity
from flu_django.capture.build.events import describe, differences
from flu_django.capture.build.typos import fields_by_spelling, no_such_field
from flu_django.capture.changes import Change, Values
from flu_django.capture.meta import AnyField, lineage, parent_links, pk_fields
from flu_django.events.names import FILTERED
from flu_django.exceptions import InvalidEventError
from flu_django.testing.values import as_stored, default_of


class Parts(NamedTuple):
    """As the test gave them, each by the names of fields."""

    changes: Mapping[str, Sequence[Any]]
    associations: Mapping[str, Any]
    relations: Mapping[str, Mapping[str, Sequence[Any]]] | None
    state: Mapping[str, Any] | None


def choose_entity(entities: Sequence[Entity], parts: Parts) -> Entity:
    """The first that has all the fields, since models of several apps may share a name."""
    names = [name for part in parts for name in part or ()]
    lacking = {each: [name for name in names if name not in fields_by_spelling(each.model)] for each in entities}
    entity = min(entities, key=lambda each: len(lacking[each]))
    for name in lacking[entity]:
        raise InvalidEventError(
            f"{no_such_field(entity.model, name)} If this is another service's entity, pass its emitter=."
        )
    return entity


def describe_row(entity: Entity, action: str, entity_id: Any, parts: Parts) -> tuple[dict[str, Any], str | None]:
    """The event's data and its key."""
    pairs = _by_field(entity, parts.changes)
    given = _by_field(entity, parts.state or {}) | _by_field(entity, parts.associations)
    given |= {field: pair[action != "destroy"] for field, pair in pairs.items()}
    given |= _keys(entity, entity_id, given)
    row = _defaults(entity, given) | _stored(given, is_saved=action == "create")
    before = row | _stored({field: pair[0] for field, pair in pairs.items()}) if action == "update" else row
    for field, pair in pairs.items():
        if action == "update" and entity.masks(field) and list(pair) == [FILTERED, FILTERED]:
            before[field.attname] = "another secret"  # Equal values would be no change.
    change = Change(action, None, {} if action == "create" else before, {} if action == "destroy" else row)
    change.links = _links(entity, parts.relations or {})
    columns = columns_for(entity.model)
    failures: list[Exception] = []
    described = describe(columns, change, differences(columns, change, failures), Draft(), failures)
    if failures:
        raise failures[0]
    return described


def _by_field(entity: Entity, part: Mapping[str, Any], *, are_links: bool = False) -> dict[AnyField, Any]:
    found = {fields_by_spelling(entity.model)[name]: value for name, value in part.items()}
    for field in found:
        if bool(field.many_to_many) != are_links:
            raise InvalidEventError(f"{field} is in the wrong part: relations= is for the many-to-many fields.")
    return found


def _keys(entity: Entity, entity_id: Any, given: Mapping[AnyField, Any]) -> dict[AnyField, Any]:
    """The primary key, which a multi-table child shares with its parents."""
    meta, fields = entity.model._meta, pk_fields(entity.model)
    shared = [key for table in lineage(entity.model) for key in (*pk_fields(table), *parent_links(table))]
    if not meta.is_composite_pk:
        pk = next(each for each in (entity_id, *map(given.get, shared), 1) if each is not None)
        return {key: given.get(key, pk) for key in shared} | {meta.pk: pk}
    if entity_id is None:
        entity_id = given.get(meta.pk) or [given.get(field, 1) for field in fields]
    if not isinstance(entity_id, list | tuple) or len(entity_id) != len(fields):
        raise InvalidEventError(f"{meta.label} has a composite key, so its entity_id is a list of {len(fields)}.")
    return dict(zip(fields, entity_id, strict=True))


def _defaults(entity: Entity, given: Mapping[AnyField, Any]) -> Values:
    """A field whose value cannot be known is left out of the row, and so of the event."""
    values: Values = {}
    for field in dict.fromkeys([*entity.tracked, *entity.associations, *entity.state]):
        if field not in given:
            with contextlib.suppress(Exception):  # A default may need the database, which the test may forbid.
                values |= _stored({field: default_of(field)}, is_saved=True)
    return values


def _stored(values: Mapping[AnyField, Any], *, is_saved: bool = False) -> Values:
    return {each.attname: as_stored(each, value, is_saved=is_saved) for each, value in values.items() if each.concrete}


def _links(entity: Entity, relations: Mapping[str, Any]) -> dict[str, tuple[list[Any], list[Any]]]:
    given = _by_field(entity, relations, are_links=True)
    return {
        each.field.name: (
            [as_stored(each.target, key) for key in given[each.field]["added"]],
            [as_stored(each.target, key) for key in given[each.field]["removed"]],
        )
        for each in entity.relations
        if each.field in given
    }
