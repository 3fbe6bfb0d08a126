"""Finds the entity and the fields that a stored event names, also where migrations have renamed them since."""

from collections import defaultdict

from django.db.migrations import RenameField, RenameModel
from django.db.migrations.loader import MigrationLoader
from django.db.migrations.operations.base import Operation
from django.db.models import Model

from flu_django.capture.build.entities import Entity
from flu_django.capture.build.options import fixed_emitter
from flu_django.capture.build.registry import derived, tracked_entities
from flu_django.capture.meta import AnyField, concrete, lineage
from flu_django.capture.renames import Names, on_state
from flu_django.conf import get_settings
from flu_django.events.event import Event
from flu_django.events.names import camelize, formerly_camelized, segment, snake_case


@derived
def entities_by_name() -> dict[str, Entity]:
    """A present name outranks a former one, and a concrete model its proxies."""
    entities = sorted(tracked_entities(), key=lambda entity: not entity.model._meta.proxy)
    former = {name: entity for entity in entities for name in former_entity_names(entity.model)}
    return former | {entity.name: entity for entity in entities}


@derived
def fields_by_name(model: type[Model]) -> dict[str, AnyField]:
    """By each spelling that its events may have. A present name outranks a former one."""
    fields = {field.name: field for field in (*model._meta.fields, *model._meta.many_to_many)}
    found: dict[str, AnyField] = {}
    for names in (*(each for table in lineage(model) for each in _former_names(table)), Names.of(model)):
        for now in names.fields.keys() & fields.keys():
            attname = names.fields[now] + fields[now].attname.removeprefix(now)
            found |= dict.fromkeys([attname, camelize(attname), formerly_camelized(attname)], fields[now])
    return found


def former_entity_names(model: type[Model]) -> set[str]:
    return {snake_case(names.model) for names in _former_names(concrete(model))} - {
        snake_case(concrete(model).__name__)
    }


def is_ours(event: Event) -> bool:
    """Whether this project may have published it."""
    entity = entities_by_name().get(event.entity_name or "")
    return event.emitter == segment(get_settings().application_name) or bool(
        entity and fixed_emitter(entity.options.emitter) in (None, event.emitter)
    )


def _former_names(model: type[Model]) -> list[Names]:
    """Oldest first."""
    found = [Names.of(model)]
    for operation in reversed(_renames()[model._meta.app_label]):
        if (names := found[-1].before([operation])) and names != found[-1]:
            found.append(names)
    return found[:0:-1]


@derived
def _renames() -> dict[str, list[Operation]]:
    """By app. From every file, since a squashed migration has lost the renames of those that it replaces."""
    loader: MigrationLoader = MigrationLoader(None, load=False, ignore_no_migrations=True)
    loader.load_disk()
    renames: dict[str, list[Operation]] = defaultdict(list)
    for (app, _), migration in sorted(loader.disk_migrations.items()):
        renames[app] += [each for each in on_state(migration.operations) if isinstance(each, RenameModel | RenameField)]
    return renames
