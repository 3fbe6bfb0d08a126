"""Every method of Django's that capture wraps.

Django's signals cannot do this job. In autocommit `post_save` comes after the commit, too late for a lock or an outbox
row, and bulk writes send no signal at all. Each hook hands an untracked model straight on.
"""

import functools
from collections.abc import Callable
from typing import Any

from django.core.management.commands import loaddata, migrate
from django.db.backends.base.creation import BaseDatabaseCreation
from django.db.migrations import Migration
from django.db.migrations.executor import MigrationExecutor
from django.db.models import Model
from django.db.models.deletion import Collector
from django.db.models.sql import DeleteQuery, InsertQuery, UpdateQuery

from flu_django.capture.muting import muted, muted_models
from flu_django.capture.orm import compilers, deletes, saves
from flu_django.delivery.process import is_migrating, stop_sending
from flu_django.signals import around, migration_running

# The newest feature release that the tests run on.
TESTED_DJANGO = (6, 1)


def _unobserved(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    with muted_models():
        return original(*args, **kwargs)


def _migrate(original: Callable[..., Any], executor: Any, state: Any, migration: Any, *args: Any, **kwargs: Any) -> Any:
    """Around a migration's transaction, and the record that it is applied."""
    with around(migration_running, executor=executor, migration=migration):
        return original(executor, state, migration, *args, **kwargs)


def _migrate_all(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    token = is_migrating.set(True)
    try:
        return original(*args, **kwargs)
    finally:
        is_migrating.reset(token)


def _restore(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """A test database gets its rows back, which not even a trigger should report."""
    with muted():
        return original(*args, **kwargs)


def _destroy(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """PostgreSQL drops no test database that a sender's thread is still connected to."""
    stop_sending()
    return original(*args, **kwargs)


HOOKS: list[tuple[type, str, Callable[..., Any]]] = [
    (InsertQuery, "get_compiler", compilers.get_compiler),
    (UpdateQuery, "get_compiler", compilers.get_compiler),
    (DeleteQuery, "get_compiler", compilers.get_compiler),
    (Model, "save_base", saves.save_base),
    (Model, "_save_table", saves.save_table),
    (Collector, "delete", deletes.delete),
    (Migration, "apply", _unobserved),
    (Migration, "unapply", _unobserved),
    (MigrationExecutor, "apply_migration", _migrate),
    (MigrationExecutor, "unapply_migration", _migrate),
    (migrate.Command, "handle", _migrate_all),
    (loaddata.Command, "loaddata", _unobserved),
    (BaseDatabaseCreation, "deserialize_db_from_string", _restore),
    (BaseDatabaseCreation, "destroy_test_db", _destroy),
]


def install() -> None:
    for owner, name, hook in HOOKS:
        setattr(owner, name, _wrap(owner, name, hook))


def _wrap(owner: type, name: str, hook: Callable[..., Any]) -> Callable[..., Any]:
    def inherited(self: Any, *args: Any, **kwargs: Any) -> Any:
        return getattr(super(owner, self), name)(*args, **kwargs)  # Looked up late: another package may wrap it yet.

    original = vars(owner).get(name, inherited)

    @functools.wraps(getattr(owner, name))
    def method(*args: Any, **kwargs: Any) -> Any:
        return hook(original, *args, **kwargs)

    return method
