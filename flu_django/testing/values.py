"""What a database would give back for a field's value. Capture reads its values there, and a made-up row has none."""

import json
from collections.abc import Mapping
from decimal import ROUND_HALF_UP, Decimal
from typing import Any

from django.core.exceptions import ValidationError
from django.db import models
from django.utils import timezone

from flu_django.capture.meta import AnyField, stored_as, takes_time
from flu_django.events.names import FILTERED
from flu_django.exceptions import InvalidEventError


def default_of(field: AnyField) -> Any:
    """What a new row has if it is given nothing. Raises LookupError if only the test or the database could say."""
    if takes_time(field, on_insert=True):
        now = timezone.now()
        if isinstance(field, models.DateTimeField):
            return now
        local = timezone.localtime(now) if timezone.is_aware(now) else now
        return local.date() if isinstance(field, models.DateField) else local.time()
    value = field.get_default()
    if hasattr(value, "resolve_expression"):
        value = field.db_default.value if isinstance(field.db_default, models.Value) else field.db_default
    is_required = value is None and not field.null and not isinstance(field, models.FileField)
    if field.generated or is_required or hasattr(value, "resolve_expression"):
        raise LookupError(field.name)
    return value


def as_stored(field: AnyField, value: Any, *, is_saved: bool = False) -> Any:
    """`value` is as a model takes it, or as an event shows it. `is_saved` says that it goes through `save()`."""
    if isinstance(field, models.ForeignKey) and isinstance(value, models.Model):
        value = getattr(value, field.target_field.attname)
    if is_saved and value is None and isinstance(field, models.FileField):
        return ""
    try:
        return _convert(stored_as(field), value)
    except (ValidationError, ValueError, TypeError, ArithmeticError):
        raise InvalidEventError(f"{field} cannot hold this {type(value).__name__}. Give a value that it can.") from None


def _convert(field: Any, value: Any) -> Any:
    if value is None or (isinstance(value, str) and value == FILTERED):
        return value
    # By attribute, because django.contrib.postgres cannot be imported without its driver.
    if hasattr(field, "range_type"):
        return _convert_range(field, value)
    if hasattr(field, "base_field"):
        return [_convert(field.base_field, item) for item in value]
    if isinstance(field, models.JSONField):
        return json.loads(json.dumps(value, cls=field.encoder), cls=field.decoder)
    if not type(field).__module__.startswith("django.") and not isinstance(value, str | int | float | Decimal):
        return value  # It is of a custom field's own type, which the field would give back.
    value = field.to_python(value)
    if isinstance(field, models.DecimalField) and isinstance(value, Decimal) and field.decimal_places is not None:
        rounded = value.quantize(Decimal(1).scaleb(-field.decimal_places), ROUND_HALF_UP, field.context)
        return rounded or abs(rounded)  # A database has no negative zero.
    if isinstance(field, models.GenericIPAddressField) or field.get_internal_type() == "HStoreField":
        return None if value == "" else field.get_prep_value(value)
    return value


def _convert_range(field: Any, value: Any) -> Any:
    if isinstance(value, Mapping):
        value = field.range_type(**value)
    value = field.get_prep_value(value)
    if value.isempty:
        return value
    # A range of decimals has no fixed number of places.
    lower, upper = (field.base_field.to_python(end) for end in (value.lower, value.upper))
    return field.range_type(lower, upper, ("[" if value.lower_inc else "(") + ("]" if value.upper_inc else ")"))
