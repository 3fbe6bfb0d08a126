"""The parts that every kind of event takes from the user's code."""

from collections.abc import Callable, Mapping
from typing import Any, TypeVar

from flu_django.capture.build.options import Emitter, MetadataFunction, emitter_of
from flu_django.conf import get_settings, resolve
from flu_django.db.guard import call_guarded
from flu_django.events import wire
from flu_django.events.message import Message
from flu_django.events.names import segment
from flu_django.events.scopes import active_scope
from flu_django.events.values import clean_text, to_json
from flu_django.exceptions import InvalidEventError

Result = TypeVar("Result")


class Draft:
    """An event in the making. A part that fails is left out, and the event is abandoned after its commit."""

    __slots__ = ("context", "emitter", "error", "user_metadata", "vetoed", "written")

    def __init__(self) -> None:
        self.error: Exception | None = None
        self.vetoed = False
        # The id and the time in microseconds, if the event was written elsewhere.
        self.written: tuple[str, int] | None = None
        self.emitter = segment(get_settings().application_name)
        self.user_metadata: dict[str, Any] = {}
        self.context: dict[str, Any] = {}
        if scope := active_scope.get():
            self.context["requestId"] = clean_text(scope.request_id)
            if scope.late_metadata or scope.given_metadata:
                metadata = self.attempt(lambda: to_json(scope.collect_metadata()))
                if metadata is None:
                    metadata = self.attempt(to_json, scope.given_metadata)
                if metadata:
                    self.context["requestMetadata"] = metadata
            if scope.causation_id:
                self.context["causationId"] = scope.causation_id

    def attempt(self, function: Callable[..., Result], *args: Any) -> Result | None:
        try:
            return function(*args)
        except Exception as error:
            self.error = self.error or error
            return None

    def ask_metadata(self, function: MetadataFunction | None, subject: object) -> None:
        if function:
            self.user_metadata = (
                self.attempt(lambda: to_json(as_metadata(call_guarded(resolve(function), subject)))) or {}
            )

    def ask_emitter(self, emitter: Emitter, subject: object) -> None:
        if emitter:
            self.emitter = self.attempt(_name_emitter, emitter, subject) or self.emitter

    def encode(
        self,
        name: str,
        kind: str,
        data: dict[str, Any],
        key: str | None,
        status: str = "new",
        failure: Exception | None = None,
    ) -> Message:
        """`failure` is what kept a part of `data` from being built."""
        error = self.error or failure
        return wire.encode(
            name, kind, self.emitter, data, self.context, key=key, status=status, error=error, written=self.written
        )


def as_metadata(value: object) -> Mapping[str, Any]:
    if value is not None and not isinstance(value, Mapping):
        raise InvalidEventError(f"A metadata function must return a dict, not a {type(value).__name__}.")
    return value or {}


def _name_emitter(emitter: Emitter, subject: object) -> str:
    given = emitter_of(emitter)
    name = call_guarded(given, subject) if callable(given) else given
    name = "" if name is None else segment(clean_text(str(name)))
    if set(name) & set("*#") or len(name.encode()) > wire.MAX_ROUTING_KEY_BYTES // 2:
        raise InvalidEventError(f"An emitter has no * or #, and at most {wire.MAX_ROUTING_KEY_BYTES // 2} bytes.")
    return name
