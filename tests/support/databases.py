"""Test databases: made when a test first needs one, and emptied after each test."""

from django.apps import apps
from django.db import connections

KINDS = ["postgresql", "mariadb", "sqlite"]
PATHS = [*KINDS, "postgresql-portable"]
ALIASES = {"postgresql": "default", "mariadb": "mariadb", "sqlite": "sqlite"}

_KEPT = {"auth_permission", "django_content_type"}


class Router:
    """Sends every model to the database that the running test is for."""

    alias = "default"

    def db_for_read(self, model, instance=None, **hints):
        return (instance is not None and instance._state.db) or Router.alias

    db_for_write = db_for_read


class Databases:
    def __init__(self):
        self.made = []

    def make(self, alias):
        if alias not in self.made:
            connections[alias].creation.create_test_db(verbosity=0, autoclobber=True)
            self.made.append(alias)

    def empty(self, alias):
        connection = connections[alias]
        connection.close()
        tables = {
            model._meta.db_table
            for model in apps.get_models(include_auto_created=True)
            if model._meta.can_migrate(connection)
        }
        statements = [f"DELETE FROM {connection.ops.quote_name(table)}" for table in tables - _KEPT]
        with connection.constraint_checks_disabled():
            connection.ops.execute_sql_flush(statements)

    def remove_all(self):
        for alias in self.made:
            connection = connections[alias]
            if connection.vendor == "postgresql":  # A thread that has ended may have left a session.
                with connection.cursor() as cursor:
                    cursor.execute(
                        "SELECT pg_terminate_backend(pid) FROM pg_stat_activity"
                        " WHERE datname = current_database() AND pid <> pg_backend_pid()"
                    )
            connection.creation.destroy_test_db(verbosity=0)
