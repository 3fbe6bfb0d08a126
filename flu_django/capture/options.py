"""The options of `track`, as given in code or in FLU["MODELS"]."""

from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from flu_django.capture.draft import Emitter
from flu_django.conf.rules import FLAG, STRINGS, Problem, Rule, apply_rules

ACTIONS = ("create", "update", "destroy")

MetadataFunction = Callable[[Any], Mapping[str, Any] | None]


@dataclass(frozen=True)
class TrackOptions:
    entity: str | None = None
    fields: Collection[str] | None = None
    exclude: Collection[str] = ()
    mask: Collection[str] = ()
    when: Callable[[Any, str], object] | None = None
    metadata: MetadataFunction | Mapping[str, MetadataFunction] | None = None
    emitter: Emitter = None
    snapshot: bool = False

    @property
    def needs_instance(self) -> bool:
        return bool(self.when or self.metadata or callable(self.emitter))

    def metadata_for(self, action: str) -> MetadataFunction | None:
        return self.metadata.get(action) if isinstance(self.metadata, Mapping) else self.metadata


def _is_segment(value: object) -> bool:
    return isinstance(value, str) and 0 < len(value.strip(". ").encode()) <= 100 and not set(value) & set("*#")


def _is_metadata(value: object) -> bool:
    if isinstance(value, Mapping):
        return all(action in ACTIONS and callable(function) for action, function in value.items())
    return value is None or callable(value)


EMITTER = Rule(lambda value: value is None or callable(value) or _is_segment(value), "a short name, or a function")
FUNCTION = Rule(lambda value: value is None or callable(value), "a function")

_RULES = {
    "entity": Rule(lambda value: value is None or _is_segment(value), "a short name without * or #"),
    "fields": Rule(lambda value: value is None or STRINGS.accepts(value), STRINGS.wanted),
    "exclude": STRINGS,
    "mask": STRINGS,
    "when": FUNCTION,
    "metadata": Rule(_is_metadata, f"a function, or a dict of functions by action: {', '.join(ACTIONS)}"),
    "emitter": EMITTER,
    "snapshot": FLAG,
}


def find_problems(where: str, options: Mapping[str, Any]) -> Iterator[Problem]:
    return apply_rules(where, options, _RULES)
