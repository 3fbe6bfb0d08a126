"""How a long-running process lives with a database that comes and goes."""

import contextlib
import logging
from collections.abc import Iterator

from django.db import Error, connections, router
from django.db.models import Model

from flu_django.exceptions import ConfigurationError

logger = logging.getLogger("flu_django")


class Trouble:
    """Swallows the database errors of one recurring step. It logs the first of a run, and the recovery."""

    def __init__(self, step: str) -> None:
        self._step = step
        self.error: Error | None = None

    @contextlib.contextmanager
    def survived(self) -> Iterator[None]:
        try:
            yield
        except Error as error:
            if self.error is None:
                logger.warning("%s failed, and will be tried again: %s", self._step, first_line(error))
            self.error = error
            close_connections()
        else:
            if self.error is not None:
                logger.info("%s works again.", self._step)
            self.error = None


def first_line(error: BaseException) -> str:
    """The later lines of a database's error quote the statement and its values."""
    return f"{type(error).__name__}: {str(error).strip()}".splitlines()[0]


def close_connections() -> None:
    """Django connects again only once it is told that a connection is over."""
    for connection in connections.all(initialized_only=True):
        if not connection.in_atomic_block:
            with contextlib.suppress(Error):
                connection.close()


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
