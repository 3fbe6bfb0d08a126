"""How a many-to-many field stores its links."""

from dataclasses import dataclass
from functools import cache
from typing import Any

from django.db.models import ForeignKey, Model

from flu_django.capture.meta import AnyField, concrete, unique_sets


@dataclass(frozen=True, eq=False)
class Relation:
    field: AnyField
    through: type[Model]
    # The columns of `through` that point at the row that has the field, and at the other end.
    source: AnyField
    target: AnyField
    # The field that `source` holds the value of.
    owner_key: AnyField
    # In a generic through model, as django-taggit has: the column that says which model `source` points at.
    content_type: AnyField | None = None

    @property
    def ends(self) -> list[AnyField]:
        return [self.source, self.target, *([self.content_type] if self.content_type else [])]

    @property
    def may_repeat(self) -> bool:
        """Whether `through` can hold one link in two rows."""
        return not any(set(fields) <= set(self.ends) for fields in unique_sets(self.through))


@cache
def relation_of(field: Any) -> Relation | None:
    """None for a package's field whose links are kept in some other way."""
    through: Any = getattr(field.remote_field, "through", None)
    if not isinstance(through, type) or not hasattr(field, "m2m_reverse_field_name"):
        return None
    meta = through._meta  # type: ignore[attr-defined]
    target = meta.get_field(field.m2m_reverse_field_name())
    if hasattr(field, "m2m_field_name"):
        keys = [meta.get_field(field.m2m_field_name())]
    else:
        keys = [key for key in meta.concrete_fields if key is not target and _points_at(key, field.model)]
    for source in keys:
        return Relation(field, concrete(through), source, target, source.target_field)
    for generic in meta.private_fields:
        if hasattr(generic, "ct_field"):
            source, content_type = meta.get_field(generic.fk_field), meta.get_field(generic.ct_field)
            return Relation(field, concrete(through), source, target, field.model._meta.pk, content_type)
    return None


def _points_at(key: AnyField, model: type[Model]) -> bool:
    return isinstance(key, ForeignKey) and issubclass(model, concrete(key.related_model))
