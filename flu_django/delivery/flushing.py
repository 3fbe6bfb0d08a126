"""Scopes, and the waits for the broker that end them."""

import time
from collections.abc import Callable, Mapping
from contextvars import Token
from typing import Any, Self

from asgiref.sync import sync_to_async

from flu_django import signals
from flu_django.conf import get_settings
from flu_django.delivery.direct import process
from flu_django.events.blocks import Block
from flu_django.events.ids import new_id
from flu_django.events.scopes import Scope, Tally, active_scope
from flu_django.exceptions import InvalidEventError


def flush(timeout: float | None = None) -> int:
    """Wait until the committed events of this scope, else of this thread, are confirmed or abandoned.

    Waits through an outage too, at most `timeout` seconds (default: TIMEOUT). Returns how many events still wait.
    It also waits until the history has them, unless that is in trouble.
    """
    started, timeout = time.monotonic(), get_settings().timeout if timeout is None else timeout
    waiting = sender.flush(process.scope_tally(), timeout) if (sender := process.running_sender()) else 0
    signals.notify(signals.flushed, timeout=started + timeout - time.monotonic())
    return waiting


async def aflush(timeout: float | None = None) -> int:
    """The async twin of `flush`."""
    # Outside a scope the events are those of the thread that runs this task's synchronous code.
    return await sync_to_async(flush, thread_sensitive=process.scope_tally() is None)(timeout)


def open_scope(
    metadata: Mapping[str, Any] | None = None,
    request_id: str | None = None,
    *,
    causation_id: str | None = None,
    late_metadata: Callable[[], Mapping[str, Any]] | None = None,
) -> Scope:
    """A scope inside the current one, if any. The caller activates it and, if it is outermost, ends it."""
    if (outer := active_scope.get()) is None:
        return Scope(request_id or new_id(), dict(metadata or {}), late_metadata, causation_id)
    return Scope(
        outer.request_id,
        {**outer.given_metadata, **(metadata or {})},
        late_metadata or outer.late_metadata,
        causation_id or outer.causation_id,
        process.scope_tally() or Tally(),
    )


def end_scope(tally: Tally) -> None:
    tally.closed = True
    if tally.awaited and not tally.is_inherited and (sender := process.running_sender()):
        sender.await_confirms(tally)


class scope(Block[Scope]):
    """One unit of work. Its events share a request id and carry `metadata`; its end waits for their confirms."""

    def __init__(self, metadata: Mapping[str, Any] | None = None, *, request_id: str | None = None) -> None:
        if metadata is not None and not isinstance(metadata, Mapping):
            raise InvalidEventError(
                f"A scope's metadata is a dict, not a {type(metadata).__name__}. As a decorator, write @scope()."
            )
        self._metadata = metadata
        self._request_id = None if request_id is None else str(request_id)
        self._entered: list[tuple[Token[Scope | None], Scope | None]] = []

    def fresh(self) -> Self:
        return type(self)(self._metadata, request_id=self._request_id)

    def __enter__(self) -> Scope:
        outermost = process.scope_tally() is None
        opened = open_scope(self._metadata, self._request_id)
        self._entered.append((active_scope.set(opened), opened if outermost else None))
        return opened

    def __exit__(self, *exc_info: object) -> None:
        if tally := self._leave():
            end_scope(tally)

    async def __aexit__(self, *exc_info: object) -> None:
        if (tally := self._leave()) and tally.awaited:
            await sync_to_async(end_scope, thread_sensitive=False)(tally)

    def _leave(self) -> Tally | None:
        token, outermost = self._entered.pop()
        active_scope.reset(token)
        if outermost is None:
            return None
        outermost.tally.closed = True
        return outermost.tally
