"""No broker: the exchange is the table of bindings, and each queue is a lane of the queue table."""

from django.db import connections

from flu_django.broker.database.links import DatabaseLink
from flu_django.broker.database.publishing import DatabasePublishLink
from flu_django.broker.database.queues import DatabaseQueue
from flu_django.broker.database.routes import read_bindings
from flu_django.broker.database.rows import queue_database
from flu_django.broker.database.taps import DatabaseTap
from flu_django.broker.protocol import Capabilities
from flu_django.conf import Settings


class DatabaseBroker:
    capabilities = Capabilities(confirms=True, checks_queues=False)
    system = "database"
    is_encrypted = False

    def __init__(self, url: str, settings: Settings) -> None:
        self._settings = settings

    def greet(self) -> str:
        with DatabaseLink(self._settings).guarded():
            read_bindings(self._settings)
            return f"{connections[alias := queue_database()].display_name}, database {alias!r}"

    def bound_patterns(self) -> list[str] | None:
        with DatabaseLink(self._settings).guarded():
            return [pattern for _, pattern in read_bindings(self._settings)]

    def open_publishing(self, timeout: float) -> DatabasePublishLink:
        return DatabasePublishLink(self._settings)

    def open_queue(self, name: str) -> DatabaseQueue:
        return DatabaseQueue(self._settings, name)

    def tap(self, pattern: str | None) -> DatabaseTap:
        return DatabaseTap(self._settings, pattern)
