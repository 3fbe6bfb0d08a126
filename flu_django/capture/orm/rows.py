"""The one way to read rows. It goes past the ORM, so past any cache of its queries too."""

import contextlib
import enum
import logging
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cache, lru_cache
from itertools import accumulate
from typing import Any, TypeVar

from django.core.exceptions import EmptyResultSet
from django.db import connections
from django.db.backends.base.base import BaseDatabaseWrapper
from django.db.models import Model, QuerySet
from django.db.models.sql import Query

from flu_django.advice import command
from flu_django.capture.changes import Unreadable, Values
from flu_django.capture.meta import AnyField, Key, columns_of, is_wide, pk_fields
from flu_django.capture.orm.tables import Table
from flu_django.db.tables import chunks

logger = logging.getLogger("flu_django")

CHUNK_BYTES = 4 * 1024 * 1024
# So few rows are read at once, whatever their size.
FEW = 4
# A row is small if its wide values have no more bytes than this.
_SMALL_ROW = 2048

_SIZE_SQL = {"postgresql": "octet_length({}::text)", "mysql": "OCTET_LENGTH({})", "sqlite": "length(CAST({} AS BLOB))"}

Item = TypeVar("Item")
# A row as the driver returns it.
Raw = Sequence[Any]
# SQL, and its parameters.
Clause = tuple[str, Sequence[Any]]


@dataclass(slots=True)
class Row:
    """A row before a write and after it. None is where it does not exist."""

    before: Values | None
    after: Values | None
    instance: Model | None = None

    @property
    def values(self) -> Values:
        return self.after or self.before or {}

    @property
    def action(self) -> str:
        return "create" if self.before is None else "destroy" if self.after is None else "update"

    def key(self, fields: Iterable[AnyField]) -> Key:
        values = self.values
        return tuple([values[field.attname] for field in fields])

    def plus(self, before: Values, after: Values) -> "Row":
        """With more columns."""
        return Row(self.before and before | self.before, self.after and after | self.after, self.instance)


class Lock(enum.Enum):
    NONE = enum.auto()
    WAIT = enum.auto()
    # Where another transaction holds a row, this raises OperationalError, and the next leaves the row out.
    NOWAIT = enum.auto()
    SKIP = enum.auto()

    def sql(self, table: Table) -> str:
        features = table.connection.features
        if self is Lock.NONE or not (table.traits.locks and features.has_select_for_update):
            return ""
        return " " + table.connection.ops.for_update_sql(
            no_key=features.has_select_for_no_key_update,
            nowait=self is Lock.NOWAIT,
            skip_locked=self is Lock.SKIP and features.has_select_for_update_skip_locked,
        )


def in_order(items: Iterable[Item]) -> list[Item]:
    """Sorted, where a field's own type allows it."""
    items = list(items)
    with contextlib.suppress(TypeError):
        return sorted(items)  # type: ignore[type-var]
    return items


def qualified(field: AnyField, connection: BaseDatabaseWrapper) -> str:
    quote = connection.ops.quote_name
    return f"{quote(field.model._meta.db_table)}.{quote(field.column or '')}"


def match_sql(fields: Sequence[AnyField], keys: Sequence[Key], connection: BaseDatabaseWrapper) -> Clause:
    """A condition for the rows whose `fields` hold one of the `keys`."""
    if not keys:
        return "1 = 0", []
    if len(fields) == 1 and _is_converted_in_sql(field := fields[0]):
        lookup: Any = field.get_lookup("in")
        condition = lookup(field.get_col(field.model._meta.db_table), [value for (value,) in keys])
        clause: Clause = Query(field.model).get_compiler(connection=connection).compile(condition)
        return clause
    columns = [qualified(field, connection) for field in fields]
    params = [
        field.get_db_prep_value(value, connection) for key in keys for field, value in zip(fields, key, strict=True)
    ]
    if len(keys) == 1:
        return " AND ".join(f"{column} = %s" for column in columns), params
    if len(fields) == 1:
        # A driver takes longer over a long list of parameters than the database takes to find the rows.
        if all(type(param) is int for param in params):
            return f"{columns[0]} IN ({', '.join(map(str, params))})", []
        return f"{columns[0]} IN ({', '.join(['%s'] * len(keys))})", params
    tuples = ", ".join([f"({', '.join(['%s'] * len(fields))})"] * len(keys))
    return f"({', '.join(columns)}) IN ({'VALUES ' if connection.vendor == 'sqlite' else ''}{tuples})", params


def _is_converted_in_sql(field: AnyField) -> bool:
    """Then only its own lookup can compare it."""
    return hasattr(field, "get_placeholder") or hasattr(field, "get_placeholder_sql")


