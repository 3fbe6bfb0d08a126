"""The options of `track`, as given in code or in FLU["MODELS"]."""

from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass
from functools import cache, cached_property
from typing import Any

from flu_django.conf import get_settings, resolve
from flu_django.conf.rules import CAPTURE, FLAG, STRINGS, Problem, Rule, apply_rules
from flu_django.events.event import ACTIONS
from flu_django.events.names import segment

# A string is a function's dotted path.
Predicate = Callable[[Any, str], object] | str
MetadataFunction = Callable[[Any], Mapping[str, Any] | None] | str
Emitter = Callable[[Any], str | None] | str | None


@dataclass(frozen=True)
class TrackOptions:
    entity: str | None = None
    fields: Collection[str] | None = None
    exclude: Collection[str] = ()
    mask: Collection[str] = ()
    unmask: Collection[str] = ()
    when: Predicate | None = None
    metadata: MetadataFunction | Mapping[str, MetadataFunction] | None = None
    emitter: Emitter = None
    snapshot: bool = False
    inherit: bool = True
    capture: str | None = None

    @cached_property
    def needs_instance(self) -> bool:
        return bool(self.when or self.metadata or callable(emitter_of(self.emitter)))

    def metadata_for(self, action: str) -> MetadataFunction | None:
        return self.metadata.get(action) if isinstance(self.metadata, Mapping) else self.metadata


def emitter_of(given: Emitter) -> Emitter:
    """The function, if the option is one or its path. Any other string is a name, which may have dots too."""
    return _function_at(given) or given if isinstance(given, str) and is_path(given) else given


def fixed_emitter(given: Emitter) -> str | None:
    """The name that every event carries, or None if a function chooses it for each."""
    emitter = emitter_of(given)
    return None if callable(emitter) else segment(emitter or get_settings().application_name)


@cache
def _function_at(path: str) -> Callable[[Any], Any] | None:
    try:
        return found if callable(found := resolve(path)) else None
    except ImportError:
        return None


def is_path(value: object) -> bool:
    return isinstance(value, str) and "." in value and all(part.isidentifier() for part in value.split("."))


def _is_function(value: object) -> bool:
    return callable(value) or is_path(value)


def _is_segment(value: object) -> bool:
    return isinstance(value, str) and 0 < len(value.strip(". ").encode()) <= 100 and not set(value) & set("*#")


def _is_metadata(value: object) -> bool:
    if isinstance(value, Mapping):
        return all(action in ACTIONS and _is_function(function) for action, function in value.items())
    return value is None or _is_function(value)


FUNCTION = Rule(lambda value: value is None or _is_function(value), "a function or its dotted path")
EMITTER = Rule(lambda value: FUNCTION.accepts(value) or _is_segment(value), f"a short name, or {FUNCTION.wanted}")

_RULES = {
    "entity": Rule(lambda value: value is None or _is_segment(value), "a short name without * or #"),
    "fields": Rule(lambda value: value is None or STRINGS.accepts(value), STRINGS.wanted),
    "exclude": STRINGS,
    "mask": STRINGS,
    "unmask": STRINGS,
    "when": FUNCTION,
    "metadata": Rule(_is_metadata, f"{FUNCTION.wanted}, or a dict of them by action: {', '.join(ACTIONS)}"),
    "emitter": EMITTER,
    "snapshot": FLAG,
    "inherit": FLAG,
    "capture": Rule(lambda value: value is None or CAPTURE.accepts(value), CAPTURE.wanted),
}


def find_problems(where: str, options: Mapping[str, Any]) -> Iterator[Problem]:
    return apply_rules(where, options, _RULES)
