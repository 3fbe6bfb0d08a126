"""Checks of what is tracked."""

from collections.abc import Iterator

from django.apps import apps

from flu_django.capture.build import options
from flu_django.capture.build.entities import Entity
from flu_django.capture.build.registry import entity_of
from flu_django.capture.meta import root_of
from flu_django.conf import get_settings
from flu_django.conf.rules import Problem, suggest


def check_models_setting() -> Iterator[Problem]:
    labels = [model._meta.label for model in apps.get_models(include_swapped=True)]
    for label, given in get_settings().models.items():
        if label.strip().lower() not in map(str.lower, labels):
            yield Problem(
                "E005", f"FLU['MODELS'] names {label!r}, which is no installed model.", suggest(label, labels)
            )
        yield from options.find_problems(f"FLU['MODELS'][{label!r}]", given)


def check_tracked_models() -> Iterator[Problem]:
    first_by_name: dict[str, Entity] = {}
    for entity in filter(None, map(entity_of, apps.get_models())):
        yield from _check_field_names(entity)
        yield from _check_on_delete(entity)
        first = first_by_name.setdefault(entity.name, entity)
        if root_of(first.model) is not root_of(entity.model):
            yield Problem(
                "E007",
                f"{first.model._meta.label} and {entity.model._meta.label} share the entity name {entity.name!r}.",
                "Give one of them another: track(entity='...').",
            )


def _check_field_names(entity: Entity) -> Iterator[Problem]:
    meta = entity.model._meta
    fields = (*meta.concrete_fields, *meta.many_to_many)
    names = list(dict.fromkeys(name for field in fields for name in (field.name, field.attname)))
    for option in ("fields", "exclude", "mask"):
        for name in getattr(entity.options, option) or ():
            if name not in names:
                yield Problem("E006", f"{meta.label} has no field {name!r}, named in {option}.", suggest(name, names))


def _check_on_delete(entity: Entity) -> Iterator[Problem]:
    throughs = [relation.through for relation in entity.relations]
    for model in filter(None, (entity.model, *throughs)):
        for field in model._meta.concrete_fields:
            if hasattr(getattr(field.remote_field, "on_delete", None), "operation"):  # DB_CASCADE and its kin.
                yield Problem(
                    "W003",
                    f"The database applies the on_delete of {model._meta.label}.{field.name}, so that makes no events.",
                    "Use the Python-level variant: CASCADE, SET_NULL or SET_DEFAULT.",
                )
