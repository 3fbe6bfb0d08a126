"""From the rows of tables to those of entities. With multi-table inheritance, one entity's row spans several tables."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any

from django.db.backends.base.base import BaseDatabaseWrapper
from django.db.models import Model

from flu_django.capture.build.entities import Entity
from flu_django.capture.changes import Values
from flu_django.capture.meta import Key, columns_of, concrete, lineage, parent_links, pk_fields
from flu_django.capture.orm.plans import Plan
from flu_django.capture.orm.rows import Lock, Reader, Row, match_sql, select
from flu_django.capture.orm.tables import table_of
from flu_django.db.tables import chunks

# Rows that one write changed in several tables.
RowsByTable = dict[type[Model], dict[Key, Row]]
# Each entity's rows by their numbers, since a child of two parents is reached through both.
_Claims = dict[Entity, dict[int, Row]]


class Family:
    """Finds each row's most derived entity, and reads what its event needs from that entity's other tables."""

    def __init__(
        self, connection: BaseDatabaseWrapper, written: RowsByTable | None = None, lock: Lock = Lock.NONE
    ) -> None:
        """A row of `written` is taken out once it is a part of an entity's."""
        self._connection = connection
        self._written = written or {}
        self._lock = lock

    def assemble(self, plan: Plan, rows: list[Row]) -> Iterator[tuple[Entity, list[Row]]]:
        claims: _Claims = defaultdict(dict)
        self._claim(plan, dict(enumerate(rows)), claims)
        for entity, claimed in claims.items():
            for part in self._complete(entity, lineage(entity.model), list(claimed.values())):
                yield entity, part

    def _claim(self, plan: Plan, rows: dict[int, Row], claims: _Claims) -> set[int]:
        """Give the rows to the entities at this table or below it. Returns the numbers of those that were taken."""
        taken: set[int] = set()
        for link, child in self._occupied(plan, list(rows.values())):
            reader = Reader(table_of(child.table, self._connection), frozenset([link.attname]))
            found = map(reader.values, reader.find([link], {row.key([link.target_field]) for row in rows.values()}))
            by_parent = {values[link.attname]: values for values in found}
            below = {
                number: row.plus(values, values)
                for number, row in rows.items()
                if (values := by_parent.get(row.values[link.target_field.attname]))
            }
            taken |= self._claim(child, below, claims)
        if plan.entity and (rest := {number: row for number, row in rows.items() if number not in taken}):
            claims[plan.entity] |= rest
            return set(rows)
        return taken

    def _occupied(self, plan: Plan, rows: list[Row]) -> list[tuple[Any, Plan]]:
        """The children that may have one of the rows. Where there are many, one query asks them all."""
        connection = self._connection
        children = [each for each in plan.children if rows and table_of(each[1].table, connection).is_readable]
        if len(children) <= 2:
            return children
        occupied = []
        for some in chunks(children, 50):  # Their parameters stay within every database's limit.
            matches = [
                match_sql([link], [row.key([link.target_field]) for row in rows], connection) for link, _ in some
            ]
            tests = [
                f"EXISTS(SELECT 1 FROM {table_of(child.table, connection).sql} WHERE {where})"
                for (_, child), (where, _) in zip(some, matches, strict=True)
            ]
            (answers,) = select(
                connection, f"SELECT {', '.join(tests)}", [each for _, params in matches for each in params]
            )
            occupied += [child for child, answer in zip(some, answers, strict=True) if answer]
        return occupied

    def _complete(self, entity: Entity, tables: Sequence[type[Model]], rows: list[Row]) -> Iterator[list[Row]]:
        """A row that one of the tables lacks is left out: it is no whole entity yet, or no more."""
        if not tables:
            yield rows
            return
        table, key_fields = tables[0], pk_fields(tables[0])
        own = frozenset(field.attname for field in columns_of(table))
        needs = {action: entity.needs(action) & own for action in {row.action for row in rows}}
        by_need: dict[frozenset[str], list[Row]] = defaultdict(list)
        for row in rows:
            row = self._absorb(table, _with_parent_keys(entity, row))
            by_need[needs[row.action].difference(row.values)].append(row)
        for names, group in by_need.items():
            if not names and self._lock is Lock.NONE:
                yield from self._complete(entity, tables[1:], group)
            elif (known := table_of(table, self._connection)).is_readable:
                reader, by_key = Reader(known, names), {row.key(key_fields): row for row in group}
                for keys, raws in reader.read(by_key, self._lock):
                    found = [(by_key[key], reader.values(raws[key])) for key in keys if key in raws]
                    yield from self._complete(entity, tables[1:], [row.plus(values, values) for row, values in found])

    def _absorb(self, table: type[Model], row: Row) -> Row:
        if part := self._written.get(table, {}).pop(row.key(pk_fields(table)), None):
            return row.plus(part.before or part.values, part.values)
        return row


def _with_parent_keys(entity: Entity, row: Row) -> Row:
    keys: Values = {}
    for table in lineage(concrete(entity.model)):
        for link in parent_links(table):
            if link.attname in (known := row.values | keys) and link.target_field.attname not in known:
                keys[link.target_field.attname] = known[link.attname]
    return row.plus(keys, keys) if keys else row


def read_entities(
    plan: Plan, connection: BaseDatabaseWrapper, keys: Sequence[Key], lock: Lock, other_lock: Lock
) -> Iterator[tuple[Entity, list[Row]]]:
    """The rows with these keys, whole, as if they had just been created. `other_lock` is for their other tables."""
    reader = Reader(table_of(plan.table, connection), plan.needs["create"])
    for part, raws in reader.read(keys, lock):
        rows = [Row(None, reader.values(raws[key])) for key in part if key in raws]
        yield from Family(connection, lock=other_lock).assemble(plan, rows)
