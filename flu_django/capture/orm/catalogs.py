"""What each database's catalog says of a table."""

from dataclasses import dataclass
from functools import lru_cache

from django.db import DatabaseError
from django.db.backends.base.base import BaseDatabaseWrapper

from flu_django.capture.build.methods import TRIGGER_NAME
from flu_django.db.raw import raw_cursor, raw_query


@dataclass(frozen=True)
class Traits:
    """The defaults are those of a table that is missing, or closed to this role."""

    # The columns that this role may read, and those of them whose values the database works out by itself.
    columns: frozenset[str] = frozenset()
    computed: frozenset[str] = frozenset()
    # Whether `SELECT *` is allowed.
    is_open: bool = False
    is_view: bool = False
    # Whether a trigger, a rule or a view can make a statement do other than it says. Or an insert store no row here.
    rewrites: bool = False
    diverts_inserts: bool = False
    has_row_security: bool = False
    # Whether RETURNING can be added to a statement, and whether rows can be locked.
    returns: bool = False
    locks: bool = False
    # On MySQL: the columns of the index PRIMARY, and whether a plain read sees an older state than a write does.
    primary: frozenset[str] = frozenset()
    reads_snapshot: bool = False


@lru_cache(maxsize=16384)
def folded(column: str) -> str:
    """A column's name, as it is compared. Some databases ignore its case, and PostgreSQL cuts it short."""
    return stored_name(column).lower()


def stored_name(column: str) -> str:
    """A column's name in PostgreSQL's catalog."""
    return _unquoted(column).encode()[:63].decode(errors="ignore")


def _unquoted(name: str) -> str:
    return name.strip('"`').replace("%%", "%")  # A model doubles it, since its statements take parameters.


def read_traits(connection: BaseDatabaseWrapper, table: str) -> Traits:
    if connection.vendor == "postgresql":
        return _postgresql(connection, table)
    try:
        columns = present_columns(connection, table)
    except DatabaseError as error:
        # No other database fails a transaction over this. But a lock that was not granted must fail the write.
        if error.args[0] in _MYSQL_NO_ACCESS or "no such table" in str(error):
            return Traits()
        raise
    return (_mysql if connection.vendor == "mysql" else _sqlite)(connection, table, columns)


def present_columns(connection: BaseDatabaseWrapper, table: str) -> frozenset[str]:
    """The columns at this moment. In a transaction, the read keeps anyone from dropping one until it ends."""
    with raw_cursor(connection) as cursor:
        cursor.execute(f"SELECT * FROM {connection.ops.quote_name(table)} WHERE 1 = 0", [])
        return frozenset(folded(column[0]) for column in cursor.description)


_TRIGGERS = f"""
SELECT tgtype::int FROM pg_trigger
WHERE NOT tgisinternal AND tgenabled <> 'D' AND NOT starts_with(tgname, '{TRIGGER_NAME}')
"""
# A write may wait for this query, and each table that it names takes PostgreSQL as long to plan as a small insert
# takes to run. So the catalogs of rules and of children are asked apart, and only about a table that may have some.
# In the bits of pg_relation_is_updatable, 4 stands for UPDATE.
_POSTGRESQL = f"""
SELECT
    ARRAY(SELECT ARRAY[attname::text, has_column_privilege(c.oid, attnum, 'SELECT')::text, attgenerated::text]
          FROM pg_attribute WHERE attrelid = c.oid AND attnum > 0 AND NOT attisdropped),
    has_table_privilege(c.oid, 'SELECT'),
    c.relkind NOT IN ('r', 'p'),
    ARRAY({_TRIGGERS} AND tgrelid = c.oid),
    c.relhasrules OR c.relhassubclass,
    row_security_active(c.oid),
    has_any_column_privilege(c.oid, 'UPDATE') AND pg_relation_is_updatable(c.oid, false) & 4 > 0
FROM pg_class c WHERE c.oid = to_regclass(%s)
"""
_RULES_AND_CHILDREN = f"""
SELECT
    EXISTS(SELECT FROM pg_rewrite WHERE ev_class = to_regclass(%s) AND ev_type <> '1'),
    ARRAY({_TRIGGERS} AND tgrelid = ANY(ARRAY(SELECT inhrelid FROM pg_inherits WHERE inhparent = to_regclass(%s))))
"""


