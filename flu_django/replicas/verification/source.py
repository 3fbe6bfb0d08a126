"""The source's rows, as a replica with certain fields should have them."""

from collections.abc import Iterable, Iterator
from typing import Any

import orjson
from django.db import connections, router

from flu_django.capture.build.columns import Column, columns_for
from flu_django.capture.build.entities import Entity
from flu_django.capture.build.events import draft_event
from flu_django.capture.changes import Change, Values
from flu_django.capture.meta import Key, concrete, pk_fields, pk_of
from flu_django.capture.orm.families import Family
from flu_django.capture.orm.plans import plan_of
from flu_django.capture.orm.rows import Row
from flu_django.replicas.mapping import source_name
from flu_django.replicas.verification.conversation import Answer, VerificationError
from flu_django.replicas.verification.forms import digest_of, source_form
from flu_django.replicas.verification.tables import ComparedTable, links_form

# A longer value is compared by its digest alone. Only short ones are stored otherwise by another type of field.
_MAX_VALUE_BYTES = 2048
_VETOED = " vetoed"


class Source:
    def __init__(self, entity: Entity, description: Answer) -> None:
        """`description` is what the replica says of itself."""
        self._entity, model, columns = entity, entity.model, columns_for(entity.model)
        self._using = using = router.db_for_write(model)
        self._emitter = description["emitter"]
        self._plan = plan_of(model, concrete(model))
        if len(description["key"]) != len(columns.pk):
            raise VerificationError(f"The key of {description['replica']} has other parts than {model._meta.label}'s.")
        self.not_sent: list[str] = []
        self.not_compared: list[str] = []
        # By the replica's names: the source's column, and the shape that the replica gives its values.
        self._columns = self._match(description["columns"], columns.tracked)
        self._links = self._match(description["links"], columns.links.values())
        self._link_names = {column: name for name, column in columns.links.items()}
        relations = {each.field.name: each for each in entity.relations}

        pairs = [*zip(columns.pk, description["key"], strict=True), *self._columns.values()]
        forms = [(column.attname, source_form(column, shape, using)) for column, shape in pairs]
        linked = {}
        for column, shape in self._links.values():
            name = self._link_names[column]
            forms.append((name, links_form(source_form(column, shape, using))))
            linked[name] = relations[name]
        is_simple = not (self._plan.children or concrete(model)._meta.parents or entity.options.needs_instance)
        also = () if is_simple else self._plan.needs["create"]
        self.table = ComparedTable(
            concrete(model), using, forms, linked, also=also, choose=None if is_simple else self._own
        )

    @property
    def compared(self) -> list[str]:
        return [*self._columns, *self._links]

    def sent(self, rows: Iterable[Values]) -> list[Values]:
        """Without those that `when` keeps from being sent. A replica may have them or not."""
        return [row for row in rows if _VETOED not in row]

    def find(self, shown: Iterable[Any]) -> Iterator[tuple[list[int], Values]]:
        """The rows that have these keys, each with its places among them."""
        places: dict[Key, list[int]] = {}
        for place, key in enumerate(map(self.table.keys.find, shown)):
            if key:
                places.setdefault(key, []).append(place)
        return ((places[key], row) for key, row in self.table.find(places) if key in places)

    def event_key(self, shown: Any) -> str:
        """The `key` of a row's events, also once the row is gone. Empty if the source could never have had it."""
        if (key := self.table.keys.find(shown)) is None:
            return ""
        columns = columns_for(self._entity.model)
        return columns.key({column.attname: part for column, part in zip(columns.root_key, key, strict=True)})

    def values(self, row: Values) -> dict[str, Any]:
        """A field's digest, with its value unless that is long; and all the targets of a many-to-many field."""
        given: dict[str, Any] = {}
        forms = self.table.formed(row)[len(pk_fields(self._entity.model)) :]
        for (name, (column, _)), form in zip(self._columns.items(), forms, strict=False):
            shown = column.shown(row.get(column.attname))
            given[name] = [digest_of(form).hex(), *([shown] if len(orjson.dumps(shown)) <= _MAX_VALUE_BYTES else ())]
        for name, (column, _) in self._links.items():
            given[name] = list(map(column.shown, row[self._link_names[column]]))
        return given

    def _match(self, wanted: dict[str, Any], columns: Iterable[Column]) -> dict[str, tuple[Column, Any]]:
        by_name, matches = {column.name: column for column in columns}, {}
        for local, (names, shape) in wanted.items():
            if (name := source_name(names, by_name)) is None:
                self.not_sent.append(local)
            elif by_name[name].masked or by_name[name].automatic:  # A change to an `auto_now` alone makes no event.
                self.not_compared.append(local)
            else:
                matches[local] = by_name[name], shape
        return matches

    def _own(self, rows: list[Values]) -> list[Values]:
        """Whole, and without those that are sent as a multi-table child's or by another emitter."""
        kept, model = [], self._entity.model
        family = Family(connections[self._using])
        for entity, whole in family.assemble(self._plan, [Row(None, values) for values in rows]):
            for row in whole if entity.name == self._entity.name else ():
                change = Change("create", pk_of(model, row.key(pk_fields(model))), {}, row.values)
                draft = draft_event(entity, change, self._using)
                if draft.vetoed or draft.error:
                    kept.append({**row.values, _VETOED: True})
                elif draft.emitter == self._emitter:
                    kept.append(row.values)
        return kept
