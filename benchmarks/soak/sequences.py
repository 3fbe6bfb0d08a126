"""The rule that any consumer may copy by: each field and each link keeps the value with the highest `meta.sequence`."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any

# A counter with the name of a field, or with a tag. The value of the latter is whether they are linked.
Cell = tuple[int, str | int]


def count_miscopied(events: Iterable[Mapping[str, Any]], start: Mapping[Cell, Any], end: Mapping[Cell, Any]) -> int:
    """How many cells can differ from `end` in a copy of `start`, in some order of the events."""
    # Order matters only between equal sequences, so keeping every value of a tie covers all orders.
    kept = {cell: (-1, {value}) for cell, value in start.items()}
    for event in events:
        sequence = sequence_of(event)
        for cell, value in _cells_in(event["data"]):
            if cell not in kept or sequence > kept[cell][0]:
                kept[cell] = sequence, {value}
            elif sequence == kept[cell][0]:
                kept[cell][1].add(value)
    return sum(values != {end.get(cell)} for cell, (_, values) in kept.items())


def sequence_of(event: Mapping[str, Any]) -> int:
    return event["meta"].get("sequence", 0)


def _cells_in(data: Mapping[str, Any]) -> Iterator[tuple[Cell, Any]]:
    counter = data["entityId"]
    for field, (_, after) in data["changes"].items():
        yield (counter, field), after
    for tags in data.get("relations", {}).values():
        yield from (((counter, tag), False) for tag in tags["removed"])
        yield from (((counter, tag), True) for tag in tags["added"])
