"""The unit of work that the running code belongs to."""

import itertools
import logging
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any

logger = logging.getLogger("flu_django")

_numbers = itertools.count(1)


@dataclass(slots=True, eq=False)
class Work:
    """What an outermost scope shares with those inside it, so that its events can be flushed together."""

    number: int = field(default_factory=_numbers.__next__)
    # Those on which it has made events.
    databases: set[str] = field(default_factory=set)
    # The scope has ended. An asyncio task that it started may still carry it.
    is_over: bool = False


@dataclass(slots=True, eq=False)
class Scope:
    request_id: str
    given_metadata: Mapping[str, Any] = field(default_factory=dict, repr=False)
    # Asked anew for each write, so that it sees a user that the view has authenticated since.
    late_metadata: Callable[[], Mapping[str, Any]] | None = None
    causation_id: str | None = None
    work: Work = field(default_factory=Work)

    @property
    def metadata(self) -> dict[str, Any]:
        try:
            return self.collect_metadata()
        except Exception as error:
            logger.warning("REQUEST_METADATA raised %s; going on without it.", type(error).__name__)
            return dict(self.given_metadata)

    def collect_metadata(self) -> dict[str, Any]:
        return {**self.late_metadata(), **self.given_metadata} if self.late_metadata else dict(self.given_metadata)


active_scope: ContextVar[Scope | None] = ContextVar("flu_scope", default=None)


def current_scope() -> Scope | None:
    """The scope that the caller runs in, with its `request_id` and `metadata`."""
    return active_scope.get()


def open_work() -> Work | None:
    """That of the scope whose end will flush the caller's events, if there is one."""
    scope = active_scope.get()
    return scope.work if scope and not scope.work.is_over else None


@contextmanager
def activated(scope: Scope | None) -> Iterator[None]:
    token = active_scope.set(scope)
    try:
        yield
    finally:
        active_scope.reset(token)
