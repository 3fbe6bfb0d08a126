"""Scopes, and the flush that ends them."""

from collections.abc import Callable, Mapping
from contextvars import Token
from typing import Any, Self

from asgiref.sync import sync_to_async

from flu_django.conf import get_settings
from flu_django.delivery import origins, process
from flu_django.events.blocks import Block
from flu_django.events.ids import new_id
from flu_django.events.scopes import Scope, Work, active_scope, open_work
from flu_django.exceptions import InvalidEventError


def flush(timeout: float | None = None) -> int:
    """Wait until the committed events of this scope, else of this thread, are confirmed or abandoned.

    Waits through an outage too, at most `timeout` seconds (default: TIMEOUT). Returns how many events still wait.
    It also waits until the history has them, unless that is in trouble.
    """
    return _await_events(open_work(), get_settings().timeout if timeout is None else timeout)


async def aflush(timeout: float | None = None) -> int:
    """The async twin of `flush`."""
    return await sync_to_async(flush)(timeout)


def _await_events(work: Work | None, timeout: float) -> int:
    if not (work or origins.this_writer()).databases:
        return 0
    from flu_django.delivery.waiting import await_events  # It needs the models, and this is imported as apps load.

    return await_events(work, timeout)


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
        open_work() or Work(),
    )


def end_scope(work: Work) -> None:
    """The flush at the end of a request, a task, a handler's call or a scope. Its commits have woken the sender."""
    work.is_over, settings = True, get_settings()
    if settings.flush_waits and work.databases:
        senders = process.running_senders(work.databases)
        if not any(each.sender.outage for each in senders):
            _await_events(work, settings.timeout)
        for each in senders:
            each.pause()
    else:
        process.sweep()


class scope(Block[Scope]):
    """One unit of work. Its events share a request id and carry `metadata`; its end flushes them."""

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
        outermost = open_work() is None
        opened = open_scope(self._metadata, self._request_id)
        self._entered.append((active_scope.set(opened), opened if outermost else None))
        return opened

    def __exit__(self, *exc_info: object) -> None:
        if work := self._leave():
            end_scope(work)

    async def __aexit__(self, *exc_info: object) -> None:
        if (work := self._leave()) and work.databases:
            await sync_to_async(end_scope)(work)

    def _leave(self) -> Work | None:
        token, outermost = self._entered.pop()
        active_scope.reset(token)
        if outermost is None:
            return None
        outermost.work.is_over = True
        return outermost.work
