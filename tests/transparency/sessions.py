"""Ways of being connected to a database."""

import contextlib
import uuid

from tests.transparency.twins import run


@contextlib.contextmanager
def options(connection, **changed):
    """Changes OPTIONS, for the connections of other threads too."""
    before = connection.settings_dict["OPTIONS"]
    connection.close()
    connection.settings_dict["OPTIONS"] = {**before, **changed}
    try:
        yield
    finally:
        connection.close()
        if changed.get("pool"):
            connection.close_pool()
        connection.settings_dict["OPTIONS"] = before


def isolation(connection, level):
    if connection.vendor == "postgresql":
        from django.db.backends.postgresql.psycopg_any import IsolationLevel

        level = IsolationLevel[level.upper().replace(" ", "_")]
    return options(connection, isolation_level=level)


@contextlib.contextmanager
def role(connection, without_update=()):
    """Goes on as a role that owns nothing, and may do all but update the tables of the given models."""
    name = f"flu_test_{uuid.uuid4().hex[:12]}"
    run(connection, f"CREATE ROLE {name}")
    try:
        run(
            connection,
            f"GRANT SELECT, INSERT, UPDATE, DELETE ON ALL TABLES IN SCHEMA public TO {name}",
            f"GRANT USAGE ON ALL SEQUENCES IN SCHEMA public TO {name}",
            *(f"REVOKE UPDATE ON {model._meta.db_table} FROM {name}" for model in without_update),
        )
        with options(connection, assume_role=name):
            yield
    finally:
        run(connection, f"DROP OWNED BY {name}", f"DROP ROLE {name}")


def another(connection):
    """A second session, which later changes of options or role do not reach."""
    return contextlib.closing(connection.copy())
