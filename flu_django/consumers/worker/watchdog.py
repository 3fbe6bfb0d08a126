"""Notices the handlers that run for too long, and ends those that have a `timeout`."""

import logging
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any
from weakref import WeakKeyDictionary

from flu_django.consumers.handlers.calls import Call, OverrunError
from flu_django.consumers.worker.runs import Run
from flu_django.consumers.worker.schedule import Schedule
from flu_django.exceptions import FluError

logger = logging.getLogger("flu_django")

# A call that has no timeout is reported after this long.
SLOW_SECONDS = 60.0
# An interrupted call has this long to return.
GRACE_SECONDS = 5.0


class StuckError(FluError):
    """A handler's thread cannot be stopped, so its process must end."""


class Watchdog:
    """It uses no database, since that may be what a handler hangs on."""

    def __init__(self, schedules: Sequence[Schedule], on_stuck: Callable[[StuckError], None]) -> None:
        self._schedules = schedules
        self._on_stuck = on_stuck
        # When each call was logged, on the monotonic clock.
        self._noticed: WeakKeyDictionary[Call, float] = WeakKeyDictionary()

    def look(self) -> None:
        now = time.monotonic()
        for schedule, run, call in self._calls():
            if (noticed_at := self._noticed.get(call)) is None:
                if now >= call.deadline:
                    self._noticed[call] = now
                    self._interrupt(call)
                elif _is_slow(call, now):
                    self._noticed[call] = now
                    self._log_slow(call)
            elif call.overrun and now >= noticed_at + GRACE_SECONDS and call.give_up():
                error = StuckError(
                    f"{call.subscription.id} has not returned {GRACE_SECONDS:g} s after its timeout, and Python cannot "
                    "stop a thread, so this worker ends. Give the call that it waits in a timeout of its own."
                )
                self._on_stuck(error)  # First, so that the retry cannot start here.
                schedule.give_up(run)

    def report(self) -> list[dict[str, Any]]:
        """The slow calls, for the heartbeat."""
        now = time.monotonic()
        return [
            {
                "queue": call.subscription.queue,
                "handler": call.subscription.id,
                "event_id": call.events[0].id,
                "seconds": now - call.started_at,
            }
            for _, _, call in self._calls()
            if _is_slow(call, now)
        ]

    def _calls(self) -> Iterator[tuple[Schedule, Run, Call]]:
        for schedule in self._schedules:
            for run in list(schedule.runs):
                if call := run.call:
                    yield schedule, run, call

    def _interrupt(self, call: Call) -> None:
        stack, summary = call.stack(), f"The call ran past its timeout of {call.timeout:g} s."
        call.interrupt(OverrunError(f"{summary} It was at:\n{stack}OverrunError: {summary}"))
        logger.error(
            "%s ran past its timeout of %g s on event %r, and is interrupted. It was at:\n%s",
            call.subscription.id,
            call.timeout,
            call.events[0].id,
            stack.rstrip(),
            extra=_extra(call),
        )

    def _log_slow(self, call: Call) -> None:
        logger.warning(
            "%s has been at event %r for over %g s. The queue's `timeout` would end such a call. It is at:\n%s",
            call.subscription.id,
            call.events[0].id,
            SLOW_SECONDS,
            call.stack().rstrip(),
            extra=_extra(call),
        )


def _is_slow(call: Call, now: float) -> bool:
    """Also one that has a timeout, while it waits for the inbox and its clock has not started."""
    return call.deadline == float("inf") and not call.overrun and now - call.started_at >= SLOW_SECONDS


def _extra(call: Call) -> dict[str, str]:
    event = call.events[0]
    return {"event_id": event.id, "routing_key": event.routing_key, "queue": call.subscription.queue}
