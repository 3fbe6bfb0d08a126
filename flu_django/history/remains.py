"""What must stay of a person's waiting events, since it has yet to delete or anonymize a copy of their row."""

import re
from dataclasses import replace
from typing import Any

from flu_django.delivery.overtaking import is_later
from flu_django.events import wire
from flu_django.events.event import Event, key_of_event
from flu_django.events.names import FILTERED

_UUID = re.compile(r"[\da-f]{8}(-[\da-f]{4}){3}-[\da-f]{12}")
# Stands for every field.
_ROW = None


class Remains:
    """A destroy stays, and so does the last value that an update gives each field of a row which still exists.

    That is the value which the row has now, after it was anonymized.
    """

    def __init__(self) -> None:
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
            name: key for name, key in event.associations.items() if not isinstance(key, str) or _UUID.fullmatch(key)
        }
        named = {name: event.data.get(name) for name in ("entityId", "entityName", "actionName")}
        empty: dict[str, Any] = {"userMetadata": {}, "requestId": None, "requestMetadata": {}}
        return wire.with_data(body, {**named, "associations": keys, **empty, **parts})

    def _of_update(self, event: Event) -> dict[str, Any]:
        def present(values: dict[str, Any]) -> dict[str, Any]:
            return {name: value for name, value in values.items() if not self._is_superseded(event, name)}

        changes = {name: [FILTERED, after] for name, (_, after) in present(event.changes).items()}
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
