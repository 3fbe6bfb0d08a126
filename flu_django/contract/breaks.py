"""What a consumer of one document relied on, and would no longer get from another."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from flu_django.contract.document import Document
from flu_django.contract.values import Schema
from flu_django.events.names import FILTERED

_ANY_EMITTER = "a function's choice"
_TYPE_NAMES = {None: "JSON", "array": "list", "byte": "base64", "iso-duration": "duration", "time-local": "time"}


@dataclass(frozen=True)
class Value:
    # Empty where the value is always masked.
    types: frozenset[str]
    nullable: bool
    masked: bool
    # The items of a list, the bounds of a range, the parts of a composite key.
    parts: Mapping[str, "Value"]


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
        promise.emitters = set(map(str, emitter.get("enum", [_ANY_EMITTER])))
        for place, name, schema in _fields(data):
            promise.places[place][name] = _read_value(schema)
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


def _read_value(schema: Schema) -> Value:
    types, nullable, masked = set(), False, False
    parts: dict[str, Value] = {}
    for branch in schema.get("anyOf", [schema]):
        listed: Any = branch.get("type", [None, "null"])
        listed = listed if isinstance(listed, list) else [listed]
        nullable = nullable or branch.get("x-nullable", "null" in listed)
        if FILTERED in branch.get("enum", ()):
            masked = True
            continue
        name = branch.get("format", listed[0])
        if isinstance(items := branch.get("items"), list):
            name = f"key of {len(items)} parts"
            parts |= {f"[{index}]": _read_value(item) for index, item in enumerate(items)}
        elif inner := branch.get("properties", {}).get("lower", items):
            parts["[]"] = _read_value(inner)
        types.add(f"custom {branch['x-stored-as']}" if "x-stored-as" in branch else str(_TYPE_NAMES.get(name, name)))
    return Value(frozenset(types), nullable, masked, parts)


def find_breaks(old: Mapping[str, Promise], new: Mapping[str, Promise]) -> list[str]:
    """One sentence for each change that would break a consumer."""
    breaks: list[str] = []
    for entity, before in old.items():
        if (after := new.get(entity)) is None:
            breaks.append(f"{entity}: the entity was {_removal(entity, old, new)}")
            continue
        if before.exchange != after.exchange:
            breaks.append(f"{entity}: the exchange changed from {before.exchange} to {after.exchange}")
        if not before.emitters <= after.emitters:
            breaks.append(f"{entity}: the emitter changed from {_one_of(before.emitters)} to {_one_of(after.emitters)}")
        # A field may stand in several places, and one change to it is one break.
        places: defaultdict[str, list[str]] = defaultdict(list)
        for place, values in before.places.items():
            for sentence in _compare_fields(values, after.places.get(place, {})):
                places[sentence].append(place)
        for sentence, where in places.items():
            breaks.append(f"{entity}.{sentence}" + (f" (in {', '.join(sorted(where))})" if any(where) else ""))
    return breaks


def _compare_fields(old: Mapping[str, Value], new: Mapping[str, Value]) -> Iterator[str]:
    for name, before in old.items():
        if name in new:
            yield from _compare_values(name, before, new[name])
        else:
            yield f"{name}: the field was {_removal(name, old, new)}"


def _compare_values(name: str, old: Value, new: Value) -> Iterator[str]:
    if new.masked and not old.masked:
        yield f"{name}: the value is now masked"
    if new.nullable and not old.nullable:
        yield f"{name}: the value may now be null"
    if old.types and not new.types <= old.types:
        yield f"{name}: the type changed from {_one_of(old.types)} to {_one_of(new.types)}"
    else:
        for part in old.parts:
            if part in new.parts:
                yield from _compare_values(name + part, old.parts[part], new.parts[part])


def _removal(name: str, old: Mapping[str, object], new: Mapping[str, object]) -> str:
    twins = [added for added in new if added not in old and new[added] == old[name]]
    return f"removed, or renamed to {_one_of(twins)}" if twins else "removed"


def _one_of(names: Iterable[str]) -> str:
    return " or ".join(sorted(names))
