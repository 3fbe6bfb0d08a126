"""The form in which both sides digest a value, whatever their databases and fields.

Forms only need to agree as a rule. Where they do not, the replica gets the value itself, and its own field decides.
"""

import hashlib
from collections.abc import Callable
from datetime import datetime
from typing import Any

import orjson
from django.conf import settings
from django.db import connections, models

from flu_django.capture.build.columns import Column
from flu_django.capture.build.fields import simplifier
from flu_django.capture.meta import AnyField, stored_as
from flu_django.events.values import fingerprint, format_instant
from flu_django.replicas.values import lenient, plain_converter, without_masked

# It is not called with None. None stands for a value that is its own form, which most are.
Form = Callable[[Any], Any] | None
# What a field makes of a value, as far as the other side must know: a key of `_KINDS` or "other", and decimal places.
Shape = list[Any]

DIGEST_BYTES = 8

# Each kind's first class can stand in for a field of that kind. A DateTimeField is a DateField too.
_KINDS: dict[str, tuple[Any, ...]] = {
    "text": (models.TextField, models.CharField, models.FileField, models.FilePathField),
    "integer": (models.BigIntegerField, models.IntegerField),
    "decimal": (models.DecimalField,),
    "float": (models.FloatField,),
    "boolean": (models.BooleanField,),
    "uuid": (models.UUIDField,),
    "datetime": (models.DateTimeField,),
    "date": (models.DateField,),
    "time": (models.TimeField,),
}
_ANY_DIGITS = 2000


def digest_of(form: Any) -> bytes:
    return hashlib.blake2b(orjson.dumps(form, default=str), digest_size=DIGEST_BYTES).digest()


def shape_of(field: AnyField) -> Shape:
    field = stored_as(field)
    kinds = () if hasattr(field, "from_db_value") else _KINDS.items()
    kind = next((kind for kind, classes in kinds if isinstance(field, classes)), "other")
    return [kind, getattr(field, "decimal_places", None)]


def own_form(field: AnyField, using: str) -> Form:
    """For what the field's own table holds."""
    kind, _ = shape_of(field)
    if kind == "other":
        simplify = simplifier(field) or (lambda value: value)
        return lambda value: fingerprint(simplify(value)).decode()
    if kind == "datetime" and not (settings.USE_TZ and connections[using].timezone_name == "UTC"):
        return _in_utc
    return None


def source_form(column: Column, shape: Shape, using: str) -> Form:
    """For a value of the source's, once a field of that shape has stored it."""
    kind, places = shape
    if kind not in _KINDS:
        return lambda value: orjson.dumps(without_masked(column.shown(value)), option=orjson.OPT_SORT_KEYS).decode()
    if shape_of(column.field) == shape:
        return own_form(column.field, using)
    options = {"max_digits": _ANY_DIGITS, "decimal_places": places} if kind == "decimal" else {}
    convert = plain_converter(_KINDS[kind][0](**options), using)
    store = lenient((lambda shown: _in_utc(convert(shown))) if kind == "datetime" else convert)
    return lambda value: store(column.shown(value))


def _in_utc(instant: datetime) -> datetime:
    return datetime.fromisoformat(format_instant(instant))
