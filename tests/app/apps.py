import gc

from django.apps import AppConfig
from django.conf import settings
from django.db import connections
from django.db.models.signals import pre_migrate


def add_extensions(using, **kwargs):
    connection = connections[using]
    if connection.vendor == "postgresql":
        from django.contrib.postgres.signals import get_hstore_oids, register_type_handlers

        with connection.cursor() as cursor:
            cursor.execute("CREATE EXTENSION IF NOT EXISTS hstore")
        get_hstore_oids.cache_clear()
        register_type_handlers(connection)


class TestAppConfig(AppConfig):
    name = "tests.app"

    def ready(self):
        pre_migrate.connect(add_extensions, sender=self)
        gc.freeze()
        gc.set_threshold(*getattr(settings, "GC_THRESHOLD", gc.get_threshold()))
