"""A stored event under today's masks, for showing it or sending it again."""

from collections.abc import Callable
from typing import Any

from flu_django.capture.build.columns import columns_for
from flu_django.capture.build.entities import Entity
from flu_django.capture.build.lookup import entities_by_name, fields_by_name
from flu_django.capture.build.registry import derived
from flu_django.capture.requests.urls import Masker
from flu_django.events import wire
from flu_django.events.event import ENTITY_CHANGE
from flu_django.events.names import FILTERED, hides, mask_keys
from flu_django.exceptions import InvalidEventError

# Gives what an event may show of a field's value.
Show = Callable[[str, Any], Any]


def remasked(body: bytes) -> bytes:
    """The very same bytes, unless they hold something that is masked by now. They need not be an event."""
    try:
        document = wire.parse(body)
        match document:
            case {"meta": {"kind": str(kind)} as meta, "data": dict(data)}:
                masked = {**document, "meta": meta | _masked_part(meta, "requestMetadata"), "data": _data(kind, data)}
            case _:
                masked = mask_keys(document)
        return body if masked == document else wire.dump(masked)
    except (InvalidEventError, RecursionError):
        return body


def _masked_part(section: dict[str, Any], *names: str) -> dict[str, Any]:
    return {name: mask_keys(section[name]) for name in names if name in section}


def _data(kind: str, data: dict[str, Any]) -> Any:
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
                | _change(data, entities_by_name().get(name))
            )
    return mask_keys(data)


def _change(data: dict[str, Any], entity: Entity | None) -> dict[str, Any]:
    masks = _masks_of(entity) if entity else {}

    def show(name: str, value: Any) -> Any:
        is_hidden = masks[name] and value is not None if name in masks else hides(name, value)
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


@derived
def _masks_of(entity: Entity) -> dict[str, bool]:
    return {name: entity.masks(field) for name, field in fields_by_name(entity.model).items()}
