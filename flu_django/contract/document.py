"""The AsyncAPI document. It depends on the models and the settings alone, so it can be committed."""

import re
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

from django.utils import translation

from flu_django.capture.build.entities import Entity
from flu_django.capture.build.options import fixed_emitter
from flu_django.capture.build.registry import tracked_entities
from flu_django.conf import get_settings
from flu_django.contract.payloads import META, data_schema
from flu_django.events.event import ACTIONS, ENTITY_CHANGE, STATUSES

Document = dict[str, Any]

GENERATOR = "flu schema"


@translation.override(None)
def build_document() -> Document:
    by_name: defaultdict[str, list[Entity]] = defaultdict(list)
    for entity in tracked_entities():
        by_name[entity.name].append(entity)
    channels = {
        identifier: _channel(identifier, entities, action)
        for name, entities in sorted(by_name.items())
        for action in ACTIONS
        for identifier in [f"{_identifier(name)}.{action}"]
    }
    return {
        "asyncapi": "3.0.0",
        "info": {"title": f"Model events of {get_settings().application_name}", "version": "1"},
        "x-generator": GENERATOR,
        "defaultContentType": "application/json",
        "channels": channels,
        "operations": {name: {"action": "send", "channel": {"$ref": f"#/channels/{name}"}} for name in channels},
        "components": {"schemas": {"meta": META}},
    }


def _identifier(name: str) -> str:
    """An entity's name in the characters that need no escaping in a reference."""
    return re.sub(r"[^A-Za-z0-9_]", lambda found: f"-{ord(found[0]):x}-", name)


def _channel(identifier: str, entities: Sequence[Entity], action: str) -> dict[str, Any]:
    settings = get_settings()
    name = f"{action} {entities[0].name}"
    parameters: dict[str, Any] = {"status": {"enum": STATUSES}}
    emitter, emitters = "{emitter}", _emitters(entities)
    if len(emitters) == 1:
        (emitter,) = emitters
    else:
        parameters["emitter"] = {"enum": emitters} if emitters else {"description": "Chosen for each event."}
    payload = {
        "type": "object",
        "properties": {"meta": {"$ref": "#/components/schemas/meta"}, "data": data_schema(entities, action)},
        "required": ["meta", "data"],
    }
    exchange = {"name": settings.exchange, "type": "topic", "durable": settings.exchange_durable}
    return {
        "address": f"{{status}}.{emitter}.{ENTITY_CHANGE}.{name}",
        "parameters": parameters,
        "bindings": {"amqp": {"is": "routingKey", "exchange": exchange, "bindingVersion": "0.3.0"}},
        "messages": {identifier: {"name": name, "payload": payload}},
    }


def _emitters(entities: Sequence[Entity]) -> list[str]:
    """Every emitter that the events can have, or none where a function chooses."""
    emitters = set()
    for entity in entities:
        if (emitter := fixed_emitter(entity.options.emitter)) is None:
            return []
        emitters.add(emitter)
    return sorted(emitters)
