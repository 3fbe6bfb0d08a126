"""Backfill: existing rows, with their links, as replayed creates."""

import time
from collections.abc import Iterator, Mapping
from functools import cached_property
from typing import Any, NamedTuple

from django.db import OperationalError, connections, router, transaction
from django.db.backends.base.base import BaseDatabaseWrapper

from flu_django.capture.build.entities import Entity
from flu_django.capture.build.events import build_events
from flu_django.capture.changes import Change
from flu_django.capture.meta import Key, concrete, pk_fields, pk_of
from flu_django.capture.orm.families import read_entities
from flu_django.capture.orm.links import Links
from flu_django.capture.orm.plans import plan_of
from flu_django.capture.orm.rows import Lock, Row, keys_of
from flu_django.db.errors import code_of
from flu_django.db.own_transaction import reserve_sqlite
from flu_django.delivery.pending import enqueue
from flu_django.events.message import Message

PAGE_SIZE = 500

_LOCK_REFUSALS = ("55P03", 1205, 3572)  # PostgreSQL, MariaDB, MySQL.
_LOCK_RETRY_SECONDS = 0.05


class Page(NamedTuple):
    last_pk: Any
    rows: int
    events: int
    # Events that could not be built, or are too large, and are abandoned as any other would be.
    faulty: int


class Export:
    def __init__(
        self,
        entity: Entity,
        filters: Mapping[str, Any],
        *,
        after: Any = None,
        queue: str = "",
        using: str | None = None,
    ) -> None:
        self.model = entity.model
        self._plan = plan_of(self.model, concrete(self.model))
        self._queue = queue
        self._connection: BaseDatabaseWrapper = connections[using or router.db_for_write(self.model)]
        rows = self.model._base_manager.using(self._connection.alias).filter(**filters)
        # By column: a key that is a relation would bring the other model's ordering with it.
        self._pks = rows.order_by(*(field.attname for field in pk_fields(self.model))).values_list("pk", flat=True)
        if len(self._pks.query.alias_map) > 1:  # A join may repeat a row.
            self._pks = self._pks.distinct()
        self._after = after

    @cached_property
    def total(self) -> int:
        return int(self._remaining().count())

    def pages(self, size: int = PAGE_SIZE) -> Iterator[Page]:
        """Store page after page in the outbox. Each is yielded once it is safe."""
        while keys := keys_of(self._remaining()[:size], self._connection, self._plan.table):
            messages = self.store(keys)
            self._after = pk_of(self.model, keys[-1])
            yield Page(self._after, len(keys), len(messages), sum(1 for message in messages if message.fault))

    def _remaining(self) -> Any:
        return self._pks if self._after is None else self._pks.filter(pk__gt=self._after)

    def store(self, keys: list[Key]) -> list[Message]:
        """Under the rows' locks, so that no newer change has a lower sequence.

        It never waits for one lock while it holds another, so it cannot deadlock with the application.
        """
        while True:
            try:
                with transaction.atomic(self._connection.alias):
                    reserve_sqlite(self._connection)
                    messages = self._build(keys, Lock.WAIT if len(keys) == 1 else Lock.NOWAIT, Lock.NOWAIT)
                    enqueue(self._connection, messages)
                    return messages
            except OperationalError as error:
                if code_of(error) not in _LOCK_REFUSALS:
                    raise
            if half := len(keys) // 2:
                return self.store(keys[:half]) + self.store(keys[half:])
            time.sleep(_LOCK_RETRY_SECONDS)

    def _build(self, keys: list[Key], row_lock: Lock, other_lock: Lock) -> list[Message]:
        messages = []
        for entity, rows in read_entities(self._plan, self._connection, keys, row_lock, other_lock):
            changes = self._changes(entity, rows, other_lock)
            messages += build_events(entity, changes, self._connection.alias, status="replayed")
        for message in messages:
            message.queue = self._queue
        return messages

    def _changes(self, entity: Entity, rows: list[Row], lock: Lock) -> Iterator[Change]:
        linked = {
            each: Links(each, self._connection).current([row.values[each.owner_key.attname] for row in rows], lock)
            for each in entity.relations
        }
        for row in rows:
            links: dict[str, tuple[list[Any], list[Any]]] = {
                relation.field.name: (added, [])
                for relation, targets in linked.items()
                if (added := targets.get(row.values[relation.owner_key.attname]))
            }
            yield Change("create", pk_of(entity.model, row.key(pk_fields(entity.model))), {}, row.values, links)
