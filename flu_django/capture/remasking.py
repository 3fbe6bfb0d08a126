"""A stored event under today's masks, for showing it or sending it again."""

from collections.abc import Callable
from datetime import UTC, datetime
from typing import Any

from flu_django.capture.build.columns import columns_for
from flu_django.capture.build.entities import Entity
from flu_django.capture.build.lookup import entities_by_name, fields_by_name
from flu_django.capture.build.registry import derived, tracked_entities
from flu_django.capture.meta import AnyField
from flu_django.capture.requests.urls import Masker
from flu_django.events import wire
from flu_django.events.event import ENTITY_CHANGE
from flu_django.events.names import FILTERED, hides, mask_keys, snake_case
from flu_django.exceptions import InvalidEventError

# Gives what an event may show of a field's value.
Show = Callable[[str, Any], Any]


def remasked(body: bytes) -> bytes:
    """The very same bytes, unless they hold something that is masked by now. They need not be an event."""
    try:
        document = wire.parse(body)
        match document:
            case {"meta": {"kind": str(kind)} as meta, "data": dict(data)}:
                masked = {
                    **document,
                    "meta": meta | _masked_part(meta, "requestMetadata"),
                    "data": _data(kind, meta, data),
                }
            case _:
                masked = mask_keys(document)
        return body if masked == document else wire.dump(masked)
    except (InvalidEventError, RecursionError):
        return body


def _masked_part(section: dict[str, Any], *names: str) -> dict[str, Any]:
    return {name: mask_keys(section[name]) for name in names if name in section}


def _data(kind: str, meta: dict[str, Any], data: dict[str, Any]) -> Any:
    match kind, data:
        case "request", {"params": dict(params), "path": str(path)}:
            masker = Masker()
            return (
                data | _masked_part(data, "userMetadata") | {"params": masker.params(params), "path": masker.link(path)}
            )
        case _, {"entityName": str(name)} if kind == ENTITY_CHANGE:
            return (
                data
                | _masked_part(data, "userMetadata", "requestMetadata")
                | _change(data, _entities().get(name), _time_of(meta))
            )
    return mask_keys(data)


def _change(data: dict[str, Any], entity: Entity | None, at: datetime) -> dict[str, Any]:
    fields, hidden = (fields_by_name(entity.model, at), _hidden_fields(entity)) if entity else ({}, set())

    def show(name: str, value: Any) -> Any:
        is_hidden = value is not None and not hidden.isdisjoint(fields[name]) if name in fields else hides(name, value)
        return FILTERED if is_hidden else mask_keys(value)

    def show_each(name: str, values: Any) -> Any:
        """Of a pair, or of the links that were added and removed."""
        if isinstance(values, dict):
            return {side: show_each(name, links) for side, links in values.items()}
        return [show(name, value) for value in values] if isinstance(values, list) else show(name, values)

    parts: dict[str, Show] = {"changes": show_each, "relations": show_each, "associations": show, "state": show}
    masked = {
        part: {name: shown(name, value) for name, value in data[part].items()}
        for part, shown in parts.items()
        if isinstance(data.get(part), dict)
    }
    key, given = columns_for(entity.model).pk if entity else [], data.get("entityId")
    if len(key) > 1 and isinstance(given, list):
        return {**masked, "entityId": [show(column.name, part) for column, part in zip(key, given, strict=False)]}
    return {**masked, "entityId": show(key[0].name, given)} if key and given is not None else masked


def _time_of(meta: dict[str, Any]) -> datetime:
    try:
        return datetime.fromisoformat(meta["timestamp"])
    except (KeyError, TypeError, ValueError):
        return datetime.min.replace(tzinfo=UTC)


@derived
def _entities() -> dict[str, Entity]:
    """Also by the name that each had before it was given one with `entity`."""
    return {snake_case(entity.model.__name__): entity for entity in tracked_entities()} | entities_by_name()


@derived
def _hidden_fields(entity: Entity) -> set[AnyField]:
    """An event tells its row's key even if that is excluded."""
    fields = (*entity.model._meta.fields, *entity.model._meta.many_to_many)
    return {*filter(entity.masks, fields), *entity.excluded} - {
        column.field for column in columns_for(entity.model).pk if not column.masked
    }
