"""The keys of the rows that belong to a row: those whose events point at it in `associations`, and so on down."""

import json
from collections.abc import Callable, Collection, Iterable, Iterator
from typing import Any

from django.db.models.functions import Length

from flu_django.broker.publisher import WINDOW_EVENTS, in_windows
from flu_django.capture.build.columns import columns_for
from flu_django.capture.build.registry import tracked_entities
from flu_django.consumers.jobs import key_of_event
from flu_django.events import wire
from flu_django.events.event import Event
from flu_django.events.names import camelize, snake_case
from flu_django.exceptions import InvalidEventError
from flu_django.operations.failures import Rows, with_bytes


class Associations:
    """What each association points at. Where no model here says so, `customer_id` points at a `customer`."""

    def __init__(self) -> None:
        # By the name of the entity that has it, and its own.
        self._targets: dict[tuple[str, str], str | None] = {}
        # By the entity that they point at: the foreign keys whose values do not tell its key.
        self._opaque: dict[str, set[str]] = {}
        for entity in tracked_entities():
            for column in columns_for(entity.model).associations:
                field: Any = column.field
                target = columns_for(field.related_model)
                is_opaque = column.masked or target.root_key[0].masked or not field.target_field.primary_key
                self._targets[entity.name, column.name] = None if is_opaque else target.root_name
                if is_opaque:
                    self._opaque.setdefault(target.root_name, set()).add(f"{field.model._meta.label}.{field.name}")

    def not_followed(self, keys: Iterable[str]) -> list[str]:
        return sorted({field for entity in _entities(keys) for field in self._opaque.get(entity, ())})

    def levels(self, keys: Collection[str], tables: Collection[Rows], note: Callable[[int], None]) -> list[set[str]]:
        """These keys, then those that point at them, and so on. Each level reads the tables once."""
        levels, seen = [set(keys)], set(keys)
        while True:
            pointing = with_bytes(*self._needles(levels[-1]))
            events = (event for table in tables for event in events_in(table.filter(pointing), note))
            found = {key_of_event(event) for _, event in events if not levels[-1].isdisjoint(self._keys_in(event))}
            if not (found := found - seen - {""}):
                return levels
            levels.append(found)
            seen |= found

    def _needles(self, keys: Iterable[str]) -> list[bytes]:
        entities = _entities(keys)
        names = {name for (_, name), target in self._targets.items() if target in entities}
        names |= {spell(f"{entity}_id") for entity in entities for spell in (str, camelize)}
        return [f'"{name}"'.encode() for name in sorted(names)]

    def _keys_in(self, event: Event) -> Iterator[str]:
        """Also the one that it pointed at before this change."""
        for name, value in event.associations.items():
            if target := self._targets.get((event.entity_name or "", name), snake_case(name).removesuffix("_id")):
                for pk in (value, *event.changes.get(name, ())):
                    if pk is not None:
                        yield f"{target}:{pk if isinstance(pk, str) else json.dumps(pk)}"


def events_in(rows: Rows, note: Callable[[int], None]) -> Iterator[tuple[int, Event]]:
    """Each with the number of its row, and few at a time in memory."""
    heads = rest = rows.order_by("pk").values_list("pk", Length("body"))
    while page := list(rest[:WINDOW_EVENTS]):
        for numbers in in_windows(page):
            for number, body in rows.filter(pk__in=numbers).values_list("pk", "body"):
                try:
                    yield number, wire.decode(bytes(body))
                except InvalidEventError:
                    continue
        note(len(page))
        rest = heads.filter(pk__gt=page[-1][0])


def _entities(keys: Iterable[str]) -> set[str]:
    return {key.partition(":")[0] for key in keys}
