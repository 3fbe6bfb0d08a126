"""Events for a handler's tests, as they would arrive."""

from collections.abc import Mapping, Sequence
from datetime import datetime
from typing import Any

from flu_django.capture.build.options import fixed_emitter
from flu_django.capture.build.typos import own_entities
from flu_django.capture.manual import checked_segment
from flu_django.conf import get_settings
from flu_django.events import wire
from flu_django.events.event import ACTIONS, ENTITY_CHANGE, Event
from flu_django.events.names import segment
from flu_django.events.values import AROUND_COLUMN, AROUND_DATA, to_json
from flu_django.exceptions import InvalidEventError
from flu_django.testing.rows import Parts, choose_entity, describe_row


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

    One named as "update order_line" is a model event, unless `data` or `kind` says otherwise. If this project
    tracks that entity, the event is what capture would make of such a row.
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
    body = to_json(_mapping("data", data), AROUND_DATA)
    metadata = to_json(_mapping("request_metadata", request_metadata))
    if kind == ENTITY_CHANGE:
        entity_id = body.get("entityId") if entity_id is None else entity_id
        parts = Parts(
            _pairs(changes or {}),
            _mapping("associations", associations),
            None if relations is None else _links(relations),
            None if state is None else _mapping("state", state),
        )
        if tracked := own_entities(entity, emitter):
            known = choose_entity(tracked, parts)
            described, own_key = describe_row(known, action, entity_id, parts)
            emitter = fixed_emitter(known.options.emitter) if emitter is None else emitter
        else:
            described, own_key = _describe_unknown(entity, action, entity_id, parts)
        key = own_key if key is None else key
        body = described | {"userMetadata": {}, "requestId": to_json(request_id), "requestMetadata": metadata} | body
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


def _describe_unknown(entity: str, action: str, entity_id: Any, parts: Parts) -> tuple[dict[str, Any], str]:
    """The data and the key of an event whose model is another service's, so that its values are taken as given."""
    entity_id = 1 if entity_id is None else to_json(entity_id)
    pairs = parts.changes or ({"id": [entity_id, None]} if action == "destroy" else {})
    # Each side apart, so that masking hides the values and not the pair.
    sides = ({field: pair[side] for field, pair in pairs.items()} for side in (0, 1))
    before, after = (to_json(values, AROUND_COLUMN - 1) for values in sides)
    nulls = [field for field in after if action == "create" and after[field] is None]
    data = {
        "entityId": entity_id,
        "entityName": entity,
        "actionName": action,
        "changes": {field: [before[field], after[field]] for field in before if field not in nulls},
        "associations": to_json(parts.associations),
    }
    if nulls:
        data["nulls"] = nulls
    if parts.relations is not None:
        data["relations"] = to_json(parts.relations)
    if parts.state is not None:
        data["state"] = to_json(parts.state, AROUND_COLUMN - 1)
    return data, f"{entity}:{','.join(map(str, entity_id)) if isinstance(entity_id, list) else entity_id}"


def _mapping(what: str, value: object) -> Mapping[str, Any]:
    if value is not None and not isinstance(value, Mapping):
        raise InvalidEventError(f"An event's {what} is a dict, not a {type(value).__name__}.")
    return value or {}


def _links(relations: object) -> dict[str, Any]:
    sides = ("added", "removed")
    if not isinstance(relations, Mapping) or not all(
        isinstance(links, Mapping) and all(side in sides and isinstance(links[side], list | tuple) for side in links)
        for links in relations.values()
    ):
        raise InvalidEventError("Relations map each field to its links. Write relations={'tags': {'added': [1]}}.")
    return {field: {side: links.get(side, []) for side in sides} for field, links in relations.items()}


def _pairs(changes: Mapping[str, Sequence[Any]]) -> Mapping[str, Sequence[Any]]:
    if not isinstance(changes, Mapping) or not all(
        isinstance(pair, list | tuple) and len(pair) == 2 for pair in changes.values()
    ):
        raise InvalidEventError("Changes map each field to [before, after]. Write changes={'title': [None, 'Dune']}.")
    return changes
