"""Read, write, read again, report: what every kind of write shares."""

import logging
from collections.abc import Sequence
from typing import Any

from django.db.backends.base.base import BaseDatabaseWrapper
from django.db.models import Model

from flu_django.capture.entities import InstanceFinder
from flu_django.capture.registry import Watcher
from flu_django.capture.rows import CHUNK_SIZE, AnyField, Rows, pk_fields
from flu_django.delivery.dispatch import dispatch

logger = logging.getLogger("flu_django")

Keys = Sequence[Sequence[Any]]


class Watch:
    """One write to rows of `model`. Use it inside a transaction, which holds the locks."""

    def __init__(self, model: type[Model], watchers: Sequence[Watcher], connection: BaseDatabaseWrapper) -> None:
        self.model = model
        self.watchers = watchers
        self.connection = connection
        self.before: list[Rows] = [{} for _ in watchers]

    def read(self, keys: Keys, by: Sequence[AnyField] | None = None) -> list[Rows]:
        by = by or pk_fields(self.model)
        return [watcher.reader(self.connection).read(self.connection, keys, by) for watcher in self.watchers]

    def lock(self, keys: Keys, by: Sequence[AnyField] | None = None) -> None:
        """Take the before-values of these rows, and keep other writers off them."""
        for before, rows in zip(self.before, self.read(keys, by), strict=True):
            before.update(rows)

    def report(self, after: Sequence[Rows], find: InstanceFinder | None = None) -> None:
        for watcher, before, rows in zip(self.watchers, self.before, after, strict=True):
            messages = watcher.report(self.connection, before, rows, find)
            for start in range(0, len(messages), CHUNK_SIZE):
                dispatch(self.connection, messages[start : start + CHUNK_SIZE])

    def warn_of_lost_rows(self, count: int, write: str) -> None:
        logger.warning(
            "%d rows of %s cannot be found again after %s, so they make no events. "
            "Set their primary keys, or a unique field, in Python; or run `flu export`.",
            count,
            self.model._meta.label,
            write,
        )
