"""Erases the events of some keys from every table of this project that keeps events for long."""

from collections import Counter
from collections.abc import Callable, Collection, Iterator
from functools import reduce
from operator import or_

from django.db.models import Q

from flu_django.consumers.jobs import key_of_event
from flu_django.db.tables import has_table, own_rows
from flu_django.delivery.backlog import outbox_databases
from flu_django.events.event import STATUSES
from flu_django.events.values import clean_text
from flu_django.history.catching_up import record_all
from flu_django.history.related import Associations, events_in
from flu_django.models import AbandonedEvent, OutboxEvent, ParkedEvent, RecordedEvent
from flu_django.models.deferred import DeferredEvent
from flu_django.models.replicas import ReplicaRow
from flu_django.operations import deferred, failures
from flu_django.operations.failures import Rows, exactly
from flu_django.replicas.mapping import replicas

# An event moves from a table to one further down, so in this order none slips past.
TABLES = {
    AbandonedEvent: "abandoned",
    RecordedEvent: "history",
    DeferredEvent: "deferred",
    ParkedEvent: "parked",
}
_KEYS_TOGETHER = 100


class Erasure:
    """`note` hears how many events each step has read or erased."""

    def __init__(self, keys: Collection[str], emitter: str | None, note: Callable[[int], None]) -> None:
        # By the name of their table.
        self.erased = Counter(dict.fromkeys(sorted(TABLES.values(), key=lambda name: name != "history"), 0))
        # Deferred events that a handler was running for.
        self.in_hand = 0
        # The foreign keys that `add_related` could not follow.
        self.not_followed: list[str] = []
        self._emitter = emitter
        self._note = note
        self._outboxes = [self._table(OutboxEvent, each) for each in outbox_databases() if has_table(OutboxEvent, each)]
        self._tables = [self._table(model, None) for model in TABLES]
        # By database, what replicas hold back until a row's create comes. Their tombstones stay.
        self._held = [self._held_in(using) for using in sorted({each.using for each in replicas.values()})]
        self.levels = [{clean_text(self._meant_by(key)) for key in keys}]

    @property
    def keys(self) -> set[str]:
        return set().union(*self.levels)

    def add_related(self) -> None:
        associations = Associations()
        self.levels = associations.levels(self.levels[0], [*self._outboxes, *self._tables], self._note)
        self.not_followed = associations.not_followed(self.keys)

    def erase(self, *, dry_run: bool) -> None:
        """The most distant keys go first. If this is cut short, the next run can still find those that are left."""
        record_all()  # Or the history would take the events that wait afterwards.
        for keys in reversed(self.levels):
            for table in self._tables:
                for rows in self._select(table, keys):
                    for count in [rows.count()] if dry_run else self._delete(rows):
                        self.erased[TABLES[table.model]] += count
                        self._note(count)
            for rows in (rows for table in self._held for rows in self._select(table, keys)):
                self.erased["replicas"] += rows.count() if dry_run else rows.update(held="")

    def count_in_outboxes(self) -> int:
        """Without what triggers wrote, which has no key yet."""
        return sum(rows.count() for table in self._outboxes for rows in self._select(table, self.keys))

    def _meant_by(self, typed: str) -> str:
        """Spaces around it are a slip, unless there is a key that has them."""
        is_exact = typed == typed.strip() or any(table.filter(exactly("key", typed)).exists() for table in self._tables)
        return typed if is_exact else typed.strip()

    def _table(self, model: type, database: str | None) -> Rows:
        rows: Rows = own_rows(model, database)
        if self._emitter is None:
            return rows
        if model is RecordedEvent:
            return rows.filter(exactly("emitter", self._emitter))
        starts = [f"{status}.{clean_text(self._emitter)}." for status in STATUSES]
        return rows.filter(reduce(or_, (Q(routing_key__startswith=start) for start in starts)))

    def _held_in(self, database: str) -> Rows:
        rows: Rows = own_rows(ReplicaRow, database).filter(kept_since__isnull=False).exclude(held="")
        return rows if self._emitter is None else rows.filter(replica__startswith=f"{clean_text(self._emitter)}.")

    def _select(self, table: Rows, keys: set[str]) -> Iterator[Rows]:
        listed = sorted(keys)
        for start in range(0, len(listed), _KEYS_TOGETHER):
            yield table.filter(reduce(or_, (exactly("key", key) for key in listed[start : start + _KEYS_TOGETHER])))
        if table.model is ParkedEvent:  # One from flu-rails is stored with no key.
            keyless = events_in(table.filter(key="").exclude(event_id=""), lambda count: self._note(0))
            yield from (table.filter(pk=number) for number, event in keyless if key_of_event(event) in keys)

    def _delete(self, rows: Rows) -> Iterator[int]:
        if rows.model is not DeferredEvent:
            yield from failures.purge(rows)
            return
        for discarded, left in deferred.discard(rows):
            self.in_hand += left
            yield len(discarded)
