import psycopg
import pytest
from django.db import connection

from tests.support import servers
from tests.support.private_postgresql import private_postgresql


@pytest.fixture(scope="session")
def server():
    with private_postgresql() as server:
        with psycopg.connect(server.dsn, dbname="template1", autocommit=True) as template:
            if not template.execute("SELECT 1 FROM pg_available_extensions WHERE name = 'vector'").rowcount:
                servers.unavailable("the first PostgreSQL on PATH has no pgvector")
            template.execute("CREATE EXTENSION vector")
        yield server


@pytest.fixture(scope="session")
def databases(server, databases):
    connection.settings_dict.update(server.settings)
    return databases
