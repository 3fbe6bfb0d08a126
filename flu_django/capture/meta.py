"""What a model's `_meta` says of its tables, keys and fields."""

import re
from collections.abc import Collection, Sequence
from typing import TYPE_CHECKING, Any

from django.db.models import Field, ForeignKey, GeneratedField, Model

if TYPE_CHECKING:
    AnyField = Field[Any, Any]
else:
    AnyField = Field

# The values of a primary key, also where it has only one.
Key = tuple[Any, ...]

_NARROW_TYPES = re.compile("(Auto|Boolean|Date|Decimal|Duration|Float|IPAddress|Integer|Range|Time|UUID)Field$")
_NARROW_TEXT_TYPES = ("CharField", "FileField", "FilePathField", "SlugField")
_NARROW_TEXT_LENGTH = 2048


def concrete(model: type[Model]) -> type[Model]:
    """The model whose table this one writes to. They differ for a proxy."""
    return model._meta.concrete_model or model


def lineage(model: type[Model]) -> list[type[Model]]:
    """The model's own table, and then those of its multi-table ancestors."""
    return [concrete(model), *concrete(model)._meta.all_parents]


def parent_links(model: type[Model]) -> list[Any]:
    return list(filter(None, concrete(model)._meta.parents.values()))


def child_links(model: type[Model]) -> list[Any]:
    """The fields by which multi-table children point at this very table."""
    related = concrete(model)._meta.related_objects
    return [each.field for each in related if each.parent_link and concrete(each.model) is concrete(model)]


def root_of(model: type[Model]) -> type[Model]:
    """The top of a multi-table family."""
    parents = concrete(model)._meta.parents
    return root_of(next(iter(parents))) if parents else concrete(model)


def columns_of(model: type[Model]) -> Sequence[AnyField]:
    """The fields that are stored in the model's own table."""
    return concrete(model)._meta.local_concrete_fields


def pk_fields(model: type[Model]) -> list[AnyField]:
    return list(model._meta.pk_fields)


def pk_of(model: type[Model], key: Key) -> Any:
    return key if model._meta.is_composite_pk else key[0]


def unique_sets(model: type[Model]) -> list[list[AnyField]]:
    """Every set of fields that tells the rows of the model's own table apart."""
    meta: Any = concrete(model)._meta
    named = [*meta.unique_together, *(constraint.fields for constraint in meta.total_unique_constraints)]
    return [
        pk_fields(model),
        *([field] for field in columns_of(model) if field.unique and not field.primary_key),
        *([meta.get_field(name) for name in names] for names in named),
    ]


def is_named(field: AnyField, names: Collection[str]) -> bool:
    """Whether the names cover this field, or the one that a package derived it from."""
    return any(each.name in names or each.attname in names for each in with_origins(field))


def with_origins(field: AnyField) -> list[AnyField]:
    """The field, and the one that django-modeltranslation or django-money derived it from."""
    origin = getattr(field, "translated_field", None) or getattr(field, "price_field", None)
    return [field, *(with_origins(origin) if isinstance(origin, Field) else ())]


def stored_as(field: AnyField) -> AnyField:
    """The field that decides the type of this one's values."""
    if isinstance(field, ForeignKey):
        return stored_as(field.target_field)
    if isinstance(field, GeneratedField) and field.output_field:
        return stored_as(field.output_field)
    return field


def takes_time(field: AnyField, *, on_insert: bool) -> bool:
    """Whether Django puts the present time in it, on an insert or on an update."""
    return bool(getattr(field, "auto_now", False) or (on_insert and getattr(field, "auto_now_add", False)))


def is_wide(field: AnyField) -> bool:
    """Whether a value may be large."""
    stored = stored_as(field)
    if (kind := stored.get_internal_type()) in _NARROW_TEXT_TYPES:
        return not stored.max_length or stored.max_length > _NARROW_TEXT_LENGTH
    return not _NARROW_TYPES.search(kind)
