"""Checks that triggers can capture the models that ask for them."""

from collections.abc import Iterator

from django.db import connections, router
from django.db.models import Model

from flu_django.capture.build.methods import obstacles
from flu_django.capture.build.registry import entity_of, tracked_entities
from flu_django.capture.meta import concrete
from flu_django.conf.rules import Problem

_WAY_OUT = (
    "Use capture='orm'. Or, where only the tests run on this database, have ORM capture stand in: "
    "SILENCED_SYSTEM_CHECKS = ['flu_django.E012'] in their settings."
)


def check_triggers() -> Iterator[Problem]:
    lacking: dict[str, list[str]] = {}
    first_by_table: dict[tuple[str, str], type[Model]] = {}
    for entity in tracked_entities():
        model = entity.model
        if entity.capture == "orm":
            if model._meta.proxy and (own := entity_of(concrete(model))) and own.capture != "orm":
                message = f"{model._meta.label} asks for ORM capture, but the triggers on its table report it too."
                yield Problem("E011", message, "Give the options to the concrete model alone.")
            continue
        for obstacle in obstacles(entity):
            message = f"Triggers cannot capture {model._meta.label}: {obstacle}."
            yield Problem("E011", message, "Give it capture='orm'.")
        alias = router.db_for_write(model)
        if (first := first_by_table.setdefault((alias, model._meta.db_table), concrete(model))) is not concrete(model):
            message = f"Triggers cannot capture both {first._meta.label} and {model._meta.label}, which share a table."
            yield Problem("E011", message, "Track one of them.")
        if connections[alias].vendor != "postgresql":
            lacking.setdefault(alias, []).append(model._meta.label)
    for alias, labels in lacking.items():
        message = f"Trigger capture of {', '.join(labels)} on database {alias!r} needs PostgreSQL."
        yield Problem("E012", message, _WAY_OUT)
