"""What PostgreSQL's catalog says of tables, and of the triggers that are installed on them."""

import json
from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple

from django.db.backends.base.base import BaseDatabaseWrapper
from django.db.models import Model

from flu_django.capture.build.methods import TRIGGER_NAME
from flu_django.capture.meta import AnyField
from flu_django.capture.orm.catalogs import stored_name
from flu_django.db.raw import raw_query

FUNCTION_PREFIX = "flu_django_"
# A function's source starts with this, the application's name in hex, and the digests of its layouts.
HEADING = "\n-- flu_django "


class ColumnType(NamedTuple):
    """Of a domain, this is the type beneath it."""

    # The column's, which a new name does not change.
    number: int
    sql: str
    # An extension's operator is not on a function's search path.
    equals_sql: str
    is_array: bool
    # These are of an array's items.
    name: str
    is_built_in: bool
    is_range: bool


class Part(NamedTuple):
    """A table, or one of its partitions or children."""

    oid: int
    sql: str
    is_partition: bool


@dataclass
class Table:
    schema_sql: str
    # Empty if that is the role which asks.
    owner_sql: str
    is_table: bool
    columns: dict[str, ColumnType]
    # The table itself comes first.
    parts: list[Part]
    # The columns that decide a row's partition. None stands for an expression.
    partitioned_by: set[str | None]

    @property
    def sql(self) -> str:
        return self.parts[0].sql

    @property
    def oid(self) -> int:
        return self.parts[0].oid

    def column_of(self, field: AnyField) -> str | None:
        """None if the table has no such column now."""
        return name if (name := stored_name(field.column or "")) in self.columns else None


class InstalledTrigger(NamedTuple):
    table: int
    table_sql: str
    name: str
    is_enabled: bool
    # PostgreSQL made it for a partition, after the one on the partitioned table.
    is_clone: bool
    is_on_search_path: bool

    @property
    def place(self) -> tuple[int, str]:
        """Its table, and its name without the number at the end."""
        return self.table, self.name.rstrip("0123456789")


@dataclass
class InstalledFunction:
    sql: str
    source: str
    triggers: list[InstalledTrigger]

    def __post_init__(self) -> None:
        self.application, *self.layouts = self.source.removeprefix(HEADING).partition("\n")[0].split(" ")


# A type that was there before any user's object has an oid below 16384.
_TABLES = """
SELECT given, json_build_array(
    relnamespace::regnamespace::text,
    CASE WHEN pg_get_userbyid(relowner) = current_user THEN '' ELSE relowner::regrole::text END,
    relkind IN ('r', 'p'),
    (SELECT json_object_agg(attname, json_build_array(
        attnum, format_type(base.oid, -1),
        coalesce((SELECT format('OPERATOR(%%s.=)', oprnamespace::regnamespace) FROM pg_operator
            WHERE (oprname, oprleft, oprright, oprnamespace) = ('=', base.oid, base.oid, base.typnamespace)), '='),
        base.typcategory = 'A', item.typname, item.oid < 16384, item.typtype = 'r'))
     FROM pg_attribute CROSS JOIN LATERAL (
        WITH RECURSIVE beneath AS (
            SELECT atttypid AS oid
            UNION ALL SELECT typbasetype FROM beneath JOIN pg_type USING (oid) WHERE typtype = 'd'
        ) SELECT pg_type.* FROM beneath JOIN pg_type USING (oid) WHERE typtype <> 'd'
     ) AS base
     JOIN pg_type item ON item.oid = CASE base.typcategory WHEN 'A' THEN base.typelem ELSE base.oid END
     WHERE attrelid = c.oid AND attnum > 0),
    (SELECT json_agg(json_build_array(
        part.oid::bigint, format('%%s.%%I', part.relnamespace::regnamespace, part.relname), part.relispartition)
        ORDER BY part.oid <> c.oid, part.oid)
     FROM pg_class part WHERE part.oid = ANY(family) AND (part.oid = c.oid OR part.relkind IN ('r', 'p'))),
    ARRAY(SELECT attname FROM pg_partitioned_table CROSS JOIN unnest(partattrs) AS number
          LEFT JOIN pg_attribute ON attrelid = partrelid AND attnum = number WHERE partrelid = ANY(family))
)::text
FROM unnest(%s::text[]) AS given JOIN pg_class c ON c.oid = to_regclass(given)
CROSS JOIN LATERAL (
    WITH RECURSIVE below(oid) AS (SELECT c.oid UNION SELECT inhrelid FROM pg_inherits JOIN below ON inhparent = oid)
    SELECT array_agg(oid) AS family FROM below
) AS families
"""

_FUNCTIONS = """
SELECT format('%%s.%%I', pronamespace::regnamespace, proname), prosrc, to_json(ARRAY(
    SELECT json_build_array(
        c.oid::bigint, format('%%s.%%I', relnamespace::regnamespace, relname), tgname, tgenabled IN ('O', 'A'),
        tgparentid <> 0, pg_table_is_visible(c.oid))
    FROM pg_depend JOIN pg_trigger t ON t.oid = objid JOIN pg_class c ON c.oid = tgrelid
    WHERE classid = 'pg_trigger'::regclass AND refclassid = 'pg_proc'::regclass AND refobjid = p.oid
        AND starts_with(tgname, %s)
    ORDER BY c.oid, tgname
))::text
FROM pg_proc p WHERE proname LIKE %s AND starts_with(prosrc, %s) ORDER BY proname
"""


def read_tables(connection: BaseDatabaseWrapper, models: Iterable[type[Model]]) -> dict[type[Model], Table]:
    """Of the models that have one. It locks none."""
    names = {model: connection.ops.quote_name(model._meta.db_table).replace("%%", "%") for model in models}
    tables = {}
    for name, described in raw_query(connection, _TABLES, [list(set(names.values()))]):
        schema, owner, is_table, columns, parts, partitioned_by = json.loads(described)
        columns = {column: ColumnType(*kind) for column, kind in (columns or {}).items()}
        tables[name] = Table(schema, owner, is_table, columns, list(map(Part._make, parts)), set(partitioned_by))
    return {model: tables[name] for model, name in names.items() if name in tables}


def read_functions(connection: BaseDatabaseWrapper) -> list[InstalledFunction]:
    pattern = FUNCTION_PREFIX.replace("_", r"\_") + "%"
    return [
        InstalledFunction(sql, source, list(map(InstalledTrigger._make, json.loads(triggers))))
        for sql, source, triggers in raw_query(connection, _FUNCTIONS, [TRIGGER_NAME, pattern, HEADING])
    ]