def inlined(clause: Clause, connection: BaseDatabaseWrapper) -> str:
    """With its parameters written into it, for use in a statement that has others."""
    sql, params = clause
    if not params:
        return sql
    if connection.vendor == "postgresql":
        sql = connection.ops.compose_sql(sql, params)  # type: ignore[attr-defined]
    else:
        sql %= tuple(map(connection.schema_editor().quote_value, params))
    return sql.replace("%", "%%")


def select(connection: BaseDatabaseWrapper, sql: str, params: Sequence[Any]) -> list[Raw]:
    with connection.cursor() as cursor:
        cursor.execute(sql, params)
        return list(cursor.fetchall())


def keys_of(queryset: "QuerySet[Any]", connection: BaseDatabaseWrapper, table: type[Model]) -> list[Key]:
    """The keys of the rows that a queryset matches now, in one of its model's tables."""
    selection = _selection(table, frozenset(), connection.alias)
    query = queryset.values_list(*(field.attname for field in pk_fields(table))).query
    try:
        raws = select(connection, *query.get_compiler(connection.alias).as_sql())
    except EmptyResultSet:
        return []
    return list(dict.fromkeys(selection.key(raw, connection) for raw in raws))


class Conversion:
    """How some columns are selected, and how their fields turn what the driver returns into Python's values."""

    def __init__(self, columns: Mapping[str, Any], connection: BaseDatabaseWrapper) -> None:
        """`columns` are Django's expressions, by the names that their values get."""
        compiler = Query(None).get_compiler(connection=connection)
        self.columns = [
            inlined(each.select_format(compiler, *compiler.compile(each)), connection) for each in columns.values()
        ]
        self.sql = ", ".join(self.columns)
        self._names = list(columns)
        self._converters = [
            (name, column, converters)
            for name, column in columns.items()
            if (converters := connection.ops.get_db_converters(column) + column.get_db_converters(connection))
        ]

    def values(self, raw: Raw, connection: BaseDatabaseWrapper) -> Values:
        values = dict(zip(self._names, raw, strict=False))
        for name, column, converters in self._converters:
            if name in values:
                value = stored = values[name]
                try:
                    for convert in converters:
                        value = convert(value, column, connection)
                except Exception as error:
                    value = Unreadable(stored, error)
                values[name] = value
        return values


class Selection(Conversion):
    """Some columns of a table, with its primary key first. It is compiled once for a database."""

    def __init__(self, model: type[Model], names: frozenset[str], connection: BaseDatabaseWrapper) -> None:
        self.key_fields = pk_fields(model)
        fields = [*self.key_fields, *(field for field in columns_of(model) if field.attname in names)]
        fields = list(dict.fromkeys(fields))
        super().__init__({field.attname: field.get_col(model._meta.db_table) for field in fields}, connection)
        size_sql = _SIZE_SQL[connection.vendor]
        # The size of each column that may be large, by its place.
        self._sizes = {
            place: f"COALESCE({size_sql.format(qualified(field, connection))}, 0)"
            for place, field in enumerate(fields)
            if field not in self.key_fields and is_wide(field)
        }
        self.is_wide = bool(self._sizes)
        self.size_sql = " + ".join(self._sizes.values())
        self._converts_key = any(column.target in self.key_fields for _, column, _ in self._converters)

    def key(self, raw: Raw, connection: BaseDatabaseWrapper) -> Key:
        start = raw[: len(self.key_fields)]
        return tuple(self.values(start, connection).values() if self._converts_key else start)

    def without_large_values(self) -> list[str]:
        """The columns with null for each large value, and then one that is true only if the row has none."""
        columns = [
            f"CASE WHEN {size} <= {_SMALL_ROW} THEN {column} END" if (size := self._sizes.get(place)) else column
            for place, column in enumerate(self.columns)
        ]
        return [*columns, f"{self.size_sql} <= {_SMALL_ROW}"]


@lru_cache(maxsize=4096)
def _selection(model: type[Model], names: frozenset[str], alias: str) -> Selection:
    return Selection(model, names, connections[alias])


