"""The tracked model that an operator names."""

from django.apps import apps
from django.core.management.base import CommandError

from flu_django.capture.build.entities import Entity
from flu_django.capture.build.registry import entity_of, tracked_entities
from flu_django.capture.meta import concrete
from flu_django.conf.rules import suggest
from flu_django.replicas.mapping import replicas


def find_entity(label: str) -> Entity:
    """By its label, or by its name in events, which is all that the project of a replica knows."""
    models = {model._meta.label: model for model in apps.get_models()}
    named = [model for name, model in models.items() if label.strip().lower() == name.lower()]
    if not named:
        # A proxy has the name of its concrete model, and the same rows.
        entities = [each for each in tracked_entities() if each.name == label.strip()]
        if len({concrete(each.model) for each in entities}) == 1:
            return min(entities, key=lambda each: each.model._meta.proxy)
        tracked = [name for name, model in models.items() if entity_of(model)]
        raise CommandError(f"There is no model {label!r}. {suggest(label, tracked)}")
    if entity := entity_of(named[0]):
        return entity
    if replica := replicas.get(named[0]):
        raise CommandError(
            f"{replica.label} is a replica. Run this at {replica.emitter!r}, and name its source, {replica.entity!r}."
        )
    raise CommandError(f"{named[0]._meta.label} is not tracked. Add @flu.track, or name it in FLU['MODELS'].")
