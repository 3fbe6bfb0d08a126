"""PostgreSQL's binary COPY into the package's own tables. It takes a fraction of the time of a long INSERT."""

from collections.abc import Iterable, Sequence
from typing import Any

from django.db.backends.base.base import BaseDatabaseWrapper
from django.db.models import Model

from flu_django.db.raw import raw_query

# COPY takes three round trips, with the question whether it can be used. Fewer rows than this do not repay them.
_WORTH_A_COPY = 20
# COPY refuses a view and a table under row security, and it would go past a rule.
_TAKES_COPY = """
SELECT 1 FROM pg_class
WHERE oid = to_regclass(%s) AND relkind IN ('r', 'p') AND NOT relhasrules AND NOT row_security_active(oid)
"""


def suits_copy(connection: BaseDatabaseWrapper, model: type[Model], count: int) -> bool:
    """Whether COPY can insert so many rows, and is the faster way. It is asked first, since a refusal aborts."""
    if count < _WORTH_A_COPY or connection.vendor != "postgresql":
        return False
    connection.ensure_connection()
    libpq = getattr(connection.connection, "pgconn", None)  # psycopg2 has none, and cannot write the binary form.
    if libpq is None or libpq.pipeline_status:
        return False
    return bool(raw_query(connection, _TAKES_COPY, [connection.ops.quote_name(model._meta.db_table)]))


def copy_rows(
    connection: BaseDatabaseWrapper, model: type[Model], columns: Sequence[str], rows: Iterable[Sequence[Any]]
) -> None:
    """In order. A time must have its zone."""
    fields: list[Any] = [model._meta.get_field(column) for column in columns]
    table, names = connection.ops.quote_name(model._meta.db_table), ", ".join(map(connection.ops.quote_name, columns))
    with (
        connection.wrap_database_errors,
        connection.cursor() as cursor,
        cursor.copy(f"COPY {table} ({names}) FROM STDIN (FORMAT BINARY)") as copy,
    ):
        copy.set_types([field.db_type(connection).partition("(")[0] for field in fields])
        for row in rows:
            copy.write_row(row)
