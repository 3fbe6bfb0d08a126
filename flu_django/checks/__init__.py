"""System checks. Each says what is wrong, and its hint says what to type."""

from collections.abc import Iterator
from typing import Any

from django.conf import settings
from django.core import checks

from flu_django.checks import models, project, replicas, tenants, triggers
from flu_django.conf import get_settings, rules


def register() -> None:
    checks.register(check_everything, "flu_django")


def check_everything(**kwargs: Any) -> list[checks.CheckMessage]:
    return [
        (checks.Warning if problem.id.startswith("W") else checks.Error)(
            problem.message, hint=problem.hint, id=f"flu_django.{problem.id}"
        )
        for problem in _find_problems()
    ]


def _find_problems() -> Iterator[rules.Problem]:
    # Each stage can be judged only once those before it are sound.
    if problems := list(rules.find_problems(getattr(settings, "FLU", {}))) or list(models.check_models_setting()):
        yield from problems
        return
    yield from project.check_dotted_paths()
    yield from models.check_tracked_models()
    yield from replicas.check_replicas()
    if get_settings().enabled:
        yield from project.check_django()
        yield from project.check_middleware()
        yield from project.check_queues()
        yield from project.check_entities()
        yield from triggers.check_triggers()
        # A misplaced app would fail the check of routers too, with a hint that leads astray.
        yield from list(tenants.check_tenant_apps()) or project.check_databases()
