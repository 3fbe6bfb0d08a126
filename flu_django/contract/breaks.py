"""What a consumer of one document relied on, and would no longer get from another."""

from collections import defaultdict
from collections.abc import Iterator, Mapping

from flu_django.contract.limits import SIGNED, amount, exceeded
from flu_django.contract.promises import Promise, Value, one_of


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
            breaks.append(f"{entity}: the emitter changed from {one_of(before.emitters)} to {one_of(after.emitters)}")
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
        yield f"{name}: the type changed from {one_of(old.types)} to {one_of(new.types)}"
    else:
        for part in old.parts:
            if part in new.parts:
                yield from _compare_values(name + part, old.parts[part], new.parts[part])


def _removal(name: str, old: Mapping[str, object], new: Mapping[str, object]) -> str:
    twins = [added for added in new if added not in old and new[added] == old[name]]
    return f"removed, or renamed to {one_of(twins)}" if twins else "removed"


def find_widenings(old: Mapping[str, Promise], new: Mapping[str, Promise]) -> list[str]:
    """One sentence for each value that may no longer fit where a consumer stores it."""
    sentences = (
        f"{entity}.{sentence}"
        for entity, before in old.items()
        if entity in new
        for place, values in before.places.items()
        for name, value in values.items()
        if (after := new[entity].places.get(place, {}).get(name))
        for sentence in _compare_limits(name, value, after)
    )
    return list(dict.fromkeys(sentences))


def _compare_limits(name: str, old: Value, new: Value) -> Iterator[str]:
    for limit in exceeded(old.limits, new.limits):
        if limit == SIGNED:
            yield f"{name}: the value may now be negative"
        else:
            yield f"{name}: the value may now have {amount(new.limits, limit)}, up from {old.limits[limit]}"
    for part in old.parts:
        if part in new.parts:
            yield from _compare_limits(name + part, old.parts[part], new.parts[part])
