"""How names are spelled on the wire, and which of them hide their values."""

import re
from collections import Counter
from collections.abc import Callable
from functools import lru_cache
from typing import Any, TypeVar

from flu_django import conf

Value = TypeVar("Value")

FILTERED = "[FILTERED]"

# Matched against a name's snake-case form, so that one pattern covers apiKey, api_key and API-KEY.
_SECRET_NAMES = re.compile(
    r"""
    pass_?(word|wd|phrase|code)
    | secret(?!ar)
    | token_?\d*$ | (access|refresh|auth|api)_?tokens$
    | (api|private|access|signing|encryption|session)_?keys?(?![a-z])
    | (authorization|credentials?|card_?number)$
    | (^|_)(session_?id|cookies?)$
    | (^|_)(pwd|pin|[th]?otp|jwt|cvv|cvc|ssn)(_(code|number|hash))?_?\d*$
    | (^|_)(recovery|backup|verification|security|reset|one_time|two_factor|mfa|2_?fa)_?codes?_?\d*$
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
    return any(_judge(name))


def looks_secret(name: str) -> bool:
    """By the built-in names alone."""
    return _judge(name)[0]


def is_listed(name: str) -> bool:
    """By FLU["MASKED_NAMES"] alone."""
    return _judge(name)[1]


def hides(name: str, value: object) -> bool:
    """Whether this value of a key is masked. A boolean holds no secret, whatever its name."""
    return value is not None and (is_listed(name) if type(value) is bool else is_masked(name))


def mask_keys(value: Any, is_hidden: Callable[[str, Any], bool] = hides, text: Callable[[str], str] = str) -> Any:
    """A copy of parsed JSON without the values of hidden keys, at any depth. Other strings go through `text`."""
    if isinstance(value, dict):
        return {
            key: FILTERED if is_hidden(key, item) else mask_keys(item, is_hidden, text) for key, item in value.items()
        }
    if isinstance(value, list):
        return [mask_keys(item, is_hidden, text) for item in value]
    return text(value) if isinstance(value, str) else value


def _judge(name: str) -> tuple[bool, bool]:
    # Long names come from outside, as parameters do, and must not fill the cache.
    return _judge_short(name) if len(name) <= 100 else _judge_short.__wrapped__(name)


@lru_cache(maxsize=4096)
def _judge_short(name: str) -> tuple[bool, bool]:
    snake, patterns = snake_case(name), conf.get_settings().masked_names
    listed = any(re.search(pattern, spelling, re.IGNORECASE) for pattern in patterns for spelling in (name, snake))
    return bool(_SECRET_NAMES.search(snake)), listed


def segment(name: str) -> str:
    """A generated name as one segment of a routing key."""
    return name.replace(".", "").strip()


conf.on_change(_judge_short.cache_clear)
