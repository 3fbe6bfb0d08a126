"""Many-to-many links. Every write to a through table is observed, so it matters not which side made it."""

import contextlib
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from typing import Any

from django.apps import apps
from django.core.exceptions import ValidationError
from django.db.backends.base.base import BaseDatabaseWrapper

from flu_django.capture.build.entities import Entity
from flu_django.capture.build.relations import Relation
from flu_django.capture.changes import Change, Values
from flu_django.capture.meta import concrete, pk_fields, pk_of
from flu_django.capture.orm.families import Family
from flu_django.capture.orm.plans import plan_of
from flu_django.capture.orm.rows import Lock, Reader, Row, in_order
from flu_django.capture.orm.tables import table_of
from flu_django.db.tables import chunks

# The value by which a link points at the row that has the field, and the one by which it points at the other end.
Pair = tuple[Any, Any]


class Links:
    """The links of one field. Their changes are updates of the row that has the field."""

    def __init__(self, relation: Relation, connection: BaseDatabaseWrapper) -> None:
        self._relation = relation
        self._connection = connection

    def changes(self, rows: Iterable[Row], *, done: bool = True) -> Iterator[tuple[Entity, list[Change]]]:
        """One for each owner that gained or lost a link. Without `done`, the rows are yet to be written."""
        relation = self._relation
        gained: Counter[Pair] = Counter()
        for row in rows:
            gained.update(self._pairs([row.after]))
            gained.subtract(self._pairs([row.before]))
        moved = [pair for pair, count in gained.items() if count]
        if moved and done and relation.may_repeat:
            # A link that has two rows is made by the first and lost with the last.
            now = Counter(self._read({source for source, _ in moved}, Lock.NONE))
            moved = [pair for pair in moved if now[pair] == max(gained[pair], 0)]
        added = _by_source(pair for pair in moved if gained[pair] > 0)
        removed = _by_source(pair for pair in moved if gained[pair] < 0)
        for entity, owners in self._owners({*added, *removed}):
            changes = []
            for owner in owners:
                source, pk = (
                    owner.values[relation.owner_key.attname],
                    pk_of(entity.model, owner.key(pk_fields(entity.model))),
                )
                links = {relation.field.name: (added.get(source, []), removed.get(source, []))}
                changes.append(Change("update", pk, owner.values, owner.values, links))
            yield entity, changes

    def current(self, sources: Iterable[Any], lock: Lock) -> dict[Any, list[Any]]:
        """What these owners are linked to now."""
        return _by_source(set(self._read(sources, lock)))

    def _read(self, sources: Iterable[Any], lock: Lock) -> list[Pair]:
        relation = self._relation
        reader = Reader(table_of(relation.through, self._connection), frozenset(end.attname for end in relation.ends))
        return self._pairs(map(reader.values, reader.find([relation.source], [(each,) for each in sources], lock)))

    def _owners(self, sources: set[Any]) -> Iterator[tuple[Entity, list[Row]]]:
        """Without a lock: the link's own row orders its changes, and Django takes none on the owner."""
        owner_key = self._relation.owner_key
        model = concrete(owner_key.model)
        if not sources or not (table := table_of(model, self._connection)).is_readable:
            return
        plan = plan_of(model, model)
        reader = Reader(table, plan.needs["update"] - plan.wide | {owner_key.attname})
        for chunk in chunks(in_order(sources)):
            found = {
                reader.key(raw): reader.values(raw) for raw in reader.find([owner_key], [(each,) for each in chunk])
            }
            rows = [Row(found[key], found[key]) for key in in_order(found)]
            for entity, owners in Family(self._connection).assemble(plan, rows):
                if self._relation in entity.relations:
                    yield entity, owners

    def _pairs(self, rows: Iterable[Values | None]) -> list[Pair]:
        relation, pairs = self._relation, []
        for values in filter(None, rows):
            source, target = values.get(relation.source.attname), values.get(relation.target.attname)
            if relation.content_type:
                source = self._generic_source(source, values.get(relation.content_type.attname))
            if source is not None and target is not None:
                pairs.append((source, target))
        return pairs

    def _generic_source(self, source: Any, content_type: Any) -> Any:
        """None if the link belongs to another model."""
        types: Any = apps.get_model("contenttypes", "ContentType")
        with contextlib.suppress(types.DoesNotExist, ValidationError):
            model = types.objects.db_manager(self._connection.alias).get_for_id(content_type).model_class()
            if model and issubclass(model, concrete(self._relation.field.model)):
                return self._relation.owner_key.to_python(source)
        return None


def _by_source(pairs: Iterable[Pair]) -> dict[Any, list[Any]]:
    targets = defaultdict(list)
    for source, target in in_order(pairs):
        targets[source].append(target)
    return targets
