"""How the package reaches its own tables."""

from collections.abc import Collection, Iterable, Iterator, Sequence
from itertools import islice
from typing import Any, TypeVar

from django.core.exceptions import FullResultSet
from django.db import connections, router
from django.db.backends.base.base import BaseDatabaseWrapper
from django.db.models import Lookup, Manager, Model, QuerySet
from django.db.models.functions import Now

from flu_django.advice import migrate_command
from flu_django.exceptions import ConfigurationError

Item = TypeVar("Item")
Record = TypeVar("Record", bound=Model)

# Below 1,000, at which MariaDB turns a list into a subquery, and within SQLite's 999 parameters.
CHUNK_SIZE = 500
_KEYS_TOGETHER = 999  # As many as both allow, for a statement with no other parameter.


class _AtThisMoment(Lookup):
    """A condition that every row meets, and that adds no SQL. django-cachalot keeps no query that mentions Now."""

    def __init__(self) -> None:
        super().__init__(Now(), Now())

    def as_sql(self, compiler: Any, connection: Any) -> Any:
        raise FullResultSet


def own_rows(model: type[Record], using: str | None = None) -> QuerySet[Record]:
    """The rows as they are now: on the primary, since a replica may lag, and from no cache of queries.

    The answer may depend on the clock, or on a write in plain SQL, and a cache hears of neither.
    """
    return own_rows_of(model._default_manager, using)


def own_rows_of(manager: "Manager[Record]", using: str | None = None) -> QuerySet[Record]:
    rows = manager.using(using or router.db_for_write(manager.model)).filter(_AtThisMoment())
    return rows.nocache() if hasattr(rows, "nocache") else rows  # With django-cacheops.


def chunks(items: Iterable[Item], size: int = CHUNK_SIZE) -> Iterator[list[Item]]:
    """By default, as many as one statement can list."""
    rest = iter(items)
    return iter(lambda: list(islice(rest, size)), [])


def row_number(text: str) -> int | None:
    """None unless it is a number that every database can compare with an id."""
    return int(text) if text.isdecimal() and len(text) <= 18 else None


def rows_with_keys(
    connection: BaseDatabaseWrapper, model: type[Model], columns: Sequence[str], keys: Sequence[str]
) -> list[tuple[Any, ...]]:
    """Those whose first column has one of these UUIDs, in hex. The ORM takes longer over many than the database."""
    quote = connection.ops.quote_name
    query = f"SELECT {', '.join(map(quote, columns))} FROM {quote(model._meta.db_table)} WHERE {quote(columns[0])}"
    rows = []
    with connection.cursor() as cursor:
        for part in chunks(keys, _KEYS_TOGETHER):
            if connection.vendor == "postgresql":  # As one parameter, since psycopg is slow to fill in many.
                cursor.execute(f"{query} = ANY(string_to_array(%s, ',')::uuid[])", [",".join(part)])
            else:
                cursor.execute(f"{query} IN ({', '.join(['%s'] * len(part))})", part)
            rows += cursor.fetchall()
    return rows


def by_id(vendor: str, table: str, ids: Collection[int]) -> tuple[str, str]:
    """The source and the condition of a statement on these rows, which reads and waits for no other."""
    if vendor == "postgresql":  # It parses one array sooner than a thousand numbers.
        return table, f"id = ANY('{{{','.join(map(str, ids))}}}')"
    if vendor != "mysql":
        return table, f"id IN ({','.join(map(str, ids))})"
    # Where a list names most of a table, InnoDB scans the table whatever the hints. It then walks all dead rows, and
    # waits at each row that is not committed yet. In a join it looks each row up.
    wanted = " UNION ALL ".join(f"SELECT {row_id:d} AS wanted_id" for row_id in ids)
    return f"({wanted}) AS wanted STRAIGHT_JOIN {table} AS found FORCE INDEX (PRIMARY)", "id = wanted_id"


def delete_by_id(vendor: str, table: str, ids: Collection[int]) -> str:
    """The statement, to which conditions may be added."""
    source, condition = by_id(vendor, table, ids)
    return f"DELETE {'found ' if vendor == 'mysql' else ''}FROM {source} WHERE {condition}"


def has_table(model: type[Model], using: str) -> bool:
    return model._meta.db_table in connections[using].introspection.table_names()


def require_tables(*models: type[Model], using: str | None = None) -> None:
    """Raise if a table is missing, which no retry would mend. A database that is down raises its own error."""
    for model in models:
        if not has_table(model, alias := using or router.db_for_write(model)):
            raise ConfigurationError(
                f"Database {alias!r} has no table {model._meta.db_table}. Run {migrate_command(alias)}."
            )
