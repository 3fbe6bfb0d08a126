"""What must stay of a person's waiting events, since it has yet to delete or anonymize a copy of their row."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from django.core.exceptions import ValidationError

from flu_django.capture.build.columns import columns_for
from flu_django.capture.build.lookup import entities_by_name, fields_by_name
from flu_django.capture.build.options import fixed_emitter
from flu_django.capture.meta import AnyField
from flu_django.db.tables import has_table
from flu_django.delivery.overtaking import is_later
from flu_django.events import wire
from flu_django.events.event import Event, key_of_event
from flu_django.events.names import FILTERED
from flu_django.history.foreign_keys import UUID

# Stands for every field.
_ROW = None


class Remains:
    """A destroy stays, and so does the last value that an update gives each field of a row which still exists.

    That should be the value which the row has now, after it was anonymized. A later event may have left no trace
    here, though. So where the row is one of this project's, it has the last word.
    """

    def __init__(self, databases: Sequence[str]) -> None:
        self._databases = databases
        # By emitter and key: the row's values by field, which are empty if it is gone. None if it cannot be read here.
        self._rows: dict[tuple[str, str], dict[AnyField, Any] | None] = {}
        # By emitter, key and field: the last event that sets it, without its data.
        self._last: dict[tuple[str, str, str | None], Event] = {}

    def note(self, event: Event) -> None:
        """Call it for every event of a key, before `of`."""
        key = key_of_event(event)
        bare = replace(event, key=key, data={}, request_metadata={})
        for field in event.changes if event.action == "update" else [_ROW] if event.action == "destroy" else ():
            if (last := self._last.get((event.emitter, key, field))) is None or is_later(bare, last):
                self._last[event.emitter, key, field] = bare

    def of(self, event: Event, body: bytes) -> bytes | None:
        """The event without the person's data, or None if it erases nothing."""
        if event.action == "destroy":
            parts: dict[str, Any] = {
                "changes": {name: pair for name, pair in event.changes.items() if pair == [event.entity_id, None]}
            }
        elif event.action != "update" or self._is_superseded(event, _ROW) or not (parts := self._of_update(event)):
            return None
        # A handler may need these to find its copy. Any other text could be a name or an address.
        keys = {
            name: key for name, key in event.associations.items() if not isinstance(key, str) or UUID.fullmatch(key)
        }
        named = {name: event.data.get(name) for name in ("entityId", "entityName", "actionName")}
        empty: dict[str, Any] = {"userMetadata": {}, "requestId": None, "requestMetadata": {}}
        return wire.with_data(body, {**named, "associations": keys, **empty, **parts})

    def is_certain(self, event: Event) -> bool:
        """Whether what remains of it holds none of the person's data, whichever events came later."""
        return event.action == "destroy" or self._row_of(event) is not None

    def _row_of(self, event: Event) -> dict[AnyField, Any] | None:
        if (name := (event.emitter, key_of_event(event))) not in self._rows:
            self._rows[name] = _read_row(event, self._databases)
        return self._rows[name]

    def _of_update(self, event: Event) -> dict[str, Any]:
        if (row := self._row_of(event)) == {}:
            return {}

        def present(values: dict[str, Any]) -> dict[str, Any]:
            if row:
                fields = fields_by_name(entities_by_name()[event.entity_name or ""].model, event.timestamp)
                values = {name: row[fields[name][0]] for name in values if name in fields and fields[name][0] in row}
            return {name: value for name, value in values.items() if not self._is_superseded(event, name)}

        afters = present({name: after for name, (_, after) in event.changes.items()})
        changes = {name: [FILTERED, after] for name, after in afters.items()}
        lost = {name: links.get("removed") for name, links in event.relations.items() if isinstance(links, dict)}
        relations = {name: {"added": [], "removed": removed} for name, removed in lost.items() if removed}
        optional = {"relations": relations, "state": present(event.state)}
        return (
            {"changes": changes, **{name: part for name, part in optional.items() if part}}
            if changes or relations
            else {}
        )

    def _is_superseded(self, event: Event, field: str | None) -> bool:
        last = self._last.get((event.emitter, key_of_event(event), field))
        return last is not None and is_later(last, event)


def _read_row(event: Event, databases: Sequence[str]) -> dict[AnyField, Any] | None:
    entity = entities_by_name().get(event.entity_name or "")
    if not entity or fixed_emitter(entity.options.emitter) != event.emitter:
        return None
    model, columns = entity.model, columns_for(entity.model)
    if any(column.masked for column in columns.pk):
        return None
    shown = [*columns.pk, *columns.tracked, *(columns.state or ())]
    try:
        tables = [model._base_manager.using(each) for each in databases if has_table(model, each)]
        found = [row for rows in tables for row in rows.filter(pk=event.entity_id).values(*{c.attname for c in shown})]
    except (ValidationError, TypeError, ValueError):  # Its key has another type by now.
        return None
    if not tables or len(found) > 1:
        return None
    return {column.field: column.shown(row[column.attname]) for row in found for column in shown}
