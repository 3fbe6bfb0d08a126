"""Checks of what is tracked."""

from collections.abc import Iterator

from django.apps import apps

from flu_django.capture.build import options
from flu_django.capture.build.entities import Entity
from flu_django.capture.build.registry import tracked_entities
from flu_django.capture.meta import root_of
from flu_django.checks.options import check_options
from flu_django.conf import get_settings
from flu_django.conf.rules import Problem, suggest


def check_models_setting() -> Iterator[Problem]:
    labels = [model._meta.label for model in apps.get_models(include_swapped=True)]
    known = set(map(str.lower, labels))
    for label, given in get_settings().models.items():
        if label.strip().lower() not in known:
            yield Problem(
                "E005", f"FLU['MODELS'] names {label!r}, which is no installed model.", suggest(label, labels)
            )
        yield from options.find_problems(f"FLU['MODELS'][{label!r}]", given)


def check_tracked_models() -> Iterator[Problem]:
    first_by_name: dict[str, Entity] = {}
    for entity in tracked_entities():
        yield from check_options(entity)
        yield from _check_links(entity)
        if entity.capture == "orm":
            yield from _check_on_delete(entity)
        first = first_by_name.setdefault(entity.name, entity)
        if root_of(first.model) is not root_of(entity.model):
            yield Problem(
                "E007",
                f"{first.model._meta.label} and {entity.model._meta.label} share the entity name {entity.name!r}.",
                "Give one of them another: track(entity='...').",
            )


def _check_links(entity: Entity) -> Iterator[Problem]:
    for field in entity.unobservable_links:
        yield Problem(
            "E009" if entity.options.fields else "W006",
            f"{entity.model._meta.label}.{field.name} keeps its links in an unknown way, so they make no events.",
            f"Leave {field.name!r} out of fields, or name it in exclude. Then track the model that stores its links.",
        )


def _check_on_delete(entity: Entity) -> Iterator[Problem]:
    throughs = [relation.through for relation in entity.relations]
    for model in filter(None, (entity.model, *throughs)):
        for field in model._meta.concrete_fields:
            if hasattr(getattr(field.remote_field, "on_delete", None), "operation"):  # DB_CASCADE and its kin.
                yield Problem(
                    "W003",
                    f"The database applies the on_delete of {model._meta.label}.{field.name}, so that makes no events.",
                    "Use the Python-level variant: CASCADE, SET_NULL or SET_DEFAULT. Or use capture='triggers'.",
                )
