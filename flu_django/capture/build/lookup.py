"""Finds the entity and the fields that a stored event names, also where migrations have renamed them since."""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from datetime import datetime

from django.apps import apps
from django.db import connections, router
from django.db.migrations import AddField, RemoveField, RenameField, RenameModel
from django.db.migrations.loader import MigrationLoader
from django.db.migrations.operations.base import Operation
from django.db.migrations.recorder import MigrationRecorder
from django.db.models import Model

from flu_django.capture.build.entities import Entity
from flu_django.capture.build.options import fixed_emitter
from flu_django.capture.build.registry import derived, entity_name, tracked_entities
from flu_django.capture.meta import AnyField, concrete, lineage
from flu_django.capture.renames import Names, on_state
from flu_django.conf import get_settings
from flu_django.events.event import Event
from flu_django.events.names import camelize, formerly_camelized, segment, snake_case

# An operation's app, its migration, and its place in that.
Step = tuple[str, str, int]


@derived
def entities_by_name() -> dict[str, Entity]:
    """Also by their former names. A concrete model outranks its proxies."""
    entities = sorted(tracked_entities(), key=lambda entity: not entity.model._meta.proxy)
    former = {name: entity for entity in entities for name in former_entity_names(entity.model)}
    return former | {entity.name: entity for entity in entities}


def fields_by_name(model: type[Model], at: datetime) -> Mapping[str, Sequence[AnyField]]:
    """By each spelling that an event of that time may have.

    Where a name has passed from one field to another, the one that had it then comes first. The others follow, since
    the time of a migration is known only roughly.
    """
    lasting, passed_on = _holders(model)
    return lasting | {
        name: [field for field, until in holders if at.timestamp() <= until] for name, holders in passed_on.items()
    }


def former_entity_names(model: type[Model]) -> set[str]:
    """Without those that a model has now."""
    return {snake_case(names.model) for names, _ in _former_names(concrete(model))} - _present_names()


def former_field_names(app_label: str) -> set[str]:
    """Those that the app's migrations have taken from any of its models."""
    operations = [operation for _, operation in _naming_steps()[app_label]]
    removed = {each.name for each in operations if isinstance(each, RemoveField)}
    return removed | {each.old_name for each in operations if isinstance(each, RenameField)}


def present_name(entity: str) -> str:
    """What keys call an entity now."""
    tracked = entities_by_name().get(entity)
    return tracked.name if tracked and tracked.name == tracked.root_name else entity


def with_former_keys(key: str) -> list[str]:
    """Also those that its row had before its model was renamed."""
    entity, _, pk = key.partition(":")
    return [key, *(f"{name}:{pk}" for name in entities_by_name() if name != entity == present_name(name))]


def is_ours(event: Event) -> bool:
    """Whether this project may have published it."""
    entity = entities_by_name().get(event.entity_name or "")
    return event.emitter == segment(get_settings().application_name) or bool(
        entity and fixed_emitter(entity.options.emitter) in (None, event.emitter)
    )


@derived
def _present_names() -> set[str]:
    return {name for model in apps.get_models() for name in (entity_name(model), snake_case(model.__name__))}


@derived
def _holders(model: type[Model]) -> tuple[dict[str, list[AnyField]], dict[str, list[tuple[AnyField, float]]]]:
    """The names that only one field has had. Then the others, with each field and until when it had the name."""
    fields = {field.name: field for field in (*model._meta.fields, *model._meta.many_to_many)}
    found: dict[str, dict[AnyField, Step | None]] = defaultdict(dict)
    for names, step in (*(each for table in lineage(model) for each in _former_names(table)), (Names.of(model), None)):
        for now in names.fields.keys() & fields.keys():
            attname = names.fields[now] + fields[now].attname.removeprefix(now)
            for spelling in (attname, camelize(attname), formerly_camelized(attname)):
                found[spelling][fields[now]] = step
    passed_on = {}
    for name in [name for name, holders in found.items() if len(holders) > 1]:
        *earlier, last = sorted(holders := found.pop(name), key=lambda field: (holders[field] is None, holders[field]))
        passed_on[name] = [*((field, _applied_at(model, holders[field])) for field in earlier), (last, math.inf)]
    return {name: list(holders) for name, holders in found.items()}, passed_on


def _applied_at(model: type[Model], step: Step | None) -> float:
    applied = MigrationRecorder(connections[router.db_for_write(model)]).applied_migrations()
    return applied[step[:2]].applied.timestamp() if step and step[:2] in applied else math.inf


def _former_names(model: type[Model]) -> list[tuple[Names, Step]]:
    """Oldest first, each with the step that ended it."""
    found, later = [], Names.of(model)
    for step, operation in reversed(_naming_steps()[model._meta.app_label]):
        if (names := later.before([operation])) and names != later:
            found.append((later := names, step))
    return found[::-1]


@derived
def _naming_steps() -> dict[str, list[tuple[Step, Operation]]]:
    """By app. From every file, since a squashed migration has lost the renames of those that it replaces."""
    loader: MigrationLoader = MigrationLoader(None, load=False, ignore_no_migrations=True)
    loader.load_disk()
    steps: dict[str, list[tuple[Step, Operation]]] = defaultdict(list)
    for (app, name), migration in sorted(loader.disk_migrations.items()):
        for place, operation in enumerate(on_state(migration.operations)):
            if isinstance(operation, RenameModel | RenameField | AddField | RemoveField):
                steps[app].append(((app, name, place), operation))
    return steps
