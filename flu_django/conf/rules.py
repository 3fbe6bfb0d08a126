"""What each key of FLU accepts. No message quotes a value: it might be a password."""

import math
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from difflib import get_close_matches
from typing import Any, NamedTuple
from urllib.parse import urlsplit

from django.views.decorators.debug import sensitive_variables

# With kombu's other transports, the bindings live in one process's memory, so a sender would drop every event.
TRANSPORTS = ("database", "amqp", "amqps", "pyamqp", "redis", "rediss", "sentinel", "filesystem", "memory")


class Problem(NamedTuple):
    id: str
    message: str
    hint: str


class Rule(NamedTuple):
    accepts: Callable[[Any], object]
    wanted: str


def split_urls(value: str | Iterable[str]) -> list[str]:
    parts = (url.strip().partition(":") for url in (value.split(";") if isinstance(value, str) else value))
    return [scheme.lower() + colon + rest for scheme, colon, rest in parts]


def suggest(word: object, choices: Iterable[str]) -> str:
    """A hint for a name that is not among the choices."""
    by_folded = {choice.casefold(): choice for choice in choices}
    for closest in get_close_matches(str(word).strip().casefold(), by_folded, n=1):
        return f"Did you mean {by_folded[closest]!r}?"
    return f"Choose from: {', '.join(by_folded.values())}."


def _is_strings(value: object) -> bool:
    return isinstance(value, list | tuple | set | frozenset) and all(isinstance(item, str) for item in value)


def _is_patterns(value: Any) -> bool:
    try:
        return _is_strings(value) and all(re.compile(pattern) for pattern in value)
    except re.error:
        return False


def _is_url(url: str) -> bool:
    try:
        parts = urlsplit(url)
        _ = parts.port  # Raises where an unescaped character of the password ends the host early.
    except ValueError:
        return False
    if parts.scheme == "filesystem":
        return url != "filesystem://"
    if parts.scheme == "database":
        return url == "database://"
    return parts.scheme in TRANSPORTS and "://" in url and "@" not in parts.path + parts.query + parts.fragment


def _is_urls(value: Any) -> bool:
    return bool(value) and (isinstance(value, str) or _is_strings(value)) and all(map(_is_url, split_urls(value)))


def _is_short_text(value: object) -> bool:
    return isinstance(value, str) and bool(value.strip()) and len(value.encode(errors="replace")) <= 255


def _is_number(value: Any) -> bool:
    return type(value) in (int, float) and math.isfinite(value)


def _one_of(*choices: str) -> Rule:
    return Rule(lambda value: value in choices, " or ".join(map(repr, choices)))


CAPTURE = _one_of("orm", "triggers", "both")
FLAG = Rule(lambda value: isinstance(value, bool), "True or False")
NAME = Rule(_is_short_text, "a string of 1 to 255 bytes")
STRINGS = Rule(_is_strings, "a list of strings")
_COUNT = Rule(lambda value: type(value) is int and value > 0, "a whole number above 0")
_LIMIT = Rule(lambda value: value is None or _COUNT.accepts(value), f"{_COUNT.wanted}, or None")
_POSITIVE = Rule(lambda value: _is_number(value) and value > 0, "a number above 0")
_SECONDS = Rule(lambda value: _is_number(value) and value >= 0, "a number of seconds")
_PATTERNS = Rule(_is_patterns, "a list of valid regular expressions")
_FUNCTION = Rule(lambda value: value is None or callable(value) or isinstance(value, str), "a function or its path")
_SECTIONS = Rule(
    lambda value: (
        isinstance(value, Mapping)
        and all(isinstance(name, str) and isinstance(options, Mapping) for name, options in value.items())
    ),
    "a dict that maps names to dicts of options",
)
_URLS = Rule(
    _is_urls,
    "'database://' for no broker, a URL such as 'amqp://guest:guest@localhost//', or a list of such URLs, with any "
    f"/ ? or # in the password percent-encoded. Its scheme is one of: {', '.join(TRANSPORTS)}",
)

