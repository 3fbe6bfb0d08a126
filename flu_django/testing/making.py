"""Events for a handler's tests, as they would arrive."""

from collections.abc import Iterable, Mapping, Sequence
from datetime import datetime
from typing import Any

from flu_django.capture.build.entities import Entity
from flu_django.capture.build.options import fixed_emitter
from flu_django.capture.build.registry import tracked_entities
from flu_django.capture.manual import checked_segment
from flu_django.conf import get_settings
from flu_django.conf.rules import suggest
from flu_django.events import wire
from flu_django.events.event import ACTIONS, ENTITY_CHANGE, Event
from flu_django.events.names import camelize, formerly_camelized, segment
from flu_django.events.values import AROUND_COLUMN, AROUND_DATA, AROUND_PART, to_json
from flu_django.exceptions import InvalidEventError


def make_event(
    name: str = "something happened",
    data: Mapping[str, Any] | None = None,
    *,
    kind: str | None = None,
    emitter: str | None = None,
    status: str = "new",
    key: str | None = None,
    entity_id: Any = None,
    changes: Mapping[str, Sequence[Any]] | None = None,
    associations: Mapping[str, Any] | None = None,
    relations: Mapping[str, Mapping[str, Sequence[Any]]] | None = None,
    state: Mapping[str, Any] | None = None,
    id: str | None = None,
    timestamp: datetime | None = None,
    sequence: int | None = None,
    request_id: str | None = None,
    request_metadata: Mapping[str, Any] | None = None,
    causation_id: str | None = None,
) -> Event:
    """An event that has been through the wire format, and is published nowhere.

    One named as "update order_line" is a model event, unless `data` or `kind` says otherwise.
    """
    name = checked_segment("name", name)
    action, _, entity = name.partition(" ")
    named_as_change = action in ACTIONS and bool(entity)
    described_as_change = any(part is not None for part in (entity_id, changes, associations, relations, state))
    if kind is None:
        kind = ENTITY_CHANGE if described_as_change or (named_as_change and data is None) else "manual"
    if (described_as_change or kind == ENTITY_CHANGE) and not (named_as_change and kind == ENTITY_CHANGE):
        raise InvalidEventError(
            f"{name!r} of kind {kind!r} is no model event, and only those have entity_id, changes, associations, "
            f"relations and state. Name it as 'update order_line', of kind {ENTITY_CHANGE!r}."
        )
    body = _json_object("data", data, AROUND_DATA)
    metadata = _json_object("request_metadata", request_metadata)
    if kind == ENTITY_CHANGE:
        entity_id = body.get("entityId", 1) if entity_id is None else to_json(entity_id)
        if key is None:
            key = f"{entity}:{','.join(map(str, entity_id)) if isinstance(entity_id, list) else entity_id}"
        parts = {"changes": _pairs(changes or {}), "associations": _json_object("associations", associations)}
        if relations is not None:
            parts["relations"] = _links(relations)
        if state is not None:
            parts["state"] = _json_object("state", state, AROUND_COLUMN - 1)
        _require_fields(entity, emitter, [changes, associations, relations, state])
        if changes is None and action == "destroy":
            parts["changes"] = _pairs({"id": [entity_id, None]})
        body = {
            "entityId": entity_id,
            "entityName": entity,
            "actionName": action,
            **parts,
            "userMetadata": {},
            "requestId": to_json(request_id),
            "requestMetadata": metadata,
            **body,
        }
    given = {
        "id": id,
        "timestamp": timestamp,
        "sequence": sequence,
        "requestId": request_id,
        "causationId": causation_id,
    }
    meta = {part: to_json(value) for part, value in given.items() if value is not None} | {"requestMetadata": metadata}
    emitter = segment(get_settings().application_name) if emitter is None else emitter
    kind, emitter, status = map(checked_segment, ("kind", "emitter", "status"), (kind, emitter, status))
    message = wire.encode(name, kind, emitter, body, meta, key=to_json(key), status=status)
    if message.fault:
        raise message.fault.error
    return wire.decode(message.body)


def _json_object(what: str, value: object, around: int = AROUND_PART) -> dict[str, Any]:
    if value is not None and not isinstance(value, Mapping):
        raise InvalidEventError(f"An event's {what} is a dict, not a {type(value).__name__}.")
    converted: dict[str, Any] = to_json(value or {}, around)
    return converted


def _links(relations: object) -> dict[str, Any]:
    sides = ("added", "removed")
    if not isinstance(relations, Mapping) or not all(
        isinstance(links, Mapping) and all(side in sides and isinstance(links[side], list | tuple) for side in links)
        for links in relations.values()
    ):
        raise InvalidEventError("Relations map each field to its links. Write relations={'tags': {'added': [1]}}.")
    whole = {field: {side: links.get(side, []) for side in sides} for field, links in relations.items()}
    return _json_object("relations", whole)


def _require_fields(entity: str, emitter: str | None, parts: Iterable[Mapping[str, Any] | None]) -> None:
    """A model is known if this project tracks it, unless the event is another emitter's."""
    models = [each.model for each in tracked_entities() if each.name == entity and _may_emit(each, emitter)]
    fields = [field for model in models for field in (*model._meta.concrete_fields, *model._meta.many_to_many)]
    names = {name for field in fields for name in (field.name, field.attname)}
    names |= {model._meta.pk.name for model in models}
    spellings = {spell(name) for name in names for spell in (str, camelize, formerly_camelized)}
    for name in (name for part in parts for name in part or ()):
        if models and name not in spellings:
            raise InvalidEventError(
                f"{models[0]._meta.label} has no field {name!r}. {suggest(name, sorted(names))} "
                "If this is another service's entity, pass its emitter=."
            )


def _may_emit(entity: Entity, emitter: str | None) -> bool:
    return emitter is None or emitter == fixed_emitter(entity.options.emitter)


def _pairs(changes: Mapping[str, Sequence[Any]]) -> dict[str, list[Any]]:
    if not isinstance(changes, Mapping) or not all(
        isinstance(pair, list | tuple) and len(pair) == 2 for pair in changes.values()
    ):
        raise InvalidEventError("Changes map each field to [before, after]. Write changes={'title': [None, 'Dune']}.")
    # Each side apart, so that masking hides the values and not the pair.
    sides = ({field: pair[side] for field, pair in changes.items()} for side in (0, 1))
    before, after = (to_json(values, AROUND_COLUMN - 1) for values in sides)
    return {field: [before[field], after[field]] for field in before}
