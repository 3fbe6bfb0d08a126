"""An entity's values as events show them."""

from dataclasses import dataclass
from typing import Any

import orjson
from django.db.models import Model
from django.utils.crypto import salted_hmac

from flu_django.capture.build.entities import Entity
from flu_django.capture.build.fields import simplifier
from flu_django.capture.build.options import TrackOptions
from flu_django.capture.build.registry import derived, entity_name, entity_of
from flu_django.capture.changes import Unreadable, Values
from flu_django.capture.meta import AnyField, pk_fields, root_of, takes_time
from flu_django.events.names import FILTERED, spell_keys
from flu_django.events.values import AROUND_COLUMN, COMMON_SCALARS, fingerprint, to_json
from flu_django.exceptions import InvalidEventError


def wire_names(model: type[Model]) -> dict[str, str]:
    """How events spell each column's attribute and each many-to-many field. Tracking options do not change it."""
    fields = [*model._meta.fields, *model._meta.many_to_many]
    spelled = spell_keys({field.attname: field.attname for field in fields})
    return {attname: name for name, attname in spelled.items()}


class Column:
    def __init__(self, field: AnyField, name: str, *, masked: bool, automatic: bool = False) -> None:
        self.field = field
        self.attname = field.attname
        self.name = name
        self.masked = masked
        # A change to it alone is no news, as with `auto_now`.
        self.automatic = automatic
        self._simplify = simplifier(field)
        # For the values that are neither simplified nor masked, which nearly all are.
        self._shortcuts = {} if masked or self._simplify else COMMON_SCALARS

    def plain(self, value: Any) -> Any:
        if type(value) is Unreadable:
            raise value.error
        return self._simplify(value) if self._simplify and value is not None else value

    def shown(self, value: Any) -> Any:
        if convert := self._shortcuts.get(type(value)):
            return convert(value)
        if (value := self.plain(value)) is None:
            return None
        return FILTERED if self.masked else to_json(value, AROUND_COLUMN)

    def as_text(self, value: Any) -> str:
        """Unmasked, as a part of an event's key."""
        if type(value) is int and not self._simplify:
            return str(value)
        part = to_json(self.plain(value))
        return part if type(part) is str else orjson.dumps(part).decode()

    def change(self, before: Any, after: Any) -> list[Any] | None:
        old, new = self.shown(before), self.shown(after)
        # Masking hides a difference, and so does Python, to which 1 is True.
        if old == new and fingerprint(self.plain(before)) == fingerprint(self.plain(after)):
            return None
        return [old, new]


@dataclass
class Columns:
    """The names in an entity's events, and the columns of each of their parts."""

    entity_name: str
    root_name: str
    pk_name: str
    pk: list[Column]
    root_key: list[Column]
    tracked: list[Column]
    associations: list[Column]
    # None unless events carry a snapshot.
    state: list[Column] | None
    # By the name of a many-to-many field.
    links: dict[str, Column]

    def __post_init__(self) -> None:
        self._hides_key = any(column.masked for column in self.root_key)

    def entity_id(self, values: Values) -> Any:
        if len(self.pk) == 1:
            return self.pk[0].shown(values[self.pk[0].attname])
        return [column.shown(values[column.attname]) for column in self.pk]

    def key(self, values: Values) -> str:
        text = ",".join([column.as_text(values[column.attname]) for column in self.root_key])
        if self._hides_key:
            text = salted_hmac("flu_django.key", text, algorithm="sha256").hexdigest()[:32]
        return f"{self.root_name}:{text}"


@derived
def columns_for(model: type[Model]) -> Columns:
    return shown_columns(entity_of(model) or Entity(model, TrackOptions(), "", entity_name(root_of(model)), entity_of))


def shown_columns(entity: Entity) -> Columns:
    names = wire_names(entity.model)

    def columns(fields: list[AnyField]) -> list[Column]:
        return [
            Column(each, names[each.attname], masked=entity.masks(each), automatic=takes_time(each, on_insert=False))
            for each in fields
        ]

    return Columns(
        entity.name,
        entity.root_name,
        names[entity.model._meta.pk.attname],
        columns(pk_fields(entity.model)),
        columns(entity.root_key),
        columns(entity.tracked),
        columns(entity.associations),
        columns(entity.state) if entity.options.snapshot else None,
        {
            each.field.name: Column(each.target, names[each.field.name], masked=entity.masks(each.field))
            for each in entity.relations
        },
    )


def key_of(instance: Model) -> str:
    """The `key` of an instance's events, whether or not its model is tracked."""
    model = type(instance)
    if not instance._is_pk_set():
        raise InvalidEventError(f"An unsaved {model._meta.label} cannot be an event's key. Save it first.")
    fields = pk_fields(root_of(model))
    return columns_for(model).key({each.attname: each.to_python(getattr(instance, each.attname)) for each in fields})
