"""Many-to-many relations. Every write to a through table is watched, so it matters not which side made it."""

from collections import Counter, defaultdict
from collections.abc import Collection, Iterable
from functools import partial
from typing import Any

from django.db.backends.base.base import BaseDatabaseWrapper
from django.db.models import ManyToManyField, Model

from flu_django.capture.draft import Draft
from flu_django.capture.entities import Column, Entity, InstanceFinder, is_named
from flu_django.capture.rows import AnyField, Lock, Reader, Row, Rows, pk_fields, unique_sets
from flu_django.events.message import Message
from flu_django.events.names import spelled

# By `source_of`. None where `when` has vetoed the event.
Drafts = dict[Any, Draft | None]


class Links:
    """Reports the links of one field as updates of the model that declares it."""

    def __init__(self, owner: Entity, field: "ManyToManyField[Any, Any]") -> None:
        through: Any = field.remote_field.through
        self.model: type[Model] = through
        self.owner = owner
        self.subject = owner.model
        self.name = spelled(field.name)
        self._source: Any = through._meta.get_field(field.m2m_field_name())
        self._target: Any = through._meta.get_field(field.m2m_reverse_field_name())
        self._masked = owner.masks(field)
        self._fields: list[AnyField] = list(dict.fromkeys([*pk_fields(through), self._source, self._target]))
        self._source_at, self._target_at = self._fields.index(self._source), self._fields.index(self._target)
        self._may_repeat = not any(set(fields) <= {self._source, self._target} for fields in unique_sets(through))
        self._readers: dict[str, Reader] = {}

    def notices(self, names: Collection[str]) -> bool:
        return is_named(self._source, names) or is_named(self._target, names)

    def reader(self, connection: BaseDatabaseWrapper) -> Reader:
        if (reader := self._readers.get(connection.alias)) is None:
            reader = self._readers[connection.alias] = Reader(self.model, self._fields, connection)
        return reader

    def report(
        self,
        connection: BaseDatabaseWrapper,
        before: Rows,
        after: Rows,
        find: InstanceFinder | None = None,
        drafts: Drafts | None = None,
    ) -> list[Message]:
        """One event for each owner that gained or lost a link."""
        gained = Counter(self._pairs(after))
        gained.subtract(self._pairs(before))
        examples = {self._pair(row): row for rows in (before, after) for row in rows.values()}
        moved = {pair: examples[pair] for pair, count in gained.items() if count}
        if self._may_repeat and moved:
            # A link that has two rows is made by the first and lost with the last.
            now = Counter(self._pairs(self._read_again(connection, moved.values())))
            moved = {pair: row for pair, row in moved.items() if now[pair] == max(gained[pair], 0)}
        added = self._by_owner(connection, [row for pair, row in moved.items() if gained[pair] > 0])
        removed = self._by_owner(connection, [row for pair, row in moved.items() if gained[pair] < 0])
        messages = []
        for source, row in self._owners(connection, {*added, *removed}).items():
            relations = {self.name: {"added": added.get(source, []), "removed": removed.get(source, [])}}
            if not drafts or source not in drafts or drafts[source]:
                draft = drafts.get(source) if drafts else None
                messages.append(self.owner.event(connection, "update", row, draft=draft, relations=relations))
        return [message for message in messages if message]

    def draft_ahead(self, connection: BaseDatabaseWrapper, links: Iterable[Model]) -> Drafts:
        """Ask the user's functions about the owners of these links now, for `report`."""
        load = partial(self.owner.reader(connection).instance, self.owner.model)
        owners = self._owners(connection, {getattr(link, self._source.attname) for link in links})
        return {source: self.owner.draft("update", partial(load, row, connection)) for source, row in owners.items()}

    def _owners(self, connection: BaseDatabaseWrapper, sources: Iterable[Any]) -> dict[Any, Row]:
        # Without a lock: the link's own row orders its changes, and Django takes none on the owner.
        keys = [[source] for source in sources]
        rows = self.owner.reader(connection).read(connection, keys, [self._source.target_field], lock=Lock.NONE)
        return {self.source_of(connection, row): row for row in rows.values()}

    def current(self, connection: BaseDatabaseWrapper, owners: Rows, lock: Lock) -> dict[Any, list[Any]]:
        """What the owners are linked to now, by `source_of`."""
        keys = [[self.source_of(connection, row)] for row in owners.values()]
        rows = self.reader(connection).read(connection, keys, [self._source], lock=lock)
        distinct = {pair: row for row in rows.values() if None not in (pair := self._pair(row))}
        return self._by_owner(connection, distinct.values())

    def source_of(self, connection: BaseDatabaseWrapper, owner: Row) -> Any:
        """The value by which links point at this owner."""
        return self.owner.reader(connection).value(self._source.target_field, owner, connection)

    def _by_owner(self, connection: BaseDatabaseWrapper, rows: Iterable[Row]) -> dict[Any, list[Any]]:
        reader = self.reader(connection)
        target = Column(reader.columns[self._target_at], self._target_at, masked=self._masked)
        targets = defaultdict(list)
        for row in sorted(rows, key=self._pair):
            targets[reader.value(self._source, row, connection)].append(target.shown(row, connection))
        return targets

    def _pair(self, row: Row) -> tuple[Any, Any]:
        return row[self._source_at], row[self._target_at]

    def _pairs(self, rows: Rows) -> list[tuple[Any, Any]]:
        return [pair for pair in map(self._pair, rows.values()) if None not in pair]

    def _read_again(self, connection: BaseDatabaseWrapper, rows: Iterable[Row]) -> Rows:
        reader, ends = self.reader(connection), [self._source, self._target]
        keys = [[reader.value(end, row, connection) for end in ends] for row in rows]
        return reader.read(connection, keys, ends, lock=Lock.NONE)
