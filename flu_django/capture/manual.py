"""Events that the application publishes itself."""

from collections.abc import Mapping
from typing import Any

from asgiref.sync import sync_to_async
from django.db import DEFAULT_DB_ALIAS, connections
from django.db.models import Model
from django.utils.asyncio import async_unsafe

from flu_django.capture.build.columns import key_of
from flu_django.capture.build.draft import Draft
from flu_django.capture.muting import is_muted
from flu_django.conf import get_settings
from flu_django.db.sessions import not_for_children
from flu_django.delivery.pending import enqueue
from flu_django.events import wire
from flu_django.events.event import Event
from flu_django.events.message import Message
from flu_django.events.values import AROUND_DATA, clean_text, to_json
from flu_django.exceptions import InvalidEventError


def publish(
    name: str,
    data: Mapping[str, Any],
    *,
    kind: str = "manual",
    key: str | Model | None = None,
    emitter: str | None = None,
    using: str | None = None,
) -> Event:
    """Publish an event when the transaction on database `using` commits, in order with the model events."""
    name, kind = checked_segment("name", name), checked_segment("kind", kind)
    if not isinstance(data, Mapping):
        raise InvalidEventError(f"An event's data is a dict, not a {type(data).__name__}. Write {{'value': ...}}.")
    if using is not None and using not in connections:
        raise InvalidEventError(f"There is no database {using!r}. Choose from: {', '.join(connections)}.")
    draft = Draft()
    draft.emitter = (draft.emitter or "disabled") if emitter is None else checked_segment("emitter", emitter)
    message = draft.encode(name, kind, to_json(data, AROUND_DATA), _key(key))
    if len(message.routing_key.encode()) > wire.MAX_ROUTING_KEY_BYTES:
        raise InvalidEventError(f"The routing key is over {wire.MAX_ROUTING_KEY_BYTES} bytes. Shorten the name.")
    event = wire.decode(message.body)
    if get_settings().enabled and not is_muted():
        _store(using or DEFAULT_DB_ALIAS, message)
    return event


@async_unsafe("flu.publish() writes to the database, so a coroutine must call `await flu.apublish(...)` instead.")
def _store(using: str, message: Message) -> None:
    with not_for_children(connections[using]):
        enqueue(connections[using], [message])


async def apublish(
    name: str,
    data: Mapping[str, Any],
    *,
    kind: str = "manual",
    key: str | Model | None = None,
    emitter: str | None = None,
    using: str | None = None,
) -> Event:
    """The async twin of `publish`."""
    return await sync_to_async(publish)(name, data, kind=kind, key=key, emitter=emitter, using=using)


def checked_segment(what: str, text: object) -> str:
    if not isinstance(text, str) or not text.strip():
        raise InvalidEventError(f"An event's {what} is a string that is not empty.")
    if set(text) & set(".*#"):
        raise InvalidEventError(
            f"An event's {what} is one segment of its routing key, so {text[:80]!r} cannot hold . * or #. Use spaces."
        )
    return clean_text(text.strip())


def _key(key: object) -> str | None:
    if isinstance(key, Model):
        return key_of(key)
    if key is not None and not isinstance(key, str):
        raise InvalidEventError(f"An event's key is a string or a model instance, not a {type(key).__name__}.")
    return clean_text(key[:]) if key else None
