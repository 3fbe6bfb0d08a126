"""One random program does the same on tracked models as on untracked ones, and its events rebuild the tables."""

import pytest

from tests.transparency import schemas, sessions
from tests.transparency.programs import compare


def isolated(level):
    return {"session": lambda connection, models: sessions.isolation(connection, level)}


def connected_with(**options):
    return {"session": lambda connection, models: sessions.options(connection, **options)}


SETUPS = {
    "postgresql": {},
    "postgresql-row-security": {
        "schema": schemas.row_security,
        "session": lambda connection, models: sessions.role(connection),
    },
    "postgresql-no-update-grant": {"session": sessions.role},
    "postgresql-changing-trigger": {"schema": schemas.changing_trigger},
    "postgresql-soft-delete": {"schema": schemas.soft_delete},
    "postgresql-routed-insert": {"schema": schemas.routed_insert},
    "postgresql-view": {"schema": schemas.view},
    "postgresql-partitions-by-key": {"schema": schemas.partitions_by_key},
    "postgresql-partitions-by-status": {"schema": schemas.partitions_by_status},
    "postgresql-repeatable-read": isolated("repeatable read"),
    "postgresql-serializable": isolated("serializable"),
    "postgresql-server-side-binding": connected_with(server_side_binding=True),
    "postgresql-pool": connected_with(pool=True),
    "mariadb": {},
    "mariadb-changing-trigger": {"schema": schemas.changing_trigger},
    "mariadb-repeatable-read": isolated("repeatable read"),
    "mariadb-serializable": isolated("serializable"),
    "sqlite": {},
    "sqlite-changing-trigger": {"schema": schemas.changing_trigger},
    "sqlite-soft-delete": {"schema": schemas.soft_delete},
}


def cases():
    """A short run on each plain database, and in the soak longer ones of every setup."""
    for setup in SETUPS:
        if "-" not in setup:
            yield pytest.param(setup, 0, 30, id=setup)
        for seed in (1, 2):
            yield pytest.param(setup, seed, 120, id=f"{setup}-{seed}", marks=pytest.mark.soak)


@pytest.mark.parametrize(("setup", "seed", "steps"), list(cases()))
def test_program_does_the_same_tracked_and_untracked(use_database, outbox, setup, seed, steps):
    connection = use_database(setup.partition("-")[0])
    compare(connection, outbox, f"{setup} outbox {seed}", steps, **SETUPS[setup])


WITH_PSYCOPG2 = """
import sys

sys.modules["psycopg"] = None

import django

django.setup()

from django.db import connection

from tests.transparency.copies import Outbox
from tests.transparency.programs import compare

compare(connection, Outbox(), "psycopg2 outbox", 30)
print("compared with", connection.Database.__name__)
"""


def test_program_does_the_same_under_psycopg2(postgresql, outbox, processes):
    assert "compared with psycopg2" in processes.python("-c", WITH_PSYCOPG2).finish(timeout=120)
