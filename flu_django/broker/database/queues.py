"""A queue exists while the table of bindings names it."""

from collections.abc import Iterable

from flu_django.broker.database.links import DatabaseLink
from flu_django.broker.database.routes import read_bindings
from flu_django.broker.database.rows import QueuedRows
from flu_django.conf import Settings


class DatabaseQueue(DatabaseLink):
    def __init__(self, settings: Settings, name: str) -> None:
        super().__init__(settings)
        self.name = name

    def declare(self, patterns: Iterable[str]) -> set[str]:
        """The caller has recorded the bindings, as it does for any broker."""
        return set()

    def unbind(self, exchange: str, pattern: str) -> None:
        """The caller deletes the binding's record, as it does for any broker."""

    def exists(self) -> bool:
        return any(queue == self.name for queue, _ in read_bindings(self._settings))

    def depth(self) -> int:
        return QueuedRows(self.name).rows().count()
