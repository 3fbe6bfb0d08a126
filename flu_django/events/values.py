"""Python values as strict JSON, masked and spelled as the settings say."""

import base64
import datetime
import enum
import ipaddress
import math
import re
from collections.abc import Callable, Mapping
from decimal import Decimal
from pathlib import PurePath
from typing import Any
from uuid import UUID

import orjson
from django.core.files import File
from django.utils import timezone
from django.utils.duration import duration_iso_string
from django.utils.functional import Promise

from flu_django.events.names import FILTERED, hides, spell_keys
from flu_django.exceptions import InvalidEventError

# Of a whole body: Ruby's JSON reads no more.
MAX_DEPTH = 100
# How many objects and lists of a body stand around its data, around a part of its data or meta, and around a value
# of `changes`, as in {"data": {"changes": {"title": [null, "Dune"]}}}.
AROUND_DATA, AROUND_PART, AROUND_COLUMN = 1, 2, 4
MAX_VALUES = 1_000_000

_UNSTORABLE = re.compile("[\x00\ud800-\udfff]")
_TEXT_TYPES = (UUID, Promise, PurePath, ipaddress.IPv4Address, ipaddress.IPv6Address)


def clean_text(text: str) -> str:
    return text if text.isascii() and "\x00" not in text else _UNSTORABLE.sub("\ufffd", text)


def format_instant(instant: datetime.datetime) -> str:
    if instant.tzinfo is None:
        instant = instant.replace(tzinfo=timezone.get_default_timezone())
    return instant.astimezone(datetime.UTC).isoformat(timespec="microseconds")[:-6] + "Z"


def to_json(value: object, around: int = AROUND_PART) -> Any:
    """A copy of `value` that orjson writes faithfully. Raises InvalidEventError, and quotes no value."""
    if convert := COMMON_SCALARS.get(type(value)):
        return convert(value)
    return _Walk(verbatim=False).convert(value, around)


def fingerprint(value: object) -> bytes:
    """Equal for values that are the same JSON before masking. Never store or send it."""
    return orjson.dumps(_Walk(verbatim=True).convert(value, 0), option=orjson.OPT_SORT_KEYS)


class NoJsonFormError(InvalidEventError, TypeError):
    """A value is of a type that JSON has no form for."""


class _Walk:
    __slots__ = ("values_seen", "verbatim")

    def __init__(self, *, verbatim: bool) -> None:
        self.verbatim = verbatim
        self.values_seen = 0

    def convert(self, value: Any, depth: int) -> Any:
        kind = type(value)
        if convert := COMMON_SCALARS.get(kind):
            return convert(value)
        if kind is dict or isinstance(value, Mapping):
            self._enter(len(value), depth)
            return self._convert_mapping(value, depth + 1)
        if isinstance(value, list | tuple | set | frozenset):
            self._enter(len(value), depth)
            items = [self.convert(item, depth + 1) for item in value]
            return items if isinstance(value, list | tuple) else sorted(items, key=orjson.dumps)
        if isinstance(value, enum.Enum):
            return self.convert(value.value, depth)
        return _convert_scalar(value)

    def _enter(self, size: int, depth: int) -> None:
        self.values_seen += size
        if depth >= MAX_DEPTH:
            raise InvalidEventError(
                f"The data contains itself, or makes the event nest deeper than {MAX_DEPTH} levels. Flatten it."
            )
        if self.values_seen > MAX_VALUES:
            raise InvalidEventError(f"The data holds over {MAX_VALUES:,} values. Send a reference to it instead.")

    def _convert_mapping(self, mapping: Mapping[Any, Any], depth: int) -> dict[str, Any]:
        converted = {}
        for key, value in mapping.items():
            name = clean_text(key) if type(key) is str else self._convert_key(key, depth)
            if name in converted:
                raise InvalidEventError(f"Two keys of one dict are both written {name!r}. Rename one.")
            hidden = not self.verbatim and hides(name, value)
            converted[name] = FILTERED if hidden else self.convert(value, depth)
        return converted if self.verbatim else spell_keys(converted)

    def _convert_key(self, key: object, depth: int) -> str:
        converted = self.convert(key, depth)
        if isinstance(converted, list):
            raise InvalidEventError(f"A {type(key).__name__} cannot be a key in JSON. Use a string.")
        return converted if isinstance(converted, str) else orjson.dumps(converted).decode()


def _convert_integer(value: int) -> Any:
    # orjson refuses what does not fit 64 bits, although JSON sets no limit.
    return value if -(2**63) <= value < 2**64 else orjson.Fragment(str(Decimal(value)))


def _convert_decimal(value: Decimal) -> str | None:
    if not value.is_finite():
        return None
    return format(value, "f") if abs(value.adjusted()) < 1000 else str(value)


# By exact type, which spares most values a row of `isinstance` checks.
COMMON_SCALARS: dict[type, Callable[[Any], Any]] = {
    str: clean_text,
    bool: bool,
    int: _convert_integer,
    Decimal: _convert_decimal,
    datetime.datetime: format_instant,
    datetime.date: datetime.date.isoformat,
    UUID: str,
    type(None): lambda _: None,
}


def _convert_scalar(value: object) -> Any:
    match value:
        case int():
            return _convert_integer(int(value))
        case Decimal():
            return _convert_decimal(value)
        case datetime.datetime():
            return format_instant(value)
        case float():
            return float(value) if math.isfinite(value) else None
        case str():
            return clean_text(value[:])  # Slicing gives a plain string; a subclass's __str__ may not.
        case datetime.date():
            return value.isoformat()
        case datetime.time():
            return value.isoformat(timespec="microseconds")
        case datetime.timedelta():
            return duration_iso_string(value)
        case bytes() | bytearray() | memoryview():
            return base64.b64encode(value).decode()
        case File():
            return clean_text(value.name or "")
        case _ if isinstance(value, _TEXT_TYPES):
            return clean_text(str(value))
    raise NoJsonFormError(
        f"A value of type {type(value).__name__} has no JSON form. Give a string, a number, a list or a dict."
    )
