"""Which recorded events are those of one row of a model. Two emitters, such as tenants, may share a key."""

import contextlib
from collections.abc import Iterable
from typing import Any, NamedTuple

from django.core.exceptions import ValidationError
from django.db.models import Model, Q

from flu_django.capture.build.columns import columns_for, key_of
from flu_django.capture.build.draft import Draft
from flu_django.capture.build.registry import entity_of, tracked_entities
from flu_django.capture.meta import concrete, lineage
from flu_django.capture.remasking import remasked
from flu_django.db.tables import own_rows
from flu_django.events.event import Event
from flu_django.events.names import FILTERED
from flu_django.history.reading import having, in_order
from flu_django.models import history
from flu_django.models.history import RecordedEvent
from flu_django.operations.failures import exactly

# A deleted row is put together again from this many of its latest events.
_REMEMBERED_EVENTS = 200


class RowName(NamedTuple):
    key: str
    emitter: str

    @property
    def condition(self) -> Q:
        return having("key", self.key) & exactly("emitter", self.emitter)


def connect() -> None:
    history.row_matchers.append(lambda instance: name_of(instance).condition)
    history.maskers.append(remasked)


def name_of(instance: Model) -> RowName:
    draft, entity = Draft(), entity_of(type(instance))
    draft.ask_emitter(entity.options.emitter if entity else None, instance)
    return RowName(key_of(instance), draft.emitter)


def recall(model: type[Model], pk: Any, using: str) -> Model | None:
    """A deleted row as its events last showed it, so that code which wants an instance can judge it.

    A field that they do not tell is deferred, so reading it raises DoesNotExist.
    """
    key = key_of(_instance(model, pk, {}))
    rows = own_rows(RecordedEvent).filter(exactly("key", key)).order_by("-occurred_at", "-id")
    children = [entity for entity in tracked_entities() if issubclass(entity.model, concrete(model))]
    names = {None, *(entity.name for entity in (entity_of(model), *children) if entity)}
    for emitter in rows.order_by("emitter").values_list("emitter", flat=True).distinct():
        numbers = list(rows.filter(exactly("emitter", emitter)).values_list("pk", flat=True)[:_REMEMBERED_EVENTS])
        events = (row.event for run in in_order(rows.filter(pk__in=numbers)) for row in run)
        values = _last_values(events, names)
        if values is not None:
            instance = _instance(model, pk, values)
            instance._state.db = using
            if name_of(instance).emitter == emitter:
                return instance
    return None


def _last_values(events: Iterable[Event], entity_names: set[str | None]) -> dict[str, Any] | None:
    """None if the row was of another kind, as a multi-table sibling with the same key is."""
    values: dict[str, Any] = {}
    entity_name = None
    for event in events:
        values = {} if event.action == "create" else values
        values |= dict.fromkeys(event.data.get("nulls", ()) if event.entity_name else ())
        values |= {name: after for name, (_, after) in event.changes.items()} | event.state | event.associations
        entity_name = event.entity_name or entity_name
    return values if entity_name in entity_names else None


def _instance(model: type[Model], pk: Any, values: dict[str, Any]) -> Model:
    instance, columns = model(), columns_for(model)
    for field in model._meta.concrete_fields:
        vars(instance).pop(field.attname, None)
    for column in (*columns.tracked, *columns.associations):
        if (value := values.get(column.name, FILTERED)) != FILTERED:
            with contextlib.suppress(ValidationError, TypeError, ValueError):  # Its field has changed since.
                setattr(instance, column.attname, column.field.to_python(value))
    for table in lineage(model):  # A multi-table child's key is that of its root.
        setattr(instance, table._meta.pk.attname, pk)
    return instance
