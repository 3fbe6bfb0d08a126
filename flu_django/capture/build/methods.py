"""Who captures an entity's writes on a database: the ORM's hooks, PostgreSQL's triggers, or both."""

from collections.abc import Iterator

from django.db import connections
from django.db.models import Model

from flu_django.capture.build.entities import Entity
from flu_django.capture.build.options import emitter_of
from flu_django.capture.build.registry import derived, entity_of
from flu_django.capture.meta import child_links, concrete

# The name of each of our triggers starts so. A table's triggers fire in the order of their names, and a change
# must be recorded before those that it causes.
TRIGGER_NAME = "0_flu_django"


@derived
def has_triggers(entity: Entity, using: str) -> bool:
    return entity.capture != "orm" and connections[using].vendor == "postgresql" and not any(obstacles(entity))


@derived
def has_hooks(entity: Entity, using: str) -> bool:
    """They stand in wherever triggers cannot work, so that a silenced check loses no event of the ORM."""
    return entity.capture != "triggers" or not has_triggers(entity, using)


def obstacles(entity: Entity) -> Iterator[str]:
    """Why no trigger can capture it."""
    model, options = entity.model, entity.options
    if options.when:
        yield "its option when is a function"
    if options.metadata:
        yield "its option metadata is a function"
    if callable(emitter_of(options.emitter)):
        yield "its emitter is a function"
    if concrete(model)._meta.parents:
        yield "it is a multi-table child"
    elif any(entity_of(child) is not entity_of(concrete(model)) for child in _descendants(model)):
        yield "its rows may be reported as those of a multi-table child"
    if model._meta.proxy and not ((own := entity_of(concrete(model))) and own.options == options):
        yield "it is a proxy with options of its own, and a trigger sees only the table"
    if any(map(entity.masks, entity.root_key)):
        yield "its primary key is masked, so it may not reach the outbox"
    for field in dict.fromkeys([*entity.tracked, *entity.state]):
        if field.generated and not getattr(field, "db_persist", True):
            yield f"a trigger cannot read its virtual column {field.name}, which is not excluded"


def _descendants(model: type[Model]) -> Iterator[type[Model]]:
    for link in child_links(model):
        yield link.model
        yield from _descendants(link.model)
