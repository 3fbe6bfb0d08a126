"""The keys of the rows that belong to a row: those that point at it or ever did, and so on down."""

import json
import sqlite3
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator
from typing import Any

from flu_django.capture.build.columns import columns_for
from flu_django.capture.build.lookup import entities_by_name, fields_by_name, is_ours, present_name
from flu_django.capture.build.options import fixed_emitter
from flu_django.capture.build.registry import entity_of
from flu_django.capture.meta import concrete
from flu_django.db.tables import chunks
from flu_django.delivery.overtaking import events_in
from flu_django.events.event import Event, key_of_event
from flu_django.events.names import snake_case
from flu_django.events.values import clean_text
from flu_django.history.foreign_keys import UUID, ForeignKey, foreign_keys, generic_targets
from flu_django.operations.failures import with_bytes
from flu_django.operations.selections import Rows

# In the place of an entity or a primary key that an event does not tell.
_UNKNOWN = "\1"


class Pointers:
    """Which row has pointed at which. They are kept in a temporary file, since a history may not fit in memory."""

    def __init__(self, emitter: str | None) -> None:
        # The fields that may lead to more rows, each with the reason why it cannot be followed.
        self.not_followed: dict[str, str] = {}
        self._emitter = emitter
        self._keys = foreign_keys()
        self._generic = {(key.model, key.field): key for keys in self._keys.values() for key in keys if key.object_id}
        self._types = generic_targets() if self._generic else {}
        self._file = sqlite3.connect("")
        self._file.execute("CREATE TABLE pointer (entity, pk, child, field, PRIMARY KEY (entity, pk, child, field))")
        self._file.execute("CREATE INDEX by_child ON pointer (child)")

    def close(self) -> None:
        self._file.close()

    def read(self, table: Rows, note: Callable[[int], None]) -> None:
        events = events_in(table.filter(with_bytes(b'"associations":{"', b'"associations": {"')), note)
        pointers = (pointer for _, event in events for pointer in self._in_event(event))
        self._file.executemany("INSERT OR IGNORE INTO pointer VALUES (?, ?, ?, ?)", pointers)

    def levels(self, keys: Collection[str]) -> list[set[str]]:
        """These keys, then those that point at them, and so on."""
        levels, seen, entities = [set(keys)], set(keys), set[str]()
        while True:
            by_entity, found = defaultdict[str, list[str]](list), set[str]()
            for entity, _, pk in (key.partition(":") for key in levels[-1]):
                # A generic key may hold a UUID without its hyphens.
                by_entity[present_name(entity)] += [pk, pk.replace("-", "")] if UUID.fullmatch(pk) else [pk]
            for entity, pks in by_entity.items():
                if entity not in entities:
                    entities.add(entity)
                    self._note_obstacles(entity)
                found.update(self._recorded(entity, pks), self._living(entity, pks))
            if not (found := found - seen - {""}):
                return levels
            levels.append(found)
            seen |= found

    def _in_event(self, event: Event) -> Iterator[tuple[str, str, str, str]]:
        """Also what it pointed at before this change. Where no model says, `customer_id` points at a `customer`."""
        entity, colon, pk = key_of_event(event).partition(":")
        child, tracked = present_name(entity) + colon + pk, entities_by_name().get(event.entity_name or "")
        named = fields_by_name(tracked.model, event.timestamp) if tracked else {}
        fields = {name: holders[0] for name, holders in named.items()}
        for name, value in event.associations.items():
            field: Any = fields.get(name)
            values = event.changes.get(name) or [value, value]
            if tracked and (generic := self._generic.get((concrete(tracked.model), field))):
                pks = next((pair for key, pair in event.changes.items() if fields.get(key) is generic.object_id), None)
                pairs = zip(map(self._types.get, map(str, values)), pks or [_UNKNOWN] * 2, strict=True)
                yield from (
                    (target, _text(pk), child, generic.label) for target, pk in pairs if target and pk is not None
                )
            if field and field.related_model:
                targets = [columns_for(field.related_model).root_name] if field.target_field.primary_key else []
            else:
                targets = [guess := present_name(snake_case(name).removesuffix("_id"))]
                targets += [_UNKNOWN] if tracked and is_ours(event) and guess not in entities_by_name() else []
            label = f"{tracked.model._meta.label}.{name}" if tracked and _UNKNOWN in targets else ""
            yield from ((target, _text(pk), child, label) for target in targets for pk in values if pk is not None)

    def _note_obstacles(self, entity: str) -> None:
        self.not_followed |= {key.label: key.obstacle for key in self._keys_to(entity) if key.obstacle}
        lost = """SELECT DISTINCT field FROM pointer AS lost WHERE entity = ?1 AND pk = ?2 AND NOT EXISTS (
            SELECT 1 FROM pointer INDEXED BY by_child
            WHERE (child, field, entity) = (lost.child, lost.field, ?1) AND pk <> ?2)"""
        for (label,) in self._file.execute(lost, [entity, _UNKNOWN]):
            self.not_followed[label] = "the events that said where some rows pointed have expired"

    def _keys_to(self, entity: str) -> list[ForeignKey]:
        return [*self._keys.get(entity, ()), *(self._generic.values() if entity in self._types.values() else ())]

    def _recorded(self, entity: str, pks: list[str]) -> Iterator[str]:
        query = "SELECT entity, child, field FROM pointer WHERE entity IN (?, ?) AND pk = ?"
        for pk in pks:
            for target, child, label in self._file.execute(query, [entity, _UNKNOWN, pk]):
                if target == _UNKNOWN:
                    self.not_followed[label] = "the model no longer has it, so nothing says what it pointed at"
                else:
                    yield child

    def _living(self, entity: str, pks: list[str]) -> Iterator[str]:
        """A row whose own events have expired may still lead to others."""
        content_types = [each for each, name in self._types.items() if name == entity]
        for key in self._keys_to(entity):
            emitter = tracked.options.emitter if (tracked := entity_of(key.model)) else None
            if self._emitter is None or self._emitter == fixed_emitter(emitter):
                for part in chunks(pks):
                    yield from key.rows_pointing_at(part, content_types)


def _text(pk: object) -> str:
    return clean_text(pk) if isinstance(pk, str) else json.dumps(pk)
