"""Keeps the triggers current through `migrate`: before it, after each statement that alters a table, and at its end."""

import contextlib
import copy
import re
import sys
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from functools import lru_cache, partial
from typing import Any

from django.core.management.base import CommandError
from django.db import connections
from django.db.backends.base.base import BaseDatabaseWrapper
from django.db.migrations.executor import MigrationExecutor
from django.db.migrations.operations.base import Operation
from django.db.models import Model
from django.db.models.signals import post_migrate, pre_migrate

from flu_django import signals
from flu_django.capture.build.entities import Entity
from flu_django.capture.triggers.catalog import read_functions, read_tables
from flu_django.capture.triggers.installing import Difference, compare, compare_while_migrating, mend
from flu_django.capture.triggers.moments import Moment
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


def _is_followed(connection: BaseDatabaseWrapper) -> bool:
    """Also where the new code asks for no triggers, since they stay until the end."""
    return bool(entities_with_triggers(connection.alias) or read_functions(connection))


def _before(sender: Any, using: str, plan: Any = None, apps: Any = None, **options: Any) -> None:
    connection = connections[using]
    if plan and _is_ours(connection, sender) and entities_with_triggers(using):
        moment = Moment(using, apps, _operations_of(_unapplied(MigrationExecutor(connection))))
        _mend(connection, compare_while_migrating(connection, moment.entities), **options)


def _during(executor: Any, migration: Any, **kwargs: Any) -> contextlib.AbstractContextManager[None]:
    if _is_ours(executor.connection) and _is_followed(executor.connection):
        return _Follower(executor, migration).following()
    return contextlib.nullcontext()


def _unapplied(executor: MigrationExecutor) -> Iterator[Any]:
    """As of now. The executor knows only what was applied when it was made."""
    applied = executor.recorder.applied_migrations().keys()
    for each in _whole_plan(executor):
        if not ((each.app_label, each.name) in applied or (each.replaces and applied >= set(each.replaces))):
            yield each


@lru_cache(maxsize=1)
def _whole_plan(executor: MigrationExecutor) -> list[Any]:
    return [each for each, _ in executor.migration_plan(executor.loader.graph.leaf_nodes(), clean_start=True)]


def _operations_of(migrations: Iterable[Any]) -> dict[str, list[Operation]]:
    """By app."""
    operations: dict[str, list[Operation]] = defaultdict(list)
    for migration in migrations:
        operations[migration.app_label] += migration.operations
    return operations


class _Follower:
    """In an atomic migration an altered table is still locked, so no write meets a trigger that is out of date."""

    def __init__(self, executor: Any, migration: Any) -> None:
        self._connection, self._migration = executor.connection, migration
        self._later = _operations_of(each for each in _unapplied(executor) if each != migration)
        # As the running operation leaves it.
        self._moment: Moment | None = None
        self._is_behind = self._is_running = False

    @contextlib.contextmanager
    def following(self) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            stack.enter_context(self._connection.execute_wrapper(self))
            for place, operation in enumerate(self._migration.operations):
                for method, first_ahead in (("database_forwards", place + 1), ("database_backwards", place)):
                    vars(operation)[method] = partial(self._run, getattr(operation, method), first_ahead)
                    stack.callback(vars(operation).pop, method, None)
            yield
        # One of ours may have made the tables that every trigger needs.
        if self._moment and (self._is_behind or self._migration.app_label == "flu_django"):
            _mend(self._connection, compare_while_migrating(self._connection, self._moment.entities))

    def _run(
        self, method: Callable[..., None], first_ahead: int, app: str, editor: Any, before: Any, after: Any
    ) -> None:
        if self._is_running:  # Many an operation goes backwards by calling its own method for going forwards.
            method(app, editor, before, after)
            return
        # Copies, since a rename that is being unapplied swaps its own names.
        ahead = [*map(copy.copy, self._migration.operations[first_ahead:]), *self._later[app]]
        self._moment = Moment(self._connection.alias, after.apps, {**self._later, app: ahead})
        self._is_running = True
        try:
            method(app, editor, before, after)
        finally:
            self._is_running = False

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

        def is_named(model: type[Model]) -> bool:
            return model._meta.db_table.rpartition(".")[2].strip('"').lower() in sql

        entities = [*self._moment.entities, *self._moment.leavers(is_named)] if self._moment else []
        concerned = {model for models in map(models_of, entities) if any(map(is_named, models)) for model in models}
        return [entity for entity in entities if concerned.intersection(models_of(entity))]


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
