"""Writes to a replica's tables, many rows at a time. They go through the ORM, so that caches and capture see them."""

from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from types import SimpleNamespace
from typing import Any

from django.db import connections
from django.db.models import Expression, F, Model, QuerySet, Value
from django.db.models.deletion import Collector

from flu_django.broker.publisher import in_windows
from flu_django.capture.build.relations import Relation
from flu_django.capture.changes import Values
from flu_django.capture.meta import AnyField, Key, is_wide, pk_of, takes_time
from flu_django.capture.orm.links import Links, Pair
from flu_django.capture.orm.rows import Lock
from flu_django.db.tables import chunks
from flu_django.replicas.mapping import Replica, replicas

_MAX_PARAMETERS = 10_000


class Writer:
    """Values are by their columns' attributes."""

    def __init__(self, replica: Replica) -> None:
        self._replica = replica
        self._model = model = replica.model
        self._connection = connections[replica.using]
        self._fields = {field.attname: field for field in model._meta.concrete_fields}
        self._wide = [field.attname for field in replica.columns if is_wide(field)]

    def delete(self, keys: Collection[Key]) -> None:
        for chunk in chunks(keys):
            collector = _Collector(self._replica.using)
            collector.collect(self._rows_with(chunk))
            collector.delete()

    def insert(self, rows: Mapping[Key, Values]) -> None:
        names = [field.attname for field in self._replica.key_fields]
        for keys in self._windows(rows):
            instances = [self._model(**dict(zip(names, key, strict=True)), **rows[key]) for key in keys]
            self._rows(self._model).bulk_create(instances)
        # Django has put the present time in these, in the place of the source's.
        if stamped := [field.attname for field in self._replica.columns if takes_time(field, on_insert=True)]:
            self.update({key: {name: row[name] for name in stamped if name in row} for key, row in rows.items()})

    def update(self, rows: Mapping[Key, Values]) -> None:
        """One statement for the rows that change the same fields."""
        groups: dict[frozenset[str], dict[Key, Values]] = defaultdict(dict)
        for key, values in rows.items():
            if values:
                groups[frozenset(values)][key] = values
        stamped = [field for field in self._fields.values() if takes_time(field, on_insert=False)]
        own = filter(self._replica.is_own, stamped)
        times = {field.attname: field.pre_save(SimpleNamespace(), False) for field in own}  # type: ignore[arg-type]
        key_fields = self._replica.key_fields
        most = self._connection.features.max_query_params or _MAX_PARAMETERS
        for names, group in groups.items():
            size = max(1, (min(most, _MAX_PARAMETERS) - len(times)) // ((len(names) + 1) * (len(key_fields) + 1)))
            for keys in (part for window in self._windows(group) for part in chunks(window, min(size, 250))):
                by_key = {
                    name: _ByKey(self._fields[name], key_fields, {key: group[key][name] for key in keys})
                    for name in names
                }
                self._rows_with(keys).update(**by_key, **times)

    def drop_links(self, relation: Relation, owners: Collection[Any]) -> None:
        for chunk in chunks(owners):
            self._rows(relation.through).filter(**{f"{relation.source.attname}__in": chunk}).delete()

    def set_links(self, relation: Relation, pairs: Mapping[Pair, bool]) -> None:
        source, target, through = relation.source.attname, relation.target.attname, self._rows(relation.through)
        present = Links(relation, self._connection).current({owner for owner, _ in pairs}, Lock.NONE)
        linked = {(owner, each) for owner, targets in present.items() for each in targets}
        removed = defaultdict(list)
        for owner, each in (pair for pair, is_linked in pairs.items() if pair in linked and not is_linked):
            removed[owner].append(each)
        for owner, targets in removed.items():
            for chunk in chunks(targets):
                through.filter(**{source: owner, f"{target}__in": chunk}).delete()
        added = [pair for pair, is_linked in pairs.items() if is_linked and pair not in linked]
        through.bulk_create([relation.through(**{source: owner, target: each}) for owner, each in added], 1000)

    def _rows(self, model: type[Model]) -> QuerySet[Any]:
        return model._base_manager.using(self._replica.using)

    def _rows_with(self, keys: Sequence[Key]) -> QuerySet[Any]:
        return self._rows(self._model).filter(pk__in=[pk_of(self._model, key) for key in keys])

    def _windows(self, rows: Mapping[Key, Values]) -> list[list[Key]]:
        """Runs of keys whose values are sure to fit one statement."""
        wide = self._wide
        return list(in_windows((key, sum(len(str(row.get(name))) for name in wide)) for key, row in rows.items()))


class _ByKey(Expression):
    """Another value for each row. `bulk_update` builds the same SQL, but takes twenty times as long over it."""

    def __init__(self, field: AnyField, key_fields: Sequence[AnyField], values: Mapping[Key, Any]) -> None:
        super().__init__(field)
        self._key_fields = key_fields
        self._values = values
        self._columns: list[Any] = [F(each.attname) for each in (field, *key_fields)]

    def get_source_expressions(self) -> list[Any]:
        return self._columns

    def set_source_expressions(self, expressions: Sequence[Any]) -> None:
        self._columns = list(expressions)

    def as_sql(self, compiler: Any, connection: Any) -> tuple[str, tuple[Any, ...]]:
        column, *key_columns = (compiler.compile(each)[0] for each in self._columns)
        condition = " AND ".join(f"{each} = %s" for each in key_columns)
        holder: Any = Value(None, self.output_field)
        holder.for_save = True
        cases, params = [], []
        for key, value in self._values.items():
            holder.value = value
            sql, its_params = compiler.compile(value if isinstance(value, Value) else holder)
            cases.append(f"WHEN {condition} THEN {sql}")
            params += [
                each.get_db_prep_value(part, connection) for each, part in zip(self._key_fields, key, strict=True)
            ]
            params += its_params
        # No row reaches the ELSE. It tells PostgreSQL the type of the values.
        return f"CASE {' '.join(cases)} ELSE {column} END", tuple(params)


class _Collector(Collector):
    """It applies `on_delete` for this project's own rows alone.

    What the source did to the copied rows that point here comes in their own events, which may have come already.
    """

    def related_objects(self, related_model: Any, related_fields: Any, objs: Any) -> Any:
        if own := [field for field in related_fields if not _is_copied(field)]:
            return super().related_objects(related_model, own, objs)
        return related_model._base_manager.none()


def _is_copied(field: AnyField) -> bool:
    if (replica := replicas.get(field.model)) is not None:
        return not replica.is_own(field)
    return any(field.model is each.through for replica in replicas.values() for each in replica.relations.values())
