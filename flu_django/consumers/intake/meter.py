"""How far behind a queue is, as one worker sees it. It publishes that with its heartbeat."""

import time
from typing import Any, NamedTuple

from flu_django.broker.protocol import ConsumerLink
from flu_django.consumers.intake.prefetch import Prefetch
from flu_django.consumers.worker.unacked import Taken
from flu_django.events import wire
from flu_django.workers.registry import DEAD_AFTER_SECONDS

# How often the broker is asked for a queue's depth: while something happens there, and while nothing does.
_REFRESH_SECONDS, _IDLE_REFRESH_SECONDS = 1.0, 5.0


class _Reading(NamedTuple):
    ready: int
    held: int
    # The timestamp of the oldest event that waits, if that is known.
    since: float | None
    has_peeked: bool
    taken_at: float


class LagMeter:
    """One worker's figures for one queue. The intake refreshes them, and the heartbeat reads them."""

    def __init__(self, prefetch: Prefetch) -> None:
        self._prefetch = prefetch
        self._reading: _Reading | None = None

    def seconds_left(self, *, is_active: bool = False) -> float:
        """Until the next refresh."""
        if (reading := self._reading) is None:
            return 0.0
        is_active = is_active or bool(reading.ready or reading.held)
        interval = _REFRESH_SECONDS if is_active else _IDLE_REFRESH_SECONDS
        return max(0.0, reading.taken_at + interval - time.monotonic())

    def refresh(self, link: ConsumerLink, taken: Taken, *, may_peek: bool) -> None:
        """A worker that gets no events gives no age, unless the queue is paused and it can look at the first."""
        with link.guarded():
            ready = link.depth()
        before, since, has_peeked = self._reading, taken.front, False
        if not (taken.held or ready):
            since = None
        elif may_peek and self._prefetch.is_agreed and not link.consuming:
            # Each look counts as a delivery. The first event stays the first unless somebody removes events.
            if before and before.has_peeked and ready >= before.ready:
                since, has_peeked = before.since, True
            elif (body := self._prefetch.peek(link)) is not None:
                since, has_peeked = _timestamp(body), True
        self._reading = _Reading(ready, taken.held, since, has_peeked, time.monotonic())

    def forget(self) -> None:
        self._reading = None

    def report(self) -> dict[str, Any] | None:
        reading, now = self._reading, time.monotonic()
        if reading is None or now - reading.taken_at >= DEAD_AFTER_SECONDS:
            return None
        return {
            "ready": reading.ready,
            "held": reading.held,
            "age": None if reading.since is None else max(0.0, time.time() - reading.since),
            "staleness": now - reading.taken_at,
        }


def _timestamp(body: bytes) -> float | None:
    return event.timestamp.timestamp() if (event := wire.decode_or_none(body)) else None
