from functools import partial

import pytest
from django.core.management import call_command
from django.db import connection

from tests.ecosystem.tenants.customers.models import Customer

TENANTS = ["acme", "globex"]


def drop_schemas(alias="default"):
    connection.close()
    connection.set_schema_to_public()
    with connection.cursor() as cursor:
        cursor.execute(f"DROP SCHEMA IF EXISTS public, {', '.join(TENANTS)} CASCADE; CREATE SCHEMA public")


@pytest.fixture(scope="session")
def databases(databases):
    databases.empty = drop_schemas  # Which tables a schema has depends on the test.
    return databases


@pytest.fixture
def deploy(postgresql):
    """Makes the public schema and two tenants, as the settings are now."""

    def run():
        drop_schemas()
        call_command("migrate_schemas", shared=True, run_syncdb=True, verbosity=0)
        for name in TENANTS:
            Customer(schema_name=name).save(verbosity=0)
        call_command("migrate_schemas", tenant=True, run_syncdb=True, verbosity=0)

    return run


@pytest.fixture
def in_project():
    """What a process needs to run with this project's settings."""
    return {"env": {"DJANGO_SETTINGS_MODULE": "tests.ecosystem.tenants.settings"}}


@pytest.fixture
def manage(processes, in_project):
    return partial(processes.manage, **in_project)
