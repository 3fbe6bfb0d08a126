"""The wire format: the one writer and the one reader."""

import contextlib
import json
import time
from collections.abc import Callable
from datetime import UTC, datetime
from functools import lru_cache
from typing import Any

import orjson

from flu_django.conf import get_settings
from flu_django.events.event import ENTITY_CHANGE, Event
from flu_django.events.ids import new_id
from flu_django.events.message import Fault, Message, failure_depth
from flu_django.events.values import clean_text
from flu_django.exceptions import InvalidEventError

MAX_ROUTING_KEY_BYTES = 255
MAX_ID_LENGTH = 255

# Each may add keys to the `meta` of an event that is being encoded, as tracing does.
meta_contributors: list[Callable[[dict[str, Any]], None]] = []

_OPENING = b'{"meta":{'
_CORE_META = ("id", "name", "emitter", "timestamp", "kind", "status")
# The keys of `meta` that no context may set.
OWN_META = (*_CORE_META, "key", "sequence")
_TRACE_CONTEXT = ("traceparent", "tracestate")
_MAX_HEADER_LENGTH = 1024


def encode(
    name: str,
    kind: str,
    emitter: str,
    data: dict[str, Any],
    context: dict[str, Any],
    *,
    key: str | None = None,
    status: str = "new",
    error: Exception | None = None,
    written: tuple[str, int] | None = None,
) -> Message:
    """Encode an event whose `data` and `context` (further keys of `meta`) are strict JSON already.

    `error` is what kept a part of it from being built. `written` is the id, and the time in microseconds, of an event
    that was written elsewhere. Its `context` is complete.
    """
    event_id, moment = written or (new_id(), time.time_ns() // 1000)
    timestamp = _format_instant(moment)
    meta = {"id": event_id, "name": name, "emitter": emitter, "timestamp": timestamp, "kind": kind, "status": status}
    if key is not None:
        meta["key"] = key
    meta.update(context)
    for contribute in () if written else meta_contributors:
        contribute(meta)
    # orjson's result keeps the whole of its first allocation, which is several times a usual event.
    body = bytes(memoryview(orjson.dumps({"meta": meta, "data": data})))
    routing_key = f"{status}.{emitter}.{kind}.{name}"
    message = Message(event_id, routing_key, body, key, _headers(meta), failure_depth=failure_depth.get())
    message.fault = find_fault(message) or (None if error is None else Fault("unbuildable", error))
    return message


def find_fault(message: Message) -> Fault | None:
    """What rules out sending this message at all."""
    if len(message.body) > (limit := get_settings().max_event_bytes):
        return Fault(
            "oversized",
            InvalidEventError(
                f"The event takes {len(message.body):,} bytes and MAX_EVENT_BYTES allows {limit:,}. "
                "Leave the large value out, or raise the limit."
            ),
        )
    if len(message.routing_key.encode()) > MAX_ROUTING_KEY_BYTES:
        return Fault(
            "unbuildable",
            InvalidEventError(f"The routing key is over {MAX_ROUTING_KEY_BYTES} bytes. Shorten the name or emitter."),
        )
    return None


def with_sequence(body: bytes, sequence: int) -> bytes:
    """Add `meta.sequence` to a body that `encode` wrote, and leave every other byte alone."""
    return b'%b"sequence":%d,%b' % (_OPENING, sequence, body[len(_OPENING) :])


def without_data(body: bytes) -> bytes:
    """The smallest event that still says which one this was."""
    meta = parse(body)["meta"]
    return orjson.dumps({"meta": {name: meta[name] for name in _CORE_META}, "data": {}})


def with_data(body: bytes, data: dict[str, Any]) -> bytes:
    """The same event in the same place of its key's order, with other data and without its scope."""
    meta = {name: value for name, value in parse(body)["meta"].items() if name in OWN_META}
    return dump({"meta": meta, "data": data})


def _format_instant(moment: int) -> str:
    seconds, microseconds = divmod(moment, 1_000_000)
    return f"{_format_second(seconds)}.{microseconds:06}Z"


@lru_cache(maxsize=1)
def _format_second(seconds: int) -> str:
    return time.strftime("%Y-%m-%dT%H:%M:%S", time.gmtime(seconds))


def parse(body: bytes | str) -> Any:
    """A body as plain JSON, whether or not it is an event. Raises InvalidEventError."""
    try:
        return json.loads(body)  # orjson would round an integer past 64 bits.
    except (ValueError, RecursionError) as error:
        raise InvalidEventError(f"The message is not JSON: {error}") from None


def dump(document: Any) -> bytes:
    """The body for what `parse` gave, after a change."""
    return json.dumps(document, ensure_ascii=False, separators=(",", ":")).encode(errors="backslashreplace")


def headers_of(body: bytes) -> dict[str, str]:
    """The keys of `meta` that a message has as headers too. A body that is no event has none."""
    if b'"traceparent"' in body:
        with contextlib.suppress(InvalidEventError, LookupError, TypeError, AttributeError):
            return _headers(parse(body)["meta"])
    return {}


def _headers(meta: dict[str, Any]) -> dict[str, str]:
    if "traceparent" not in meta:
        return {}
    texts = {name: text for name in _TRACE_CONTEXT if isinstance(text := meta.get(name), str)}
    return {name: text for name, text in texts.items() if text.isascii() and len(text) <= _MAX_HEADER_LENGTH}


def identify(body: bytes) -> tuple[str, str, str, str | None, str | None, str | None, int | None, datetime]:
    """Of a body that `encode` wrote: id, name, emitter, key, request id, causation id, sequence and timestamp.

    It takes a fraction of the time of `decode`. Raises InvalidEventError.
    """
    try:
        meta = orjson.loads(body)["meta"]
        optional = meta.get("key"), meta.get("requestId"), meta.get("causationId"), meta.get("sequence")
        return meta["id"], meta["name"], meta["emitter"], *optional, datetime.fromisoformat(meta["timestamp"])
    except (ValueError, LookupError, TypeError, AttributeError):
        raise InvalidEventError("It is not an event of this package's.") from None


def decode(body: bytes | str) -> Event:
    """Read one of our events, or one of flu-rails. Raises InvalidEventError."""
    document = parse(body)
    if not isinstance(document, dict) or not isinstance(meta := document.get("meta"), dict):
        raise InvalidEventError("The message is not an event: it has no 'meta' object.")
    data = _optional(document, "data", dict) or {}
    kind = _required(meta, "kind")
    if kind == ENTITY_CHANGE:
        _validate_change(data)
    if len(event_id := _required(meta, "id")) > MAX_ID_LENGTH:
        raise InvalidEventError(f"The message is not an event: its 'id' is over {MAX_ID_LENGTH} characters.")
    # flu-rails has the request's id and metadata in `data` alone.
    inherited = data if kind in (ENTITY_CHANGE, "request") else {}
    key = _optional(meta, "key", str)
    return Event(
        id=event_id,
        name=_required(meta, "name"),
        emitter=_required(meta, "emitter"),
        kind=kind,
        status=_required(meta, "status"),
        timestamp=_parse_instant(_required(meta, "timestamp")),
        key=key and clean_text(key),
        sequence=_optional(meta, "sequence", int),
        request_id=_optional(meta, "requestId", str) or _optional(inherited, "requestId", str),
        request_metadata=(
            _optional(meta, "requestMetadata", dict) or _optional(inherited, "requestMetadata", dict) or {}
        ),
        causation_id=_optional(meta, "causationId", str),
        data=data,
    )


def decode_or_none(body: bytes) -> Event | None:
    with contextlib.suppress(InvalidEventError):
        return decode(body)
    return None


def _required(meta: dict[str, Any], key: str) -> str:
    if not (isinstance(value := meta.get(key), str) and value):
        _optional(meta, key, str)
        raise InvalidEventError(f"The message is not an event: its 'meta' lacks {key!r}.")
    return clean_text(value)


def _optional(section: dict[str, Any], key: str, kind: type) -> Any:
    value = section.get(key)
    if value is not None and not isinstance(value, kind):
        raise InvalidEventError(f"The message is not an event: its {key!r} is not of type {kind.__name__}.")
    return value


def _validate_change(data: dict[str, Any]) -> None:
    _optional(data, "entityName", str)
    for pair in (_optional(data, "changes", dict) or {}).values():
        if not isinstance(pair, list) or len(pair) != 2:
            raise InvalidEventError("The message is not an event: a change is not a [before, after] pair.")


def _parse_instant(text: str) -> datetime:
    try:
        instant = datetime.fromisoformat(text.replace(" UTC", "Z"))
        return instant.astimezone(UTC) if instant.tzinfo else instant.replace(tzinfo=UTC)
    except (ValueError, OverflowError):
        raise InvalidEventError("The message is not an event: its 'timestamp' is not in ISO 8601.") from None
