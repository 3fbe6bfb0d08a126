"""The JSON Schema of an entity's events. It describes what `capture.build.events` writes."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

from flu_django.capture.build.columns import wire_names
from flu_django.capture.build.entities import Entity
from flu_django.capture.meta import AnyField, pk_fields
from flu_django.contract.values import Schema, value_schema
from flu_django.events.event import ENTITY_CHANGE, STATUSES

_NULL = {"type": "null"}


def _object(properties: dict[str, Any], required: Iterable[str] = ()) -> Schema:
    schema = {"type": "object", "properties": properties}
    return {**schema, "required": names} if (names := list(required)) else schema


def _array(items: Schema | list[Schema], length: int) -> Schema:
    return {"type": "array", "items": items, "minItems": length, "maxItems": length}


META = _object(
    {
        "id": {"type": "string", "format": "uuid", "description": "A repeat has the same id."},
        "name": {"type": "string"},
        "emitter": {"type": "string"},
        "timestamp": {"type": "string", "format": "date-time"},
        "kind": {"const": ENTITY_CHANGE},
        "status": {"enum": STATUSES},
        "key": {"type": "string", "description": "Shared by the events of one row."},
        "sequence": {"type": "integer", "description": "Rises along one row's events. Under outbox delivery only."},
        "requestId": {"type": "string"},
        "requestMetadata": {"type": "object"},
        "causationId": {"type": "string", "description": "The event whose handler caused this one."},
        "traceparent": {"type": "string", "description": "W3C trace context."},
        "tracestate": {"type": "string", "description": "W3C trace context."},
    },
    ["id", "name", "emitter", "timestamp", "kind", "status"],
)


def data_schema(entities: Sequence[Entity], action: str) -> Schema:
    """The `data` of an event. Several models may share one entity name, each with options of its own."""
    properties = {
        "entityId": _either(map(_entity_id, entities)),
        "entityName": {"const": entities[0].name},
        "actionName": {"const": action},
        "changes": _changes(entities, action),
        "associations": _section(entities, lambda entity: _values(entity, entity.associations)),
        "userMetadata": {"type": "object"},
        "requestId": {"type": ["string", "null"]},
        "requestMetadata": {"type": "object"},
    }
    required = list(properties)
    if action == "create":
        properties["nulls"] = {"type": "array", "items": {"type": "string"}, "description": "The fields that are null."}
    if action == "update" and any(entity.relations for entity in entities):
        links = _section(entities, _links)["properties"]
        properties["relations"] = _object({name: _link_lists(value) for name, value in links.items()})
    if snapshots := [entity for entity in entities if entity.options.snapshot]:
        properties["state"] = _section(snapshots, lambda entity: _values(entity, entity.state))
        required += ["state"] if len(snapshots) == len(entities) else []
    return _object(properties, required)


def _changes(entities: Sequence[Entity], action: str) -> Schema:
    if action == "destroy":
        keys = _section(entities, lambda entity: {_name(entity, entity.model._meta.pk): _entity_id(entity)})
        return keys | {"properties": {name: _array([key, _NULL], 2) for name, key in keys["properties"].items()}}
    tracked = _section(entities, lambda entity: _values(entity, entity.tracked))
    values = tracked["properties"]
    if action == "update":
        return _object({name: _array(value, 2) for name, value in values.items()})
    # A create leaves out what is null, so only the rest is sure to be there.
    never_null = [name for name in tracked.get("required", ()) if _is_never_null(values[name])]
    return _object({name: _array([_NULL, value], 2) for name, value in values.items()}, never_null)


def _is_never_null(schema: Schema) -> bool:
    return all(isinstance(branch.get("type"), str) for branch in schema.get("anyOf", [schema]))


def _name(entity: Entity, field: AnyField) -> str:
    return wire_names(entity.model)[field.attname]


def _entity_id(entity: Entity) -> Schema:
    parts = [value_schema(field, masked=entity.masks(field)) for field in pk_fields(entity.model)]
    return _array(parts, len(parts)) if entity.model._meta.is_composite_pk else parts[0]


def _values(entity: Entity, fields: Iterable[AnyField]) -> dict[str, Schema]:
    return {
        _name(entity, field): value_schema(field, masked=entity.masks(field))
        | ({"description": str(field.help_text)} if field.help_text else {})
        for field in fields
    }


def _links(entity: Entity) -> dict[str, Schema]:
    return {
        _name(entity, relation.field): value_schema(
            relation.target, masked=entity.masks(relation.field), nullable=False
        )
        for relation in entity.relations
    }


def _link_lists(target: Schema) -> Schema:
    lists = {side: {"type": "array", "items": target} for side in ("added", "removed")}
    return _object(lists, lists)


def _section(entities: Sequence[Entity], values_of: Callable[[Entity], dict[str, Schema]]) -> Schema:
    """An object with the values that any of the entities has. Those that all have are required."""
    variants = [values_of(entity) for entity in entities]
    names = sorted({name for variant in variants for name in variant})
    return _object(
        {name: _either(variant[name] for variant in variants if name in variant) for name in names},
        [name for name in names if all(name in variant for variant in variants)],
    )


def _either(schemas: Iterable[Schema]) -> Schema:
    distinct: list[Schema] = []
    for schema in schemas:
        if schema not in distinct:
            distinct.append(schema)
    return distinct[0] if len(distinct) == 1 else {"anyOf": distinct}
