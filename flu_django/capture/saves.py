"""`save()`. The hooks sit between `pre_save` and `post_save`, so receivers see the commit where Django puts it."""

import contextlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cache
from typing import Any

from django.db import connections
from django.db.models import Manager, Model

from flu_django.capture import returning
from flu_django.capture.registry import Watcher, watchers_of
from flu_django.capture.rows import Reader, Rows, ensure_transaction, pk_tuple
from flu_django.capture.watching import Watch
from flu_django.conf import get_settings

# Where the values ride on the write itself. Everywhere else they are read before it and after it.
RIDING_VENDORS = {"postgresql"}


@dataclass
class _Ride:
    """The rows that a save's own statement hands back."""

    connection: Any
    reader: Reader
    before: Rows = field(default_factory=dict)
    after: Rows = field(default_factory=dict)


def save_parents(original: Callable[..., Any], instance: Any, *args: Any, **kwargs: Any) -> Any:
    """A multi-table save writes its parents first, in a transaction, so its before-values are read here."""
    if args and args[0]._meta.parents:  # Django's call for the model itself; those for its parents use keywords.
        _, using, update_fields, *_ = args
        if watchers := _noticing(watchers_of(type(instance)), update_fields):
            watch = instance._state.flu_watch = Watch(type(instance), watchers, connections[using])
            watch.lock(_keys(instance))
    return original(instance, *args, **kwargs)


def save_table(original: Callable[..., bool], instance: Any, *args: Any, **kwargs: Any) -> bool:
    watchers: Sequence[Watcher]
    if not args or not (watchers := watchers_of(type(instance))):  # A parent's table is saved by keyword.
        return original(instance, *args, **kwargs)
    raw, model, force_insert, force_update, using, update_fields = args
    watch: Watch | None = vars(instance._state).pop("flu_watch", None)
    if raw or not (watchers := _noticing(watchers, update_fields)):
        return original(instance, *args)
    connection = connections[using]
    rides = (
        connection.vendor in RIDING_VENDORS and len(watchers) == 1 and _can_ride(instance.__class__, watchers[0].model)
    )
    needs_transaction = not rides or get_settings().delivery == "outbox"
    with ensure_transaction(connection) if needs_transaction else contextlib.nullcontext():
        if rides:
            watch = Watch(model, watchers, connection)
            ride = instance._state.flu_ride = _Ride(connection, watchers[0].reader(connection), watch.before[0])
            try:
                updated = original(instance, *args)
            finally:
                del instance._state.flu_ride
            after = [ride.after]
        else:
            if watch is None:
                watch = Watch(model, watchers, connection)
                if not force_insert and (keys := _keys(instance)):
                    watch.lock(keys)
                    # A row that appears from now on has no before-values, so it must not be overwritten.
                    force_insert = _is_absent(watch) and not (force_update or update_fields)
            updated = original(instance, raw, model, force_insert, force_update, using, update_fields)
            after = watch.read(_keys(instance))
        instance._state.db, instance._state.adding = using, False  # As the user's functions expect to find it.
        watch.report(after, lambda pk: instance)
    return updated


def do_insert(original: Callable[..., Any], instance: Any, *args: Any, **kwargs: Any) -> Any:
    if (ride := vars(instance._state).get("flu_ride")) is None:
        return original(instance, *args, **kwargs)
    _, _, fields, wanted, _ = args
    statements = returning.compile_save(ride.connection, ride.reader, instance, fields)
    results = returning.run_insert(ride.connection, statements, ride.reader.columns_sql, wanted)
    ride.after = {ride.reader.identity(row): row for row, _ in results}
    return [returned for _, returned in results]


def do_update(original: Callable[..., Any], instance: Any, *args: Any, **kwargs: Any) -> Any:
    if (ride := vars(instance._state).get("flu_ride")) is None or not args[3]:
        return original(instance, *args, **kwargs)
    _, _, pk, values, _, _, *wanted = args  # Django 6 asks for fields back, and takes a list of rows for a bool.
    result = returning.run_update(ride.connection, ride.reader, pk, values, wanted[0] if wanted else ())
    if result is None:
        return []
    before, after, returned = result
    ride.before[ride.reader.identity(before)] = before
    ride.after[ride.reader.identity(after)] = after
    return [returned] if wanted else True


@cache
def _can_ride(model: Any, watched: type[Model]) -> bool:
    """Only a plain write of one table can be sent in Django's stead."""
    meta = model._meta.concrete_model._meta
    return (
        watched._meta.concrete_model is meta.concrete_model
        and not meta.parents
        and not meta.select_on_save
        and type(meta.base_manager) is Manager
        and model._do_update is Model._do_update
        and model._do_insert is Model._do_insert  # type: ignore[attr-defined]
    )


def _noticing(watchers: Sequence[Watcher], update_fields: frozenset[str] | None) -> Sequence[Watcher]:
    return [watcher for watcher in watchers if watcher.notices(update_fields)] if update_fields else watchers


def _keys(instance: Any) -> list[tuple[Any, ...]]:
    """The instance's primary key, if it has one yet. A child may hold it under a parent's name alone."""
    meta = instance._meta
    while not instance._is_pk_set(meta) and getattr(meta.pk.remote_field, "parent_link", False):
        meta = meta.pk.related_model._meta
    key = pk_tuple(meta.model, instance._get_pk_val(meta))
    return [] if any(part is None or hasattr(part, "resolve_expression") for part in key) else [key]


def _is_absent(watch: Watch) -> bool:
    watcher = watch.watchers[0]
    same_table = watcher.model._meta.concrete_model is watch.model._meta.concrete_model
    return same_table and not watch.before[0]
