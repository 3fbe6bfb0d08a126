"""Keeps the triggers current through `migrate`: before it, after each statement that alters a table, and at its end."""

import contextlib
import re
import sys
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from django.core.management.base import CommandError
from django.db import connections
from django.db.backends.base.base import BaseDatabaseWrapper
from django.db.models.signals import post_migrate, pre_migrate

from flu_django import signals
from flu_django.capture.build.entities import Entity
from flu_django.capture.triggers.catalog import read_tables
from flu_django.capture.triggers.installing import Difference, compare, compare_while_migrating, mend
from flu_django.capture.triggers.wanted import entities_with_triggers, models_of
from flu_django.conf import get_settings
from flu_django.exceptions import FluError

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


def _during(connection: BaseDatabaseWrapper, migration: Any, **kwargs: Any) -> contextlib.AbstractContextManager[None]:
    if _is_ours(connection) and (entities := entities_with_triggers(connection.alias)):
        return _Follower(connection, entities).following(migration)
    return contextlib.nullcontext()


class _Follower:
    """In an atomic migration an altered table is still locked, so no write meets a trigger that is out of date."""

    def __init__(self, connection: BaseDatabaseWrapper, entities: list[Entity]) -> None:
        self._connection = connection
        self._entities = entities
        self._is_behind = False

    @contextlib.contextmanager
    def following(self, migration: Any) -> Iterator[None]:
        with self._connection.execute_wrapper(self):
            yield
        # One of ours may have made the tables that every trigger needs.
        if self._is_behind or migration.app_label == "flu_django":
            _mend(self._connection, compare_while_migrating(self._connection, self._entities))

    def __call__(self, execute: Callable[..., Any], sql: Any, *args: Any) -> Any:
        if not (isinstance(sql, str) and _ALTERS_A_TABLE.search(sql) and (entities := self._concerned_by(sql.lower()))):
            return execute(sql, *args)
        earlier = list(read_tables(self._connection, [entity.model for entity in entities]).values())
        result = execute(sql, *args)
        try:
            _mend(self._connection, compare_while_migrating(self._connection, entities, earlier))
        except CommandError:
            if self._connection.in_atomic_block:
                raise
            self._is_behind = True  # To fail now would leave the migration half applied.
        return result

    def _concerned_by(self, sql: str) -> list[Entity]:
        """With those that share a through table with them, since one function serves all."""
        concerned = {
            model
            for models in map(models_of, self._entities)
            if any(model._meta.db_table.rpartition(".")[2].strip('"').lower() in sql for model in models)
            for model in models
        }
        return [entity for entity in self._entities if concerned.intersection(models_of(entity))]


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
        elif verbosity and difference.is_reported:
            (stdout or sys.stdout).write(f"  {difference.report}\n")
    if refusals:
        raise CommandError("\n".join(refusals))
