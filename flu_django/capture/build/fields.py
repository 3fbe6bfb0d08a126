"""A field's value in a form that `to_json` takes."""

import json
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

from django.db.models import JSONField

from flu_django.capture.meta import AnyField, stored_as
from flu_django.events.values import NoJsonFormError, fingerprint

_PLAIN_TYPES = frozenset({str, int, bool, float, type(None)})


def simplifier(field: AnyField) -> Callable[[Any], Any] | None:
    """What must happen to the field's values first, if anything. It is not called with None."""
    field = stored_as(field)
    # By attribute, because django.contrib.postgres cannot be imported without its driver.
    if hasattr(field, "range_type"):
        return _simplify_range
    if hasattr(field, "base_field"):
        item = simplifier(field.base_field)
        return item and (lambda values: [None if value is None else item(value) for value in values])
    if type(field).__module__.startswith("django.db.") and not (isinstance(field, JSONField) and field.decoder):
        return None
    return lambda value: _simplify_custom(field, value)


def _simplify_range(value: Any) -> dict[str, Any]:
    if value.isempty:
        return {"empty": True}
    bounds = ("[" if value.lower_inc else "(") + ("]" if value.upper_inc else ")")
    return {"lower": value.lower, "upper": value.upper, "bounds": bounds}


def _simplify_custom(field: AnyField, value: Any) -> Any:
    """The value itself if JSON has a form for it, else what the field stores, else what it serializes."""
    if _has_json_form(value):
        return value
    if isinstance(field, JSONField):
        return json.loads(json.dumps(value, cls=field.encoder))
    if _has_json_form(stored := field.get_prep_value(value)):
        return stored
    return field.value_to_string(SimpleNamespace(**{field.attname: value}))  # type: ignore[arg-type]


def _has_json_form(value: object) -> bool:
    try:
        return type(value) in _PLAIN_TYPES or bool(fingerprint(value))
    except NoJsonFormError:
        return False
