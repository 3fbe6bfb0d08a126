"""Whether a replica's field can take a source's values. It foretells what `replicas.values` does with them."""

import math
from collections.abc import Iterator
from typing import NamedTuple

from flu_django.capture.meta import AnyField
from flu_django.contract.limits import BITS, DECIMAL_PLACES, LENGTH, SIGNED, WHOLE_DIGITS, Limits, amount, exceeded
from flu_django.contract.promises import Value, one_of, read_value
from flu_django.contract.values import value_schema

_INSTANTS = {"date", "date-time"}
_SCALARS = {*_INSTANTS, "string", "integer", "decimal", "number", "boolean", "uuid", "time", "duration", "base64"}

# By the replica's type: the other types that it takes, and those of which it takes some values.
_TAKES = {
    "string": _SCALARS,
    "integer": {"decimal", "boolean"},
    "decimal": {"integer"},
    "number": {"integer", "decimal", "boolean"},
    "date": _INSTANTS,
    "date-time": _INSTANTS,
}
_MAY_TAKE = {"decimal": {"number"}, "boolean": {"integer"}}

_TEXT_LENGTHS = {"boolean": 5, "date": 10, "time": 15, "date-time": 27, "uuid": 36}
_WAYS_OUT = {LENGTH: "Raise max_length", WHOLE_DIGITS: "Raise max_digits", BITS: "Use a wider integer field"}


class Problem(NamedTuple):
    sentence: str
    # False for what may work all the same.
    is_error: bool = True


def misfits(where: str, sent: Value, field: AnyField) -> Iterator[Problem]:
    held = read_value(value_schema(field))
    if sent.nullable and not held.nullable and held.types != {"JSON"}:
        yield Problem(f"{where}: the source's value may be null. Add null=True.")
    yield from _compare(where, sent, held)


def _compare(where: str, sent: Value, held: Value) -> Iterator[Problem]:
    (kind,) = held.types
    others = set() if kind == "JSON" else set(sent.types) - {kind} - _TAKES.get(kind, set())
    if refused := [each for each in others if not _may_take(kind, each)]:
        yield Problem(
            f"{where}: the source sends {one_of(refused)}, which a field for {kind} cannot take. Use the source's type."
        )
    elif kind == "integer" and sent.limits.get(DECIMAL_PLACES):
        yield Problem(f"{where}: the source's value may have a fraction. Use a DecimalField.")
    else:
        if others:
            sentence = f"the source sends {one_of(others)}, which a field for {kind} may not always take"
            yield Problem(f"{where}: {sentence}. To be sure, use the source's type.", is_error=False)
        yield from _compare_limits(where, sent, held)
        if "[]" in sent.parts and "[]" in held.parts:
            yield from _compare(f"{where}[]", sent.parts["[]"], held.parts["[]"])


def _may_take(kind: str, sent: str) -> bool:
    is_unknown = sent == "JSON" or sent.startswith("custom ") or kind.startswith("custom ")
    return is_unknown or (sent == "string" and kind in _SCALARS) or sent in _MAY_TAKE.get(kind, ())


def _compare_limits(where: str, sent: Value, held: Value) -> Iterator[Problem]:
    needed, room = _needed(sent), dict(held.limits)
    if BITS in room and "decimal" in sent.types:
        room[WHOLE_DIGITS] = _digits(room[BITS]) - 1  # Only some numbers of the full length fit.
    for limit in exceeded(room, needed):
        if limit == SIGNED:
            yield Problem(
                f"{where}: the source's value may be negative. If it ever is, use a field with a sign.", False
            )
            continue
        sentence = f"{where}: the source's value may have {amount(needed, limit)}, and the field holds {room[limit]}"
        if limit == DECIMAL_PLACES:
            yield Problem(f"{sentence}, so it would be rounded. Raise decimal_places.", is_error=False)
        elif needed[limit] == math.inf and limit == LENGTH:
            yield Problem(f"{sentence}. Use a TextField.")
        else:
            yield Problem(f"{sentence}. {_WAYS_OUT[BITS if BITS in room else limit]}.")


def _needed(sent: Value) -> Limits:
    """The value's limits, also as a field of another type would measure them."""
    needed = dict(sent.limits)
    lengths = [needed.get(LENGTH, 0), *(_TEXT_LENGTHS.get(kind, 0) for kind in sent.types)]
    if WHOLE_DIGITS in needed:
        places = needed.get(DECIMAL_PLACES, 0)
        lengths.append(len("-") + max(needed[WHOLE_DIGITS], 1) + (len(".") + places if places else 0))
    if BITS in needed:
        needed[WHOLE_DIGITS] = max(needed.get(WHOLE_DIGITS, 0), _digits(needed[BITS]))
        lengths.append(needed.get(SIGNED, 0) + _digits(needed[BITS]))
    return needed | {LENGTH: max(lengths)}


def _digits(bits: float) -> float:
    """Of the highest integer."""
    return {16: 5, 32: 10}.get(int(min(bits, 64)), 19)
