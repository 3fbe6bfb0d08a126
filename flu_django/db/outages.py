"""How a long-running process lives with a database that comes and goes."""

import contextlib
import logging

from django.db import Error, connections

from flu_django.db.errors import first_line

logger = logging.getLogger("flu_django")


class RetriedStep:
    """A `with` block that swallows a database's errors. It logs the first of a series, and the recovery."""

    def __init__(self, step: str) -> None:
        self._step = step
        self.error: BaseException | None = None

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> bool:
        if error is None or isinstance(error, Error):
            self.note(error)
        if isinstance(error, Error):
            close_connections()
        return isinstance(error, Error)

    def note(self, error: BaseException | None) -> None:
        """How the step has ended this time."""
        if error is None and self.error is not None:
            logger.info("%s works again.", self._step)
        elif error is not None and self.error is None:
            logger.warning("%s failed, and will be tried again: %s", self._step, first_line(error))
        self.error = error


def close_connections(spare: str | None = None) -> None:
    """Django connects again only once it is told that a connection is over."""
    for connection in connections.all(initialized_only=True):
        if connection.alias != spare and not connection.in_atomic_block:
            with contextlib.suppress(Error):
                connection.close()