_SETTINGS = {
    "APPLICATION_NAME": Rule(
        lambda value: _is_short_text(value) and value.strip(". ") and not set(value) & set("*#"),
        "a short name without * or #, such as 'shop'",
    ),
    "BROKER_URL": _URLS,
    "TEST_BROKER_URL": Rule(lambda value: value is None or _is_urls(value), f"None, or {_URLS.wanted}"),
    "BROKER_OPTIONS": Rule(
        lambda value: isinstance(value, Mapping) and "transport" not in value,
        "a dict of arguments for kombu.Connection, without 'transport', which BROKER_URL chooses",
    ),
    "ENABLED": FLAG,
    "EXCHANGE": NAME,
    "EXCHANGE_DURABLE": FLAG,
    "DELIVERY": _one_of("direct", "outbox"),
    "CAPTURE": CAPTURE,
    "TIMEOUT": _POSITIVE,
    "MAX_ATTEMPTS": _COUNT,
    "FLUSH_WAITS": FLAG,
    "MAX_PENDING_EVENTS": _LIMIT,
    "MAX_EVENT_BYTES": _COUNT,
    "MANDATORY": FLAG,
    "ON_PUBLICATION_FAILURE": _FUNCTION,
    "STORE_ABANDONED_EVENTS": FLAG,
    "MODELS": _SECTIONS,
    "EXCLUDED_FIELDS": STRINGS,
    "MASKED_NAMES": _PATTERNS,
    "CAMELIZE_KEYS": FLAG,
    "TRACK_REQUESTS": FLAG,
    "REQUEST_METADATA": _FUNCTION,
    "REJECTED_USER_AGENTS": _PATTERNS,
    "EXCLUDED_REQUEST_PARAMS": STRINGS,
    "QUEUES": _SECTIONS,
    "INBOX_DAYS": _POSITIVE,
    "TOMBSTONE_DAYS": _POSITIVE,
    "HISTORY_DAYS": Rule(
        lambda value: value is None or _SECONDS.accepts(value), "a number of days, 0 for no history, or None for ever"
    ),
    "SHUTDOWN_TIMEOUT": _POSITIVE,
    "EMBEDDED_WORKER": FLAG,
}

_QUEUE_OPTIONS = {
    "type": _one_of("quorum", "classic"),
    "ordered": FLAG,
    "concurrency": _COUNT,
    "prefetch": Rule(lambda value: type(value) is int and 0 < value < 2**16, "a whole number from 1 to 65535"),
    "max_attempts": _LIMIT,
    "retry_delay": _SECONDS,
    "max_retry_delay": _SECONDS,
    "timeout": Rule(lambda value: value is None or _POSITIVE.accepts(value), "a number of seconds above 0, or None"),
}


def apply_rules(where: str, values: Mapping[str, Any], rules: Mapping[str, Rule]) -> Iterator[Problem]:
    for key, value in values.items():
        if key not in rules:
            yield Problem("E002", f"{where} has an unknown key {key!r}.", suggest(key, rules))
        elif not rules[key].accepts(value):
            yield Problem("E003", f"{where} has a wrong value for {key!r}.", f"Give {rules[key].wanted}.")


@sensitive_variables()
def find_problems(raw: object) -> Iterator[Problem]:
    example = "FLU = {'APPLICATION_NAME': 'shop'}"
    if not isinstance(raw, Mapping):
        yield Problem("E003", "FLU is not a dict.", f"Write: {example}")
        return
    yield from apply_rules("FLU", raw, _SETTINGS)
    if "APPLICATION_NAME" not in raw and raw.get("ENABLED", True):
        yield Problem("E001", "FLU lacks the required key 'APPLICATION_NAME'.", f"Write: {example}")
    for key in ("BROKER_URL", "TEST_BROKER_URL"):
        schemes = {urlsplit(url).scheme for url in split_urls(urls)} if _is_urls(urls := raw.get(key, "")) else set()
        for scheme in sorted(schemes & {"memory", "database"}) if len(schemes) > 1 else ():
            harm = "lose events" if scheme == "memory" else "break the order of events"
            message = f"FLU[{key!r}] lists {scheme}:// with other brokers, so an outage would {harm}."
            yield Problem("E003", message, f"Take {scheme}:// out of the list.")
    if _SECTIONS.accepts(queues := raw.get("QUEUES")) and queues:
        for name, options in queues.items():
            yield from apply_rules(f"FLU['QUEUES'][{name!r}]", options, _QUEUE_OPTIONS)
