"""How the package reaches its own tables."""

from typing import TypeVar

from django.db import connections, router
from django.db.models import Model, QuerySet

from flu_django.exceptions import ConfigurationError

Record = TypeVar("Record", bound=Model)


def own_rows(model: type[Record], using: str | None = None) -> QuerySet[Record]:
    """The rows as they are now: on the primary, since a replica may lag."""
    return model._default_manager.using(using or router.db_for_write(model))


def has_table(model: type[Model], using: str) -> bool:
    return model._meta.db_table in connections[using].introspection.table_names()


def require_tables(*models: type[Model], using: str | None = None) -> None:
    """Raise if a table is missing, which no retry would mend. A database that is down raises its own error."""
    for model in models:
        if not has_table(model, alias := using or router.db_for_write(model)):
            raise ConfigurationError(
                f"Database {alias!r} has no table {model._meta.db_table}. "
                f"Run: manage.py migrate flu_django --database {alias}"
            )
