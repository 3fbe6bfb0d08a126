"""Many-to-many relations. Every write to a through table is watched, so it matters not which side made it."""

from collections import Counter, defaultdict
from collections.abc import Collection
from typing import Any

from django.db.backends.base.base import BaseDatabaseWrapper
from django.db.models import ManyToManyField, Model

from flu_django.capture.entities import Column, Entity, InstanceFinder, is_named
from flu_django.capture.rows import AnyField, Reader, Row, Rows, pk_fields, unique_sets
from flu_django.events.message import Message
from flu_django.events.names import spelled


class Links:
    """Reports the links of one field as updates of the model that declares it."""

    def __init__(self, owner: Entity, field: "ManyToManyField[Any, Any]") -> None:
        through: Any = field.remote_field.through
        self.model: type[Model] = through
        self.owner = owner
        self.subject = owner.model
        self.name = spelled(field.name)
        self.source: Any = through._meta.get_field(field.m2m_field_name())
        self._target: Any = through._meta.get_field(field.m2m_reverse_field_name())
        self._masked = owner.masks(field)
        self._fields: list[AnyField] = list(dict.fromkeys([*pk_fields(through), self.source, self._target]))
        self._source_at, self._target_at = self._fields.index(self.source), self._fields.index(self._target)
        self._may_repeat = not any(set(fields) <= {self.source, self._target} for fields in unique_sets(through))
        self._readers: dict[str, Reader] = {}

    def notices(self, names: Collection[str]) -> bool:
        return is_named(self.source, names) or is_named(self._target, names)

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
        status: str = "new",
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
        reader = self.reader(connection)
        target = Column(reader.columns[self._target_at], self._target_at, masked=self._masked)
        by_owner: defaultdict[Any, dict[str, list[Any]]] = defaultdict(lambda: {"added": [], "removed": []})
        for pair, row in sorted(moved.items(), key=lambda item: item[0]):
            source = reader.columns[self._source_at].to_python(row[self._source_at], connection)
            by_owner[source]["added" if gained[pair] > 0 else "removed"].append(target.shown(row, connection))
        messages = (
            self.owner.event(connection, "update", row, relations={self.name: by_owner[source]}, status=status)
            for source, row in self._read_owners(connection, by_owner)
        )
        return [message for message in messages if message]

    def _pair(self, row: Row) -> tuple[Any, Any]:
        return row[self._source_at], row[self._target_at]

    def _pairs(self, rows: Rows) -> list[tuple[Any, Any]]:
        return [pair for pair in map(self._pair, rows.values()) if None not in pair]

    def _read_again(self, connection: BaseDatabaseWrapper, rows: Collection[Row]) -> Rows:
        reader, ends = self.reader(connection), (self._source_at, self._target_at)
        keys = [[reader.columns[index].to_python(row[index], connection) for index in ends] for row in rows]
        return reader.read(connection, keys, [self.source, self._target], lock=False)

    def _read_owners(self, connection: BaseDatabaseWrapper, sources: Collection[Any]) -> list[tuple[Any, Row]]:
        # Without a lock: the link's own row orders its changes, and Django takes none on the owner.
        reader, field = self.owner.reader(connection), self.source.target_field
        rows = reader.read(connection, [[source] for source in sources], [field], lock=False)
        index = next(index for index, column in enumerate(reader.columns) if column.field == field)
        found = [(reader.columns[index].to_python(row[index], connection), row) for row in rows.values()]
        return [(source, row) for source, row in found if source in sources]
