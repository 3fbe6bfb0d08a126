"""The foreign keys through which a row can belong to another, as the models have them now."""

import contextlib
import re
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from django.apps import apps
from django.core.exceptions import ValidationError
from django.db import router
from django.db.models import Model

from flu_django.capture.build.columns import columns_for
from flu_django.capture.build.registry import entity_of
from flu_django.capture.meta import concrete, parent_links
from flu_django.db.tables import has_table

UUID = re.compile(r"[\da-f]{8}(-[\da-f]{4}){3}-[\da-f]{12}")

# Stands for the entities that a generic foreign key points at.
_ANY = ""


@dataclass
class ForeignKey:
    model: type[Model]
    # Of a generic one: its key to the content type, and the field that holds the other row's key.
    field: Any
    object_id: Any = None

    @property
    def label(self) -> str:
        return f"{self.field.model._meta.label}.{(self.object_id or self.field).name}"

    @property
    def obstacle(self) -> str:
        """Why its events do not tell which row it pointed at, if they do not."""
        if (entity := entity_of(self.model)) is None:
            return "its model is not tracked"
        if self.field not in entity.associations or (self.object_id and self.object_id not in entity.tracked):
            return "events leave it out"
        if any(map(entity.masks, filter(None, [self.field, self.object_id]))):
            return "it is masked"
        return "" if self.field.target_field.primary_key else "it has a to_field"

    def rows_pointing_at(self, pks: list[str], content_types: list[str]) -> Iterator[str]:
        """The keys of those in its table."""
        if not self._has_table:
            return
        holder, values = self.object_id or self.field.related_model._meta.pk, []
        for pk in pks:
            with contextlib.suppress(ValidationError):  # It is another model's key, or a digest.
                values.append(holder.to_python(pk))
        if self.object_id:
            condition = {f"{self.field.name}__in": content_types, f"{holder.name}__in": values}
        else:
            condition = {f"{self.field.name}__pk__in": values}
        columns, rows = columns_for(self.model), self.model._base_manager.using(router.db_for_write(self.model))
        yield from map(columns.key, rows.filter(**condition).values(*(each.attname for each in columns.root_key)))

    @cached_property
    def _has_table(self) -> bool:
        """A tenant's table is not in the public schema."""
        return has_table(self.model, router.db_for_write(self.model))


def foreign_keys() -> dict[str, list[ForeignKey]]:
    """By the entity that they point at: those of tracked models, and of models that tracked ones point at."""
    found = defaultdict(list)
    pending = [model for model in apps.get_models() if entity_of(model)]
    seen = set()
    while pending:
        if (model := concrete(pending.pop())) not in seen:
            seen.add(model)
            for field in model._meta.concrete_fields:
                if isinstance(target := field.related_model, type) and field not in parent_links(field.model):
                    found[columns_for(target).root_name].append(ForeignKey(model, field))
                    pending.append(target)
            for each in (each for each in model._meta.private_fields if hasattr(each, "fk_field")):
                found[_ANY].append(ForeignKey(model, *map(model._meta.get_field, (each.ct_field, each.fk_field))))
    return found


def generic_targets() -> dict[str, str]:
    """The entity of each content type, by its id as text."""
    types = apps.get_model("contenttypes.ContentType").objects.all()
    return {str(each.pk): columns_for(model).root_name for each in types if (model := each.model_class())}
