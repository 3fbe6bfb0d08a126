"""The unit of work that the running code belongs to."""

import logging
import os
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any

logger = logging.getLogger("flu_django")


@dataclass(slots=True, eq=False)
class Tally:
    """Counts committed events that are neither confirmed nor abandoned yet. The sender keeps it, under its lock."""

    unsettled: int = 0
    # Those among them that a commit or a scope's end waits for: not refused, and not being abandoned.
    awaited: int = 0
    # The scope has ended. An asyncio task that it started may still carry it.
    closed: bool = False
    # When the broker last confirmed or refused one of them, on the monotonic clock.
    answered_at: float = 0.0
    pid: int = field(default_factory=os.getpid)

    @property
    def is_inherited(self) -> bool:
        """From before a fork. The parent delivers what it counts, and the child may never reach the scope's end."""
        return self.pid != os.getpid()


@dataclass(slots=True, eq=False)
class Scope:
    request_id: str
    given_metadata: Mapping[str, Any] = field(default_factory=dict, repr=False)
    # Asked anew for each write, so that it sees a user that the view has authenticated since.
    late_metadata: Callable[[], Mapping[str, Any]] | None = None
    causation_id: str | None = None
    tally: Tally = field(default_factory=Tally)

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


@contextmanager
def activated(scope: Scope | None) -> Iterator[None]:
    token = active_scope.set(scope)
    try:
        yield
    finally:
        active_scope.reset(token)