def _postgresql(connection: BaseDatabaseWrapper, table: str) -> Traits:
    name = connection.ops.quote_name(table).replace("%%", "%")
    if not (rows := raw_query(connection, _POSTGRESQL, [name])):
        return Traits()
    columns, is_open, is_view, triggers, may_have_more, has_row_security, is_updatable = rows[0]
    has_rules = False
    if may_have_more:
        ((has_rules, of_children),) = raw_query(connection, _RULES_AND_CHILDREN, [name, name])
        triggers += of_children
    # In the bits of a trigger's type, 4 stands for INSERT, 2 for BEFORE and 64 for INSTEAD OF.
    return Traits(
        frozenset([folded(column) for column, is_readable, _ in columns if is_readable == "true"]),
        frozenset([folded(column) for column, _, generated in columns if generated]),
        is_open=is_open,
        is_view=is_view,
        rewrites=is_view or has_rules or bool(triggers),
        diverts_inserts=is_view or has_rules or any(kind & 4 and kind & (2 | 64) for kind in triggers),
        has_row_security=has_row_security,
        returns=not (is_view or has_rules),
        locks=is_updatable and not (is_view and (has_rules or any(kind & 64 for kind in triggers))),
    )


_MYSQL_NO_ACCESS = (1142, 1143, 1146)  # To the table, to a column; no such table.
_MYSQL = """
SELECT
    (SELECT COALESCE(engine, 'view') FROM information_schema.tables
     WHERE table_schema = COALESCE(%s, DATABASE()) AND table_name = %s),
    (SELECT COUNT(*) FROM information_schema.triggers
     WHERE event_object_schema = COALESCE(%s, DATABASE()) AND event_object_table = %s),
"""


def _mysql(connection: BaseDatabaseWrapper, table: str, columns: frozenset[str]) -> Traits:
    level = "@@tx_isolation" if connection.mysql_is_mariadb else "@@transaction_isolation"  # type: ignore[attr-defined]
    database, _, name = _unquoted(table).rpartition("`.`")
    ((engine, triggers, isolation),) = raw_query(connection, _MYSQL + level, [database or None, name] * 2)
    quoted = connection.ops.quote_name(table)
    extras = {row[0]: row[5].lower() for row in raw_query(connection, f"SHOW COLUMNS FROM {quoted}", [])}
    indexes = raw_query(connection, f"SHOW INDEX FROM {quoted}", [])
    return Traits(
        columns,
        frozenset(folded(name) for name, extra in extras.items() if " generated" in extra or "on update" in extra),
        is_open=True,
        is_view=engine == "view",
        rewrites=engine == "view" or bool(triggers),
        returns=engine != "view" and connection.features.can_return_rows_from_bulk_insert,
        locks=engine not in ("MyISAM", "Aria", "MEMORY"),
        primary=frozenset(folded(row[4]) for row in indexes if row[2] == "PRIMARY"),
        reads_snapshot=not isolation.startswith("READ"),
    )


_SQLITE = """
SELECT type FROM (SELECT * FROM sqlite_master UNION ALL SELECT * FROM sqlite_temp_master)
WHERE tbl_name = %s COLLATE NOCASE
"""


def _sqlite(connection: BaseDatabaseWrapper, table: str, columns: frozenset[str]) -> Traits:
    name = _unquoted(table)
    kinds = {kind for (kind,) in raw_query(connection, _SQLITE, [name])}
    computed = raw_query(connection, "SELECT name FROM pragma_table_xinfo(%s) WHERE hidden > 1", [name])
    return Traits(
        columns,
        frozenset(folded(column) for (column,) in computed),
        is_open=True,
        is_view="view" in kinds,
        rewrites=bool(kinds & {"view", "trigger"}),
        diverts_inserts=bool(kinds & {"view", "trigger"}),
        returns="view" not in kinds and connection.features.can_return_rows_from_bulk_insert,
        locks=True,  # One lock covers the whole database.
    )
