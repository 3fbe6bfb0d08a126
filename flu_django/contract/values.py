"""The JSON Schema of a field's values."""

from typing import Any

from flu_django.capture.meta import AnyField, stored_as
from flu_django.contract.limits import limits_of
from flu_django.events.names import FILTERED

Schema = dict[str, Any]

_TEXT: Schema = {"type": "string"}
_INTEGER: Schema = {"type": "integer"}

# By Django's internal type. Lengths and choices are no constraints, since a database may not enforce them.
_SCHEMAS: dict[str, Schema] = {
    **{f"{name}Field": _TEXT for name in ("Char", "Text", "Slug", "File", "FilePath", "GenericIPAddress")},
    **{f"{size}AutoField": _INTEGER for size in ("", "Small", "Big")},
    **{f"{sign}{size}IntegerField": _INTEGER for sign in ("", "Positive") for size in ("", "Small", "Big")},
    "BinaryField": {**_TEXT, "format": "byte"},
    "BooleanField": {"type": "boolean"},
    "DateField": {**_TEXT, "format": "date"},
    "DateTimeField": {**_TEXT, "format": "date-time"},
    "DecimalField": {**_TEXT, "format": "decimal", "pattern": r"^-?[0-9]+(\.[0-9]+)?(E[+-][0-9]+)?$"},
    # The standard formats do not fit these two: "duration" has no fraction or sign, and "time" needs an offset.
    "DurationField": {**_TEXT, "format": "iso-duration", "pattern": "^-?P[0-9]+DT[0-9]{2}H[0-9]{2}M[0-9.]+S$"},
    "TimeField": {**_TEXT, "format": "time-local", "pattern": r"^[0-9]{2}:[0-9]{2}:[0-9]{2}\.[0-9]{6}$"},
    "FloatField": {"type": "number"},
    "HStoreField": {"type": "object", "additionalProperties": {"type": ["string", "null"]}},
    "JSONField": {},
    "SearchVectorField": _TEXT,
    "UUIDField": {**_TEXT, "format": "uuid"},
}


def value_schema(field: AnyField, *, masked: bool = False, nullable: bool | None = None) -> Schema:
    schema = _non_null_schema(stored_as(field))
    # NaN and the infinities become null, and JSON has a null of its own.
    null_anyway = schema.get("type", "number") == "number"
    if nullable is None:
        nullable = field.null or field.generated
    if masked:
        schema = {**_TEXT, "enum": [FILTERED, None] if nullable or null_anyway else [FILTERED]}
    elif examples := _choices(field, schema):
        schema["examples"] = examples
    if not masked and "type" in schema:
        schema |= limits_of(stored_as(field))
    if "type" in schema and (nullable or null_anyway):
        schema["type"] = [schema["type"], "null"]
    if null_anyway and not nullable:
        schema["x-nullable"] = False
    return schema


def _non_null_schema(field: Any) -> Schema:
    stored = field.get_internal_type()
    if _converts_values(field):
        return {"x-stored-as": stored}
    if hasattr(field, "range_type"):
        bound = value_schema(field.base_field, nullable=True)
        bounds = {"enum": ["[)", "[]", "()", "(]"]}
        parts = {"lower": bound, "upper": bound, "bounds": bounds, "empty": {"const": True}}
        return {"type": "object", "format": "range", "properties": parts}
    if hasattr(field, "base_field"):
        return {"type": "array", "items": value_schema(field.base_field)}
    return dict(_SCHEMAS.get(stored, {"x-stored-as": stored}))


def _converts_values(field: AnyField) -> bool:
    """Whether code other than Django's decides what the field's values are."""
    return any(
        not base.__module__.startswith("django.") and {"from_db_value", "get_db_converters"} & vars(base).keys()
        for base in type(field).__mro__
    )


def _choices(field: AnyField, schema: Schema) -> list[Any]:
    # Choices from a function may come from a database, and the document must not depend on one.
    if not isinstance(field.choices, list) or schema not in (_TEXT, _INTEGER):
        return []
    return [value for value, _ in field.flatchoices if isinstance(value, str | int)]
