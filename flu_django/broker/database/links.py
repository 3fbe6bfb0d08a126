"""What stands for a connection to the broker. It is whichever connection Django gives the calling thread."""

import contextlib
from collections.abc import Iterator

from django.db import Error, connections

from flu_django.broker.database.rows import queue_database
from flu_django.broker.errors import as_outage
from flu_django.conf import DATABASE_URL, Settings


class DatabaseLink:
    def __init__(self, settings: Settings) -> None:
        self._settings = settings

    @contextlib.contextmanager
    def guarded(self) -> Iterator[None]:
        with as_outage(DATABASE_URL, self._settings):
            try:
                yield
            except Error:
                self.drop()
                raise

    def close(self) -> None:
        """The connection may be the application's."""

    def drop(self) -> None:
        connection = connections[queue_database()]
        if connection.connection is not None and not connection.in_atomic_block and not connection.is_usable():
            with contextlib.suppress(Error):
                connection.close()
