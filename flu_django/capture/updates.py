"""`QuerySet.update()`, which also carries `bulk_update`, SET_NULL and a reverse key's `add`, `remove` and `clear`."""

import pickle
import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from django.core.exceptions import EmptyResultSet, FullResultSet
from django.db import connections
from django.db.backends.base.base import BaseDatabaseWrapper
from django.db.models import F, Func, Model, Q, QuerySet, Value
from django.db.models.expressions import CombinedExpression
from django.db.models.functions import Now
from django.db.models.sql import UpdateQuery

from flu_django.capture.entities import is_named
from flu_django.capture.fields import stored_as
from flu_django.capture.registry import Watcher, watchers_of
from flu_django.capture.rows import (
    CHUNK_SIZE,
    Reader,
    Rows,
    chunks,
    ensure_transaction,
    pk_fields,
    unique_sets,
)
from flu_django.capture.watching import Keys, Watch

# SQLite takes 32,766 parameters in a statement.
_MAX_SQLITE_KEYS = 30_000


def update(original: Callable[..., int], queryset: "QuerySet[Any]", /, **values: Any) -> int:
    model, query = queryset.model, queryset.query
    watchers = [watcher for watcher in watchers_of(model) if watcher.notices(values)]
    if not watchers or query.is_sliced or query.combinator:  # Django refuses the last two.
        return original(queryset, **values)
    queryset._for_write = True  # type: ignore[attr-defined]
    connection = connections[queryset.db]
    with ensure_transaction(connection):
        count = _Update(original, queryset, values, watchers, connection).run()
    queryset._result_cache = None
    return count


class _Update:
    """Locks the rows that match and updates exactly those, so none can slip in between the read and the write."""

    def __init__(
        self,
        original: Callable[..., int],
        queryset: "QuerySet[Any]",
        values: Mapping[str, Any],
        watchers: Sequence[Watcher],
        connection: BaseDatabaseWrapper,
    ) -> None:
        self._original = original
        self._queryset = queryset.using(connection.alias)
        self._model: type[Model] = queryset.model
        self._values = values
        self._watchers = watchers
        self._connection = connection

    def run(self) -> int:
        connection, model = self._connection, self._model
        try:
            where = self._where()
        except EmptyResultSet:
            return self._write([])
        reader = self._watchers[0].reader(connection)
        if reader.model is model._meta.concrete_model:
            rows = reader.read_where(connection, *where, limit=CHUNK_SIZE + 1)
            if len(rows) <= CHUNK_SIZE:
                return self._update([reader.key(row, connection) for row in rows.values()], known=rows)
        key_chunks = self._lock_all(where)
        if self._is_row_by_row():
            return sum(map(self._update, key_chunks))
        return self._update([key for chunk in key_chunks for key in chunk])

    def _where(self) -> tuple[str, Sequence[Any]]:
        """The condition that Django's own UPDATE would have."""
        query = self._queryset.query.chain(UpdateQuery)
        query.clear_ordering(force=True)
        query.clear_select_clause()
        compiler = query.get_compiler(connection=self._connection)
        compiler.pre_sql_setup()
        try:
            sql, params = compiler.compile(query.where)
        except FullResultSet:
            return "1 = 1", ()
        return sql, params

    def _lock_all(self, where: tuple[str, Sequence[Any]]) -> Iterator[Keys]:
        """The keys of all matching rows, fixed before any changes. They wait in a file, so memory stays flat."""
        connection = self._connection
        reader = Reader(self._model, pk_fields(self._model), connection)
        streams = not connection.settings_dict.get("DISABLE_SERVER_SIDE_CURSORS")
        with tempfile.SpooledTemporaryFile(1024 * 1024) as spool:
            count = 0
            with connection.chunked_cursor() if streams else connection.cursor() as cursor:
                reader.execute(connection, cursor, *where)
                while rows := cursor.fetchmany(CHUNK_SIZE):
                    pickle.dump([reader.key(row, connection) for row in rows], spool)
                    count += 1
            spool.seek(0)
            for _ in range(count):
                yield pickle.load(spool)
            if not count:
                yield []  # Django still checks the values.

    def _is_row_by_row(self) -> bool:
        """Whether several statements, each for some of the rows, do just what one would."""
        unique = any(is_named(field, self._values) for fields in unique_sets(self._model) for field in fields)
        return not unique and all(map(self._depends_on_row_alone, self._values.values()))

    def _depends_on_row_alone(self, value: Any) -> bool:
        if isinstance(value, F):
            return value.name not in self._queryset.query.annotations  # type: ignore[attr-defined]
        if isinstance(value, Value | CombinedExpression | Func) and not isinstance(value, Now):
            return all(map(self._depends_on_row_alone, value.get_source_expressions()))
        return not hasattr(value, "resolve_expression")

    def _update(self, keys: Keys, known: Rows | None = None) -> int:
        watch = Watch(self._model, self._watchers, self._connection)
        if known is not None and len(self._watchers) == 1:
            watch.before = [known]
        else:
            watch.lock(keys)
        keys_after = self._keys_after(keys)
        count = self._write(keys)
        after = watch.read(keys_after)
        if (lost := len(watch.before[0]) - len(after[0])) > 0:
            watch.warn_of_lost_rows(lost, "an update of their primary key")
        watch.report(after)
        return count

    def _keys_after(self, keys: Keys) -> Keys:
        fields = pk_fields(self._model)
        if not any(is_named(field, self._values) for field in fields):
            return keys
        parts = {}
        for index, field in enumerate(fields):
            value = self._values.get(field.name, self._values.get(field.attname, F(field.attname)))
            if isinstance(value, Model):
                value = value.prepare_database_save(field)
            is_expression = hasattr(value, "resolve_expression")
            parts[f"flu_key_{index}"] = value if is_expression else Value(value, stored_as(field))
        return [key for chunk in chunks(keys) for key in self._only(chunk).annotate(**parts).values_list(*parts)]

    def _write(self, keys: Keys) -> int:
        if self._connection.vendor == "sqlite" and len(keys) > _MAX_SQLITE_KEYS:
            return self._original(self._queryset, **self._values)  # Safe: SQLite's lock keeps all other writers out.
        return self._original(self._only(keys), **self._values)

    def _only(self, keys: Keys) -> "QuerySet[Any]":
        """The user's queryset, with its annotations and order, for these rows and whatever its filter says by now."""
        queryset = self._queryset.all()
        queryset.query.clear_where()
        queryset.query.reset_refcounts({})
        pks = keys if self._model._meta.is_composite_pk else [key[0] for key in keys]
        queryset.query.add_q(Q(pk__in=pks))
        return queryset
