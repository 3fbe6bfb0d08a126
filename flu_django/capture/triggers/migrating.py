"""Keeps the triggers current through `migrate`: before it, after each statement that alters a table, and at its end."""

import contextlib
import re
import sys
from collections.abc import Callable, Iterable
from typing import Any

from django.core.management.base import CommandError
from django.db import connections
from django.db.backends.base.base import BaseDatabaseWrapper
from django.db.models.signals import post_migrate, pre_migrate

from flu_django import signals
from flu_django.capture.triggers.installing import Difference, compare, compare_while_migrating, mend
from flu_django.capture.triggers.wanted import entities_with_triggers, models_of
from flu_django.conf import get_settings
from flu_django.exceptions import FluError
from flu_django.models.outbox import TriggerLayout

_ALTERS_A_TABLE = re.compile(r"\b(ALTER|CREATE)\s+(\w+\s+)?TABLE\b", re.IGNORECASE)


def connect() -> None:
    pre_migrate.connect(_before)
    signals.migration_running.connect(_during)
    post_migrate.connect(_after)


def _is_ours(connection: BaseDatabaseWrapper, sender: Any = None) -> bool:
    """The signals come once for each app. A process with ENABLED off must not take the triggers from the others."""
    is_once = sender is None or sender.label == "flu_django"
    return is_once and connection.vendor == "postgresql" and get_settings().enabled


def _before(sender: Any, using: str, plan: Any = None, **options: Any) -> None:
    connection = connections[using]
    if plan and _is_ours(connection, sender) and (entities := entities_with_triggers(using)):
        _mend(connection, compare_while_migrating(connection, entities), **options)


def _during(connection: BaseDatabaseWrapper, **kwargs: Any) -> contextlib.AbstractContextManager[None] | None:
    if _is_ours(connection) and entities_with_triggers(connection.alias):
        return connection.execute_wrapper(_follow)
    return None


def _follow(execute: Callable[..., Any], sql: Any, params: Any, many: bool, context: dict[str, Any]) -> Any:
    """In an atomic migration the table is still locked then, so no write meets a trigger that is out of date."""
    result, connection = execute(sql, params, many, context), context["connection"]
    if isinstance(sql, str) and _ALTERS_A_TABLE.search(sql):
        entities, text = entities_with_triggers(connection.alias), sql.lower()

        def is_named(model: Any) -> bool:
            return model._meta.db_table.rpartition(".")[2].strip('"').lower() in text

        named = [entity for entity in entities if is_named(TriggerLayout) or any(map(is_named, models_of(entity)))]
        # One function serves all the fields of a through table.
        shared = {model for entity in named for model in models_of(entity)}
        if named := [entity for entity in entities if shared.intersection(models_of(entity))]:
            _mend(connection, compare_while_migrating(connection, named))
    return result


def _after(sender: Any, using: str, **options: Any) -> None:
    if _is_ours(connection := connections[using], sender):
        _mend(connection, compare(connection), **options)


def _mend(
    connection: BaseDatabaseWrapper, differences: Iterable[Difference], verbosity: int = 0, stdout: Any = None, **_: Any
) -> None:
    refusals = []
    for difference in differences:
        try:
            mend(connection, difference)
        except FluError as error:
            raise CommandError(str(error)) from error
        if difference.state == "impossible":
            refusals.append(difference.report)
        elif verbosity and difference.state != "unused":
            (stdout or sys.stdout).write(f"  {difference.report}\n")
    if refusals:
        raise CommandError("\n".join(refusals))
