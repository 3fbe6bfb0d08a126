"""The one way to read rows: SQL that is compiled once for a model and a database, and that locks what it reads."""

import contextlib
import enum
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import islice
from operator import itemgetter
from typing import TYPE_CHECKING, Any, TypeVar

from django.db import transaction
from django.db.backends.base.base import BaseDatabaseWrapper
from django.db.models import Field, Model
from django.db.models.sql import Query

from flu_django.db.transactions import in_transaction

CHUNK_SIZE = 1000

if TYPE_CHECKING:
    AnyField = Field[Any, Any]
else:
    AnyField = Field

Item = TypeVar("Item")
# Values as the driver returns them. They are converted only if they end up in an event.
Row = Sequence[Any]
Rows = dict[Any, Row]


class Lock(enum.Enum):
    NONE = enum.auto()
    WAIT = enum.auto()
    # Raises OperationalError where another transaction holds a row.
    NOWAIT = enum.auto()


def chunks(items: Iterable[Item], size: int = CHUNK_SIZE) -> Iterator[list[Item]]:
    iterator = iter(items)
    while chunk := list(islice(iterator, size)):
        yield chunk


def pk_fields(model: type[Model]) -> list[AnyField]:
    return list(model._meta.pk_fields)


def pk_tuple(model: type[Model], pk: Any) -> tuple[Any, ...]:
    return tuple(pk) if model._meta.is_composite_pk else (pk,)


def unique_sets(model: type[Model]) -> list[list[AnyField]]:
    """Every set of fields that tells the model's rows apart."""
    meta: Any = (model._meta.concrete_model or model)._meta
    named = [*meta.unique_together, *(constraint.fields for constraint in meta.total_unique_constraints)]
    return [
        pk_fields(model),
        *([field] for field in meta.concrete_fields if field.unique and not field.primary_key),
        *([meta.get_field(name) for name in names] for names in named),
    ]


def ensure_transaction(connection: BaseDatabaseWrapper) -> contextlib.AbstractContextManager[object]:
    return contextlib.nullcontext() if in_transaction(connection) else transaction.atomic(connection.alias)


class Selected:
    """A field as a database selects it."""

    def __init__(self, field: AnyField, connection: BaseDatabaseWrapper) -> None:
        compiler = Query(field.model).get_compiler(connection=connection)
        column = field.get_col(field.model._meta.db_table)
        self.field = field
        self.sql: str = column.select_format(compiler, *compiler.compile(column))[0]
        self._column = column
        self.converters = connection.ops.get_db_converters(column) + column.get_db_converters(connection)

    def to_python(self, value: Any, connection: BaseDatabaseWrapper) -> Any:
        for convert in self.converters:
            value = convert(value, self._column, connection)
        return value


def qualified(field: AnyField, connection: BaseDatabaseWrapper) -> str:
    quote = connection.ops.quote_name
    return f"{quote(field.model._meta.db_table)}.{quote(field.column or '')}"


def match_sql(
    fields: Sequence[AnyField], keys: Sequence[Sequence[Any]], connection: BaseDatabaseWrapper
) -> tuple[str, list[Any]]:
    """A condition for the rows whose `fields` hold one of the `keys`."""
    if not keys:
        return "1 = 0", []
    columns = [qualified(field, connection) for field in fields]
    params = [
        field.get_db_prep_value(value, connection) for key in keys for field, value in zip(fields, key, strict=True)
    ]
    if len(keys) == 1:
        return " AND ".join(f"{column} = %s" for column in columns), params
    if len(fields) == 1:
        return f"{columns[0]} IN ({', '.join(['%s'] * len(keys))})", params
    tuples = ", ".join([f"({', '.join(['%s'] * len(fields))})"] * len(keys))
    return f"({', '.join(columns)}) IN ({'VALUES ' if connection.vendor == 'sqlite' else ''}{tuples})", params


