"""How large a field's values may be. The keys are extensions, since a database may not enforce what they say."""

import math
import re
from collections.abc import Iterable, Mapping
from typing import Any

LENGTH = "x-max-length"
WHOLE_DIGITS = "x-whole-digits"
DECIMAL_PLACES = "x-decimal-places"
BITS = "x-bits"
SIGNED = "x-signed"

# The greater number always admits more. A limit that is not known is left out.
Limits = Mapping[str, float]

_UNITS = {
    LENGTH: "character{}",
    WHOLE_DIGITS: "digit{} before the point",
    DECIMAL_PLACES: "decimal place{}",
    BITS: "bit{}",
}
_INTEGER_TYPE = re.compile("(Positive)?(Small|Big|)(?:Integer|Auto)Field")
_BITS = {"Small": 16, "": 32, "Big": 64}


def limits_of(field: Any) -> dict[str, int | None]:
    """As the document has them, with None where there is no limit."""
    stored = field.get_internal_type()
    if integer := _INTEGER_TYPE.fullmatch(stored):
        return {BITS: _BITS[integer[2]], SIGNED: not integer[1]}
    if stored == "DecimalField":
        digits, places = field.max_digits, field.decimal_places
        return {WHOLE_DIGITS: None if digits is None else int(digits) - int(places or 0), DECIMAL_PLACES: places}
    if stored in ("CharField", "SlugField", "FileField", "FilePathField", "GenericIPAddressField"):
        return {LENGTH: field.max_length}
    if stored in ("TextField", "SearchVectorField"):  # The max_length of a TextField is for forms alone.
        return {LENGTH: None}
    return {}


def read_limits(schemas: Iterable[Mapping[str, Any]]) -> Limits:
    """The widest that any of the schemas has."""
    limits: dict[str, float] = {}
    for schema in schemas:
        for limit in (*_UNITS, SIGNED):
            if limit in schema:
                limits[limit] = max(limits.get(limit, 0), math.inf if schema[limit] is None else schema[limit])
    return limits


def exceeded(room: Limits, values: Limits) -> list[str]:
    return [limit for limit, most in room.items() if values.get(limit, 0) > most]


def amount(limits: Limits, limit: str) -> str:
    most = limits[limit]
    return f"{'any number of' if most == math.inf else most} {_UNITS[limit].format('' if most == 1 else 's')}"
