"""`bulk_create()`, which also adds many-to-many links."""

import contextlib
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from django.db import OperationalError, connections, transaction
from django.db.models import Model, QuerySet
from django.db.models.constants import OnConflict

from flu_django.capture import returning
from flu_django.capture.registry import Watcher, watchers_of
from flu_django.capture.rows import (
    AnyField,
    Rows,
    chunks,
    ensure_transaction,
    match_sql,
    pk_fields,
    qualified,
    unique_sets,
)
from flu_django.capture.watching import Keys, Watch

_MYSQL_SUBQUERY_HAS_MANY_ROWS = 1242

# For each row that a statement wrote: its primary key, and the values that Django asked for.
Written = list[tuple[tuple[Any, ...], list[Any]]]


def batched_insert(original: Callable[..., Any], queryset: Any, *args: Any, **kwargs: Any) -> Any:
    table = queryset.model._meta.concrete_model
    watchers = [watcher for watcher in watchers_of(queryset.model) if watcher.model._meta.concrete_model is table]
    if not watchers:
        return original(queryset, *args, **kwargs)
    # On a copy, because `save()` calls `_insert` too.
    watched = queryset._chain()
    watched._insert = partial(_insert, queryset, watchers)
    with ensure_transaction(connections[queryset.db]), transaction.mark_for_rollback_on_error(queryset.db):
        return original(watched, *args, **kwargs)


def _insert(
    queryset: "QuerySet[Any]",
    watchers: Sequence[Watcher],
    instances: Sequence[Model],
    *,
    fields: Sequence[AnyField],
    using: str,
    returning_fields: Sequence[AnyField] | None = None,
    **conflict_options: Any,
) -> list[list[Any]]:
    batch = _Batch(Watch(queryset.model, watchers, connections[using]), instances, fields, conflict_options)
    if batch.connection.features.can_return_rows_from_bulk_insert:
        return batch.insert(returning_fields or ())
    batch.insert_blindly()
    return []


class _Batch:
    def __init__(
        self, watch: Watch, instances: Sequence[Model], fields: Sequence[AnyField], conflict_options: dict[str, Any]
    ) -> None:
        self.connection = watch.connection
        self._watch = watch
        self._instances = instances
        self._on_conflict = conflict_options.get("on_conflict")
        self._unique_sets = [conflict_options["unique_fields"]] if conflict_options.get("unique_fields") else None
        self._key_fields = pk_fields(watch.model)
        self._statements = returning.compile_insert(self.connection, watch.model, instances, fields, **conflict_options)

    def insert(self, wanted: Sequence[AnyField]) -> list[list[Any]]:
        watch = self._watch
        if self._on_conflict is OnConflict.UPDATE:
            written = self._upsert(wanted)
            watch.report(watch.read([*self._locked_keys(), *(key for key, _ in written)]))
        else:
            written = self._run(self._statements, wanted)
            held = {} if self._on_conflict else self._adopt(written)
            for chunk in chunks(key for key, _ in written):
                watch.report(watch.read(chunk), held.get)
        return [returned for _, returned in written]

    def insert_blindly(self) -> None:
        """Without RETURNING, as on MySQL, rows are found again by whatever is unique about them."""
        watch = self._watch
        if self._on_conflict:
            self._lock_conflicts()
        with self.connection.cursor() as cursor:
            for statement in self._statements:
                cursor.execute(*statement)
        after: list[Rows] = [{} for _ in watch.watchers]
        sets = unique_sets(watch.model)
        for keys, fields in [(self._locked_keys(), None), *((self._keys(fields), fields) for fields in sets)]:
            for rows, found in zip(after, watch.read(keys, fields), strict=True):
                rows.update(found)
        if lost := sum(not any(_key(instance, fields) for fields in sets) for instance in self._instances):
            watch.warn_of_lost_rows(lost, "bulk_create()")
        watch.report(after)

    def _adopt(self, written: Written) -> dict[tuple[Any, ...], Model]:
        """Give the instances their keys ahead of Django, for the user's functions."""
        held = dict(zip((key for key, _ in written), self._instances, strict=False))
        for key, instance in held.items():
            if instance.pk is None:
                instance.pk = key[0]
            instance._state.db = self.connection.alias
        return held

    def _upsert(self, wanted: Sequence[AnyField]) -> Written:
        """Update no row whose before-values are unknown: one inserted since the read, or missed by it."""
        self._lock_conflicts()
        while True:
            with contextlib.suppress(_UnreadRowError), transaction.atomic(self.connection.alias):
                return self._upsert_locked_rows(wanted)
            with transaction.atomic(self.connection.alias):  # A rehearsal, to learn which rows those are.
                touched = [key for key, _ in self._run(self._statements, ())]
                transaction.set_rollback(True, self.connection.alias)
            known = len(self._watch.before[0])
            self._watch.lock(touched)
            # Finding no new row is not enough: the one that was in the way may have been deleted since.
            if len(self._watch.before[0]) == known and len(set(touched)) < len(self._instances):  # It repeats a row.
                return self._run(self._statements, wanted)

    def _upsert_locked_rows(self, wanted: Sequence[AnyField]) -> Written:
        locked, params = match_sql(self._key_fields, self._locked_keys(), self.connection)
        if self.connection.vendor == "mysql":
            # Its upsert has no WHERE, but it can be made to fail.
            column = qualified(self._key_fields[0], self.connection)
            guard = f", {column} = IF({locked}, {column}, (SELECT {column} UNION ALL SELECT {column}))"
        else:
            guard = f" WHERE {locked}"
        try:
            written = self._run([(sql + guard, [*given, *params]) for sql, given in self._statements], wanted)
        except OperationalError as error:
            if error.args[:1] == (_MYSQL_SUBQUERY_HAS_MANY_ROWS,):
                raise _UnreadRowError from None
            raise
        if len(written) < len(self._instances):
            raise _UnreadRowError
        return written

    def _lock_conflicts(self) -> None:
        for fields in self._unique_sets or unique_sets(self._watch.model):
            self._watch.lock(self._keys(fields), fields)

    def _locked_keys(self) -> Keys:
        reader = self._watch.watchers[0].reader(self.connection)
        return [reader.key(row, self.connection) for row in self._watch.before[0].values()]

    def _keys(self, fields: Sequence[AnyField]) -> Keys:
        return [key for instance in self._instances if (key := _key(instance, fields))]

    def _run(self, statements: Sequence[returning.Statement], wanted: Sequence[AnyField]) -> Written:
        reader = self._watch.watchers[0].reader(self.connection)
        key_sql = ", ".join(column.sql for column in reader.columns[: len(self._key_fields)])
        rows = returning.run_insert(self.connection, statements, key_sql, wanted)
        return [(reader.key(row, self.connection), returned) for row, returned in rows]


class _UnreadRowError(Exception):
    """An upsert met a row that was not read and locked first."""


def _key(instance: Model, fields: Sequence[AnyField]) -> list[Any] | None:
    """The instance's values for these fields, if Python knows them all."""
    values = [vars(instance).get(field.attname) for field in fields]
    return None if any(value is None or hasattr(value, "resolve_expression") for value in values) else values