class Reader:
    """Reads some fields of a model, with its primary key first."""

    def __init__(self, model: type[Model], fields: Sequence[AnyField], connection: BaseDatabaseWrapper) -> None:
        self.model = model._meta.concrete_model or model
        self.key_fields = pk_fields(model)
        self.columns = [Selected(field, connection) for field in fields]
        self._indexes = {field: index for index, field in enumerate(fields)}
        self.identity: Callable[[Row], Any] = itemgetter(*range(len(self.key_fields)))
        self.columns_sql = ", ".join(column.sql for column in self.columns)
        self.table_sql = connection.ops.quote_name(self.model._meta.db_table)
        self._select = f"SELECT {self.columns_sql} FROM {self.table_sql}{_join_parents(self.model, connection, set())}"
        # One order for every writer, so that the locks cannot cross.
        self._order = f" ORDER BY {', '.join(qualified(field, connection) for field in self.key_fields)}"
        self._locks = dict.fromkeys(Lock, "")
        if connection.features.has_select_for_update:
            no_key = connection.features.has_select_for_no_key_update
            self._locks[Lock.WAIT] = " " + connection.ops.for_update_sql(no_key=no_key)
            self._locks[Lock.NOWAIT] = " " + connection.ops.for_update_sql(no_key=no_key, nowait=True)

    def read(
        self,
        connection: BaseDatabaseWrapper,
        keys: Iterable[Sequence[Any]],
        by: Sequence[AnyField] | None = None,
        *,
        lock: Lock = Lock.WAIT,
    ) -> Rows:
        """The rows whose fields `by` (default: the primary key) hold one of the `keys`."""
        fields = by or self.key_fields
        rows: Rows = {}
        size = min(CHUNK_SIZE, (connection.features.max_query_params or 2**16) // len(fields))
        for chunk in chunks(keys, size):
            rows |= self.read_where(connection, *match_sql(fields, chunk, connection), lock=lock)
        return rows

    def read_where(
        self,
        connection: BaseDatabaseWrapper,
        where: str,
        params: Sequence[Any],
        *,
        lock: Lock = Lock.WAIT,
        limit: int = 0,
    ) -> Rows:
        with connection.cursor() as cursor:
            self.execute(connection, cursor, where, params, lock=lock, limit=limit)
            return {self.identity(row): row for row in cursor.fetchall()}

    def execute(
        self,
        connection: BaseDatabaseWrapper,
        cursor: Any,
        where: str,
        params: Sequence[Any],
        *,
        lock: Lock = Lock.WAIT,
        limit: int = 0,
    ) -> None:
        limit_sql = f" {connection.ops.limit_offset_sql(0, limit)}" if limit else ""
        with transaction.mark_for_rollback_on_error(connection.alias):
            if lock is not Lock.NONE and connection.vendor == "sqlite" and not locks_at_begin(connection):
                # SQLite has one lock, and fails a reader that wants it later instead of letting it wait.
                cursor.execute(f"DELETE FROM {self.table_sql} WHERE 0")
            cursor.execute(f"{self._select} WHERE {where}{self._order}{limit_sql}{self._locks[lock]}", params)

    def value(self, field: AnyField, row: Row, connection: BaseDatabaseWrapper) -> Any:
        index = self._indexes[field]
        return self.columns[index].to_python(row[index], connection)

    def key(self, row: Row, connection: BaseDatabaseWrapper) -> tuple[Any, ...]:
        return tuple([self.columns[index].to_python(row[index], connection) for index in range(len(self.key_fields))])

    def instance(self, model: type[Model], row: Row, connection: BaseDatabaseWrapper) -> Model:
        """An instance for the user's functions. Fields that were not read are deferred."""
        values = {
            column.field.attname: column.to_python(value, connection)
            for column, value in zip(self.columns, row, strict=True)
        }
        names = [field.attname for field in model._meta.concrete_fields if field.attname in values]
        return model.from_db(connection.alias, names, [values[name] for name in names])


def locks_at_begin(connection: BaseDatabaseWrapper) -> bool:
    """Whether SQLite takes its write lock as a transaction begins."""
    mode = connection.settings_dict["OPTIONS"].get("transaction_mode") or ""
    return mode.upper() in ("IMMEDIATE", "EXCLUSIVE")


def _join_parents(model: type[Model], connection: BaseDatabaseWrapper, joined: set[type[Model]]) -> str:
    sql = ""
    links: dict[type[Model], Any] = model._meta.parents
    for parent, link in links.items():
        if link and parent not in joined:
            joined.add(parent)
            sql += (
                f" INNER JOIN {connection.ops.quote_name(parent._meta.db_table)}"
                f" ON {qualified(link, connection)} = {qualified(link.target_field, connection)}"
                f"{_join_parents(parent, connection, joined)}"
            )
    return sql
