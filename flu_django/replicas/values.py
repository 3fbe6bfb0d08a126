"""From the values of the wire format to those of a model's fields. No error here quotes a value."""

import datetime
from collections.abc import Callable, Sequence
from decimal import ROUND_HALF_UP, Context, Decimal, InvalidOperation
from typing import Any

import orjson
from django.conf import settings
from django.core.exceptions import ValidationError
from django.db import connections, models
from django.utils import timezone
from django.utils.dateparse import parse_datetime

from flu_django.capture.build.columns import Column
from flu_django.capture.meta import AnyField, Key, stored_as
from flu_django.events.names import FILTERED
from flu_django.exceptions import Park

Convert = Callable[[Any], Any]

# What Django's fields raise over a value that they cannot read.
_REFUSALS = (ValidationError, ValueError, TypeError, ArithmeticError, LookupError, AttributeError)


class MisfitError(Park):
    """A value does not fit its field. Trying again would not help, so its event is parked at once."""


class _Misfit(Exception):
    """Says why, of a value whose field is not known here."""


def without_masked(value: Any) -> Any:
    """The source masks secret keys inside a JSON value. They are left out, so that the mask is never stored."""
    if isinstance(value, dict):
        return {key: without_masked(item) for key, item in value.items() if item != FILTERED}
    return list(map(without_masked, value)) if isinstance(value, list) else value


def converter(field: AnyField, using: str) -> Convert:
    """The function that gives what the field holds for a value from the wire. It raises MisfitError."""
    stored = stored_as(field)
    convert = plain_converter(stored, using)

    def checked(value: Any) -> Any:
        try:
            if value is not None:
                return convert(value)
            if field.null:
                return None
            if isinstance(stored, models.JSONField):  # JSON has a null of its own, and the wire has one for both.
                return models.Value(None, stored)
            why = "it is null, and the field lacks null=True"
        except _Misfit as misfit:
            why = str(misfit)
        raise MisfitError(f"The value for {field.model._meta.label}.{field.name} does not fit: {why}.")

    return checked


def plain_converter(field: AnyField, using: str) -> Convert:
    """For values other than null, and for a field that need not belong to a model."""
    convert = _choose(field, using)

    def guarded(value: Any) -> Any:
        try:
            return convert(value)
        except _REFUSALS:
            raise _Misfit(f"a {type(field).__name__} cannot read this {type(value).__name__}") from None

    return guarded


def lenient(convert: Convert) -> Convert:
    """For a `plain_converter`. A value that does not fit comes back in a list, which equals no field's value."""

    def attempt(value: Any) -> Any:
        try:
            return convert(value)
        except _Misfit:
            return ["misfit", value]

    return attempt


class Keys:
    """Primary keys, or the targets of links, as a model holds them and as the wire shows them."""

    def __init__(self, fields: Sequence[AnyField], using: str) -> None:
        self._fields = fields
        self._converters = [converter(field, using) for field in fields]
        self._columns = [Column(field, "", masked=False) for field in fields]

    def read(self, shown: Any) -> Key:
        """Raises MisfitError."""
        parts = shown if isinstance(shown, list) else [shown]
        if len(parts) != len(self._fields) or None in parts or FILTERED in parts:
            names = ", ".join(f"{field.model._meta.label}.{field.name}" for field in self._fields)
            raise MisfitError(f"The key for {names} does not fit: it is missing, masked, or has other parts.")
        return tuple([convert(part) for convert, part in zip(self._converters, parts, strict=True)])

    def find(self, shown: Any) -> Key | None:
        """None if no row can have it."""
        try:
            return self.read(shown)
        except MisfitError:
            return None

    def show(self, key: Key) -> Any:
        parts = [column.shown(part) for column, part in zip(self._columns, key, strict=True)]
        return parts if len(parts) > 1 else parts[0]

    def text(self, key: Key) -> str:
        return orjson.dumps(self.show(key)).decode()

    def from_text(self, text: str) -> Key:
        return self.read(orjson.loads(text))


def _choose(field: Any, using: str) -> Convert:
    # By attribute, because django.contrib.postgres cannot be imported without its driver.
    if hasattr(field, "range_type"):
        return _range(field, plain_converter(field.base_field, using))
    if hasattr(field, "base_field"):
        return _array(plain_converter(field.base_field, using))
    if isinstance(field, models.JSONField) or field.get_internal_type() == "HStoreField":
        return without_masked
    if hasattr(field, "from_db_value"):  # It has a type of its own, and the wire has what it stores.
        return lambda value: field.to_python(without_masked(value))
    if isinstance(field, models.CharField | models.TextField | models.FileField | models.FilePathField):
        return _text(field)
    if isinstance(field, models.IntegerField):
        return _integer(field, using)
    if isinstance(field, models.DecimalField):
        return _decimal(field)
    if isinstance(field, models.DateField):
        return _date_or_datetime(field)
    to_python: Convert = field.to_python
    return to_python


def _text(field: AnyField) -> Convert:
    limit = None if isinstance(field, models.TextField) else field.max_length

    def convert(value: Any) -> str:
        if isinstance(value, dict | list):
            raise TypeError
        if len(text := str(value)) > (limit or len(text)):
            raise _Misfit(f"it has {len(text):,} characters, and max_length is {limit:,}")
        return text

    return convert


def _integer(field: AnyField, using: str) -> Convert:
    lowest, highest = connections[using].ops.integer_field_range(field.get_internal_type())

    def convert(value: Any) -> int:
        number = value if isinstance(value, int) else Decimal(str(value))
        if not lowest <= number <= highest:
            raise _Misfit(f"a {type(field).__name__} holds {lowest:,} to {highest:,}")
        if number != int(number):
            raise _Misfit("it has a fraction")
        return int(number)

    return convert


def _decimal(field: Any) -> Convert:
    if field.decimal_places is None:
        return lambda value: field.to_python(str(value))
    step, context = Decimal(1).scaleb(-field.decimal_places), Context(field.max_digits, ROUND_HALF_UP)

    def convert(value: Any) -> Decimal:
        number = field.to_python(str(value))
        try:
            return context.plus(number.quantize(step, context=context))  # Adding it to nothing turns -0 into 0.
        except InvalidOperation:
            raise _Misfit(f"it has more digits than max_digits={field.max_digits} allows") from None

    return convert


def _date_or_datetime(field: AnyField) -> Convert:
    def convert(value: str) -> datetime.date:
        if (instant := parse_datetime(value.replace(" UTC", "Z"))) is None:  # flu-rails spells the zone out.
            raise ValueError
        is_aware = instant.tzinfo is not None
        if not isinstance(field, models.DateTimeField):
            return (instant.astimezone(timezone.get_default_timezone()) if is_aware else instant).date()
        if is_aware == settings.USE_TZ:
            return instant
        return (timezone.make_naive if is_aware else timezone.make_aware)(instant, timezone.get_default_timezone())

    return convert


def _array(convert_item: Convert) -> Convert:
    def convert(items: Any) -> list[Any]:
        if not isinstance(items, list):
            raise TypeError
        return [None if item is None else convert_item(item) for item in items]

    return convert


def _range(field: Any, convert_bound: Convert) -> Convert:
    def convert(parts: dict[str, Any]) -> Any:
        if parts.get("empty"):
            return field.range_type(empty=True)
        lower, upper = (None if parts[end] is None else convert_bound(parts[end]) for end in ("lower", "upper"))
        return field.range_type(lower, upper, parts["bounds"])

    return convert
