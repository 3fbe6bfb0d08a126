"""A replica: which of its fields copy which of the source's. It is imported as models load, so it reads them late."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from django.db import router
from django.db.models import Model

from flu_django.capture.build.relations import Relation, relation_of
from flu_django.capture.meta import AnyField, pk_fields
from flu_django.events.event import find_field

# The source's names for one field, the former ones first.
Names = tuple[str, ...]


@dataclass(frozen=True, eq=False)
class Replica:
    model: type[Model]
    queue: str
    emitter: str
    entity: str
    # As the decorator was given them. None marks a field of the replica's own.
    fields: Mapping[str, Names | None]
    database: str | None

    @property
    def label(self) -> str:
        return self.model._meta.label

    @property
    def name(self) -> str:
        """What its bookkeeping is stored under. Another source has other sequences, so that is a part of it."""
        return f"{self.emitter}.{self.entity}.{self.model._meta.label_lower}"[:255]

    @cached_property
    def using(self) -> str:
        return self.database or router.db_for_write(self.model)

    @cached_property
    def key_fields(self) -> list[AnyField]:
        """They take the event's `entityId`, whatever the source calls its key."""
        return pk_fields(self.model)

    @cached_property
    def columns(self) -> dict[AnyField, Names]:
        """The copied fields, without the key."""
        fields = self.model._meta.concrete_fields
        return self._copied([field for field in fields if field not in self.key_fields and not field.generated])

    @cached_property
    def links(self) -> dict[AnyField, Names]:
        """The copied many-to-many fields. One whose through model is a replica gets its links from that."""
        fields: list[Any] = list(self.model._meta.many_to_many)
        return self._copied([each for each in fields if getattr(each.remote_field, "through", None) not in replicas])

    @cached_property
    def relations(self) -> dict[str, Relation]:
        """How each of `links` is stored, by its name."""
        return {field.name: relation for field in self.links if (relation := relation_of(field))}

    def is_own(self, field: AnyField) -> bool:
        return self._names_of(field) is None

    def _copied(self, fields: Sequence[AnyField]) -> dict[AnyField, Names]:
        return {field: names for field in fields if (names := self._names_of(field))}

    def _names_of(self, field: AnyField) -> Names | None:
        return self.fields.get(field.name, self.fields.get(field.attname, (field.name,)))


replicas: dict[type[Model], Replica] = {}


def source_name(names: Names, sent: Collection[str]) -> str | None:
    """Which of the names that were sent feeds a field. Where several could, it is the newest."""
    return next(filter(None, (find_field(name, sent) for name in reversed(names))), None)