class Reader:
    """Reads the key and the columns in `names`, as far as the table has them. It surely has those in `written`."""

    __slots__ = ("connection", "selection", "table")

    def __init__(
        self, table: Table, names: frozenset[str] = frozenset(), written: frozenset[str] = frozenset()
    ) -> None:
        if not (names <= written or names - written <= table.key_names):
            table = table.pinned()
        if missing := names & table.missing:
            _warn_of_missing_columns(table.model, missing)
            names -= missing
        self.table = table
        self.connection = table.connection
        self.selection = _selection(table.model, names, table.connection.alias)

    def values(self, raw: Raw) -> Values:
        return self.selection.values(raw, self.connection)

    def key(self, raw: Raw) -> Key:
        return self.selection.key(raw, self.connection)

    def find(self, fields: Sequence[AnyField], keys: Iterable[Key], lock: Lock = Lock.NONE) -> list[Raw]:
        """The rows whose `fields` hold one of the `keys`. They are all read at once, so they should be narrow."""
        raws: list[Raw] = []
        for chunk in chunks(keys):
            where, params = match_sql(fields, chunk, self.connection)
            sql = f"SELECT {self.selection.sql} FROM {self.table.sql} WHERE {where}{lock.sql(self.table)}"
            raws += select(self.connection, sql, params)
        return raws

    def read(
        self, keys: Iterable[Key], lock: Lock = Lock.NONE, only: Clause | None = None
    ) -> Iterator[tuple[list[Key], dict[Key, Raw]]]:
        """Chunks of the keys, each with its rows, and bounded in rows and in bytes. `only` is a further condition."""
        for chunk in chunks(keys):
            for part in self._split(chunk, lock, only) if self.selection.is_wide and len(chunk) > FEW else [chunk]:
                yield part, self._select(self.selection.sql, part, lock, only)

    def scan(self, after: Key | None, upto: Key | None, most: int) -> Iterator[list[Raw]]:
        """The rows past one key and up to another, in the database's order. A page is bounded in rows and in bytes."""
        count = most
        while True:
            if self.selection.is_wide:
                count = min(most, 2 * count)  # Where rows are large, few are measured in vain.
                totals = accumulate(size for (size,) in self._between(self.selection.size_sql, after, upto, count))
                count = next((place for place, total in enumerate(totals, 1) if total >= CHUNK_BYTES), count)
            if raws := self._between(self.selection.sql, after, upto, count):
                yield raws
            if len(raws) < count:
                return
            after = self.key(raws[-1])

    def _between(self, columns: str, after: Key | None, upto: Key | None, count: int) -> list[Raw]:
        fields, connection = self.selection.key_fields, self.connection
        names = [qualified(field, connection) for field in fields]
        conditions, params = ["1 = 1"], []
        for bound, whole, first in ((after, ">", ">="), (upto, "<=", "<=")):
            if bound is not None:
                values = [field.get_db_prep_value(each, connection) for field, each in zip(fields, bound, strict=True)]
                conditions.append(f"({', '.join(names)}) {whole} ({', '.join(['%s'] * len(names))})")
                params += values
                if len(names) > 1:  # MySQL uses no index to compare several columns at once.
                    conditions.append(f"{names[0]} {first} %s")
                    params.append(values[0])
        rest = f"WHERE {' AND '.join(conditions)} ORDER BY {', '.join(names)} LIMIT {count:d}"
        return select(connection, f"SELECT {columns} FROM {self.table.sql} {rest}", params)

    def _split(self, keys: list[Key], lock: Lock, only: Clause | None) -> Iterator[list[Key]]:
        selection, size = self.selection, self.selection.size_sql
        sizes = self._select(", ".join([*selection.columns[: len(selection.key_fields)], size]), keys, lock, only)
        part: list[Key] = []
        total = 0
        for key in keys:
            part.append(key)
            if (total := total + (sizes[key][-1] if key in sizes else 0)) >= CHUNK_BYTES:
                yield part
                part, total = [], 0
        if part:
            yield part

    def _select(self, columns: str, keys: list[Key], lock: Lock, only: Clause | None) -> dict[Key, Raw]:
        table, fields = self.table, self.selection.key_fields
        where, params = match_sql(fields, keys, self.connection)
        if only:
            where, params = f"{where} AND ({only[0]})", [*params, *only[1]]
        source = table.sql if lock is Lock.NONE else table.by_key()
        raws = select(self.connection, f"SELECT {columns} FROM {source} WHERE {where}{locking(table, lock)}", params)
        return {self.key(raw): raw for raw in raws}


def locking(table: Table, lock: Lock) -> str:
    """The end of a query that locks rows in one order for every writer. MySQL's is that of its index already."""
    if (sql := lock.sql(table)) and table.connection.vendor == "postgresql":
        return f" ORDER BY {', '.join(qualified(field, table.connection) for field in pk_fields(table.model))}{sql}"
    return sql


def warn_of_unseen_rows(model: type[Model], count: int, why: str) -> None:
    label = model._meta.label
    logger.warning(
        "%d rows of %s %s, so they make no events. %s can send them.", count, label, why, command("export", label)
    )


@cache  # Once.
def _warn_of_missing_columns(model: type[Model], names: frozenset[str]) -> None:
    logger.warning(
        "The table of %s lacks %s, or this role may not read that. Events go without it.",
        model._meta.label,
        ", ".join(sorted(names)),
    )
