from django.core.management import call_command
from django.db import connections


def migrate_all() -> None:
    for alias in connections:
        call_command("migrate", database=alias, verbosity=0)
