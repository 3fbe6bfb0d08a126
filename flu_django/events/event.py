"""The event, as handlers, callbacks and tests see it."""

from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from datetime import datetime
from typing import Any, Final

from flu_django.events.names import camelize, formerly_camelized
from flu_django.events.values import clean_text
from flu_django.exceptions import MissingFieldError

ENTITY_CHANGE: Final = "entity_change"
ACTIONS: Final = ("create", "update", "destroy")
STATUSES: Final = ["new", "replayed"]

_NO_DEFAULT: Any = object()

# Each is called with an event and a field that it has no change of, and raises if that name must be a mistake.
field_checks: list[Callable[["Event", str], None]] = []


@dataclass(frozen=True, slots=True, kw_only=True)
class Event:
    id: str
    name: str
    emitter: str
    kind: str
    status: str
    timestamp: datetime
    key: str | None = None
    # Not compared, since `publish` returns its event before the sender has given it one.
    sequence: int | None = field(default=None, compare=False)
    request_id: str | None = None
    request_metadata: dict[str, Any] = field(default_factory=dict, hash=False, repr=False)
    causation_id: str | None = None
    data: dict[str, Any] = field(default_factory=dict, hash=False, repr=False)

    @property
    def routing_key(self) -> str:
        return f"{self.status}.{self.emitter}.{self.kind}.{self.name}"

    @property
    def entity_id(self) -> Any:
        return self._of_change("entityId")

    @property
    def entity_name(self) -> str | None:
        name: str | None = self._of_change("entityName")
        return name

    @property
    def action(self) -> str | None:
        action: str | None = self._of_change("actionName")
        return action

    @property
    def changes(self) -> dict[str, list[Any]]:
        return self._part("changes")

    @property
    def associations(self) -> dict[str, Any]:
        return self._part("associations")

    @property
    def relations(self) -> dict[str, dict[str, list[Any]]]:
        return self._part("relations")

    @property
    def state(self) -> dict[str, Any]:
        return self._part("state")

    def changed(self, field: str) -> bool:
        if self._find(field) is not None or _spelling_of(field, self.relations) is not None:
            return True
        self._check(field)
        return False

    def before(self, field: str, default: Any = _NO_DEFAULT) -> Any:
        return self._side(field, 0, default)

    def after(self, field: str, default: Any = _NO_DEFAULT) -> Any:
        return self._side(field, 1, default)

    def _of_change(self, key: str) -> Any:
        return self.data.get(key) if self.kind == ENTITY_CHANGE else None

    def _part(self, key: str) -> dict[str, Any]:
        return part if isinstance(part := self._of_change(key), dict) else {}

    def _find(self, field: str) -> list[Any] | None:
        changes = self.changes
        return None if (name := find_field(field, changes)) is None else changes[name]

    def _side(self, field: str, side: int, default: Any) -> Any:
        if (pair := self._find(field)) is not None:
            return pair[side]
        self._check(field)
        if default is not _NO_DEFAULT:
            return default
        if find_field(field, nulls_of(self)):
            return None
        raise MissingFieldError(
            f"Event {self.name!r} carries no change of {field!r}, only of: {', '.join(self.changes) or 'nothing'}. "
            "Ask changed() first, or pass default=."
        )

    def _check(self, field: str) -> None:
        for check in field_checks:
            check(self, field)


def nulls_of(event: Event) -> list[str]:
    """The fields that a create has left null, which are not among its changes."""
    nulls = event.data.get("nulls") if event.kind == ENTITY_CHANGE else None
    return [name for name in nulls if isinstance(name, str)] if isinstance(nulls, list) else []


def key_of_event(event: Event) -> str:
    """flu-rails sends no key, but names the row. Events that have neither count as one key's."""
    return event.key or (clean_text(f"{event.entity_name}:{event.entity_id}") if event.entity_name else "")


def find_field(field: str, names: Collection[str]) -> str | None:
    """The name under which an event has this field. A foreign key goes by its column's attribute."""
    return _spelling_of(field, names) or _spelling_of(f"{field}_id", names)


def _spelling_of(field: str, names: Collection[str]) -> str | None:
    """The name that stands for this field, whether or not its sender camelizes keys."""
    if field in names:
        return field
    if not names:
        return None
    camelized = {camelize(name): name for name in names}
    return camelized.get(camelize(field)) or camelized.get(formerly_camelized(field))
