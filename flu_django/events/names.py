"""How names are spelled on the wire, and which of them hide their values."""

import re
from collections import Counter
from functools import lru_cache
from typing import TypeVar

from flu_django import conf

Value = TypeVar("Value")

FILTERED = "[FILTERED]"

# Matched against a name's snake-case form, so that one pattern covers apiKey, api_key and API-KEY.
_SECRET_NAMES = re.compile(
    r"""
    pass_?(word|wd|phrase)
    | secret(?!ar)
    | token_?\d*$ | (access|refresh|auth|api)_?tokens$
    | (api|private|access|signing|encryption|session)_?keys?(?![a-z])
    | (authorization|credentials?|card_?number)$
    | ^sessionid$
    | (^|_)(pwd|otp|cvv|cvc|ssn)\d*$
    """,
    re.VERBOSE,
)


def snake_case(name: str) -> str:
    words = re.sub(r"(?<=[a-z\d])(?=[A-Z])|(?<=[A-Z])(?=[A-Z][a-z])", "_", name)
    return re.sub(r"\W+", "_", words).strip("_").lower()


def camelize(name: str) -> str:
    """Raises the first letter of each later word, and changes no other letter."""
    return name[:1] + re.sub(r"_+(.?)", lambda start: start[1].upper(), name[1:])


def formerly_camelized(name: str) -> str:
    """As the first release spelled it, in events that may still wait in a queue."""
    return name[:1].lower() + re.sub(r"_([A-Za-z\d]*)", lambda word: word[1].capitalize(), name[1:])


def spell_keys(mapping: dict[str, Value]) -> dict[str, Value]:
    """With the user's keys as they go on the wire. Keys that would become one stay as they are written."""
    if not conf.get_settings().camelize_keys:
        return mapping
    spellings = list(map(camelize, mapping))
    if len(set(spellings)) < len(spellings):
        uses = Counter(spellings)
        spellings = [new if uses[new] == 1 else name for name, new in zip(mapping, spellings, strict=True)]
    return dict(zip(spellings, mapping.values(), strict=True))


def is_masked(name: str) -> bool:
    # Long names come from outside, as parameters do, and must not fill the cache.
    return _is_masked(name) if len(name) <= 100 else _is_masked.__wrapped__(name)


@lru_cache(maxsize=4096)
def _is_masked(name: str) -> bool:
    snake = snake_case(name)
    return bool(_SECRET_NAMES.search(snake)) or any(
        re.search(pattern, spelling, re.IGNORECASE)
        for pattern in conf.get_settings().masked_names
        for spelling in (name, snake)
    )


def segment(name: str) -> str:
    """A generated name as one segment of a routing key."""
    return name.replace(".", "").strip()


conf.on_change(_is_masked.cache_clear)
