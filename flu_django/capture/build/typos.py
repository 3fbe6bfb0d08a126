"""Tells a handler that asks for a misspelled field, where the event is of one of this project's own models."""

from django.apps import apps
from django.db.models import Model

from flu_django.capture.build.entities import Entity
from flu_django.capture.build.lookup import former_field_names
from flu_django.capture.build.options import fixed_emitter
from flu_django.capture.build.registry import derived, entity_of, tracked_entities
from flu_django.capture.meta import AnyField, lineage
from flu_django.conf import get_settings
from flu_django.conf.rules import suggest
from flu_django.events.event import Event, field_checks, find_field, nulls_of
from flu_django.events.names import camelize, formerly_camelized, segment
from flu_django.exceptions import MissingFieldError


def connect() -> None:
    field_checks.append(_check_field)


def own_entities(name: str | None, emitter: str | None) -> list[Entity]:
    """Those of this name, unless the emitter may be another service. A concrete model comes before its proxies."""
    return [entity for entity, own in _emitters().get(name, ()) if emitter in (None, own)]


@derived
def fields_by_spelling(model: type[Model]) -> dict[str, AnyField]:
    fields = [*model._meta.fields, *model._meta.many_to_many]
    # A name as it is written comes last, so that it wins over another field's camel case.
    spellings = (formerly_camelized, camelize, str)
    return {spell(name): each for spell in spellings for each in fields for name in (each.name, each.attname)}


def no_such_field(model: type[Model], name: str) -> str:
    names = sorted({field.name for field in fields_by_spelling(model).values()})
    return f"{model._meta.label} has no field {name!r}. {suggest(name, names)}"


def _check_field(event: Event, field: str) -> None:
    """Any tracked model's field will do, since one handler may ask the same of several entities."""
    if field in _present_names() or not (entities := own_entities(event.entity_name, event.emitter)):
        return
    carried = [*event.relations, *event.associations, *event.state, *nulls_of(event)]
    if not find_field(field, carried) and field not in _former_names():
        raise MissingFieldError(no_such_field(entities[0].model, field))


@derived
def _emitters() -> dict[str | None, list[tuple[Entity, str]]]:
    """By name. Where a function chooses the emitter, only the application's name is surely ours."""
    found: dict[str | None, list[tuple[Entity, str]]] = {}
    for entity in sorted(tracked_entities(), key=lambda entity: entity.model._meta.proxy):
        emitter = fixed_emitter(entity.options.emitter) or segment(get_settings().application_name)
        found.setdefault(entity.name, []).append((entity, emitter))
    return found


@derived
def _present_names() -> set[str]:
    return {name for model in filter(entity_of, apps.get_models()) for name in fields_by_spelling(model)}


@derived
def _former_names() -> set[str]:
    """A handler must know these for as long as old events may come. Finding them reads every migration, once."""
    labels = {table._meta.app_label for entity in tracked_entities() for table in lineage(entity.model)}
    names = {name + ending for label in labels for name in former_field_names(label) for ending in ("", "_id")}
    return {spell(name) for name in names for spell in (formerly_camelized, camelize, str)}
