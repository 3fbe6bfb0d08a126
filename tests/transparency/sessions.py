"""Ways of being connected to a database."""

import contextlib
import re
import uuid
from concurrent.futures import ThreadPoolExecutor

from django.db import connections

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


@contextlib.contextmanager
def thread(connection):
    """A thread with a session of its own. Gives the `submit` of its executor, and that session."""
    with ThreadPoolExecutor(1) as executor:
        try:
            yield executor.submit, executor.submit(lambda: connections[connection.alias]).result()
        finally:
            executor.submit(connections.close_all).result()


def limit_lock_waits(connection, seconds):
    """With 0, InnoDB's UPDATE no longer passes the locked rows that do not match."""
    if connection.vendor == "postgresql":
        run(connection, f"SET lock_timeout = {seconds * 1000 or 1}")
    else:
        run(connection, f"SET innodb_lock_wait_timeout = {seconds}")


def session_id(connection):
    return run(connection, f"SELECT {'pg_backend_pid' if connection.vendor == 'postgresql' else 'connection_id'}()")[0][
        0
    ]


def is_waiting(connection, session):
    """Whether the session with this id waits for a lock."""
    if connection.vendor == "postgresql":
        return run(connection, f"SELECT pg_blocking_pids({session})")[0][0]
    # information_schema.innodb_trx is a cache, which is not refreshed while it is polled.
    transactions = run(connection, "SHOW ENGINE INNODB STATUS")[0][2].partition("\nTRANSACTIONS\n")[2]
    return re.search(rf"^LOCK WAIT .*\n\w+ thread id {session},", transactions, re.MULTILINE)
