"""What a document says of each entity, in a form that can be compared."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from flu_django.contract.document import Document
from flu_django.contract.limits import Limits, read_limits
from flu_django.contract.values import Schema
from flu_django.events.names import FILTERED

ANY_EMITTER = "a function's choice"
_TYPE_NAMES = {None: "JSON", "array": "list", "byte": "base64", "iso-duration": "duration", "time-local": "time"}


@dataclass(frozen=True)
class Value:
    # Empty where the value is always masked.
    types: frozenset[str]
    nullable: bool
    masked: bool
    # The items of a list, the bounds of a range, the parts of a composite key.
    parts: Mapping[str, "Value"]
    # Not compared, since the documents of earlier releases have none.
    limits: Limits = field(compare=False)


@dataclass
class Promise:
    """All that a document says of one entity."""

    exchange: str = field(default="", compare=False)
    emitters: set[str] = field(default_factory=set, compare=False)
    # By place in `data`, then by field.
    places: defaultdict[str, dict[str, Value]] = field(default_factory=lambda: defaultdict(dict))


def read_promises(document: Document) -> dict[str, Promise]:
    promises: defaultdict[str, Promise] = defaultdict(Promise)
    for channel in document["channels"].values():
        (message,) = channel["messages"].values()
        data = message["payload"]["properties"]["data"]["properties"]
        promise = promises[str(data["entityName"]["const"])]
        promise.exchange = channel["bindings"]["amqp"]["exchange"]["name"]
        emitter = channel["parameters"].get("emitter", {"enum": [channel["address"].split(".")[1]]})
        promise.emitters = set(map(str, emitter.get("enum", [ANY_EMITTER])))
        for place, name, schema in _fields(data):
            promise.places[place][name] = read_value(schema)
    return dict(promises)


def _fields(data: Schema) -> Iterator[tuple[str, str, Schema]]:
    action = data["actionName"]["const"]
    yield "", "entityId", data["entityId"]
    for name, pair in data["changes"]["properties"].items():
        if action == "destroy":
            yield "a destroy's changes", name, pair["items"][0]
        elif action == "update":  # A create has the same fields.
            yield "changes", name, pair["items"]
    for place in ("associations", "state", "relations"):
        for name, schema in data.get(place, {}).get("properties", {}).items():
            yield place, name, schema["properties"]["added"]["items"] if place == "relations" else schema


def read_value(schema: Schema) -> Value:
    types, nullable, masked = set(), False, False
    parts: dict[str, Value] = {}
    for branch in (branches := schema.get("anyOf", [schema])):
        listed: Any = branch.get("type", [None, "null"])
        listed = listed if isinstance(listed, list) else [listed]
        nullable = nullable or branch.get("x-nullable", "null" in listed)
        if FILTERED in branch.get("enum", ()):
            masked = True
            continue
        name = branch.get("format", listed[0])
        if isinstance(items := branch.get("items"), list):
            name = f"key of {len(items)} parts"
            parts |= {f"[{index}]": read_value(item) for index, item in enumerate(items)}
        elif inner := branch.get("properties", {}).get("lower", items):
            parts["[]"] = read_value(inner)
        types.add(f"custom {branch['x-stored-as']}" if "x-stored-as" in branch else str(_TYPE_NAMES.get(name, name)))
    return Value(frozenset(types), nullable, masked, parts, read_limits(branches))


def lacks_limits(promises: Mapping[str, Promise]) -> bool:
    """Whether the document is from a release that wrote none."""
    values = (value for each in promises.values() for place in each.places.values() for value in place.values())
    return any(value.types & {"string", "integer", "decimal"} and not value.limits for value in values)


def one_of(names: Iterable[str]) -> str:
    return " or ".join(sorted(names))
