"""A worker's one standing database connection: its heartbeat, leases, pauses and due times, for all of its queues."""

import logging
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from flu_django.conf import get_settings
from flu_django.consumers import pausing, topology
from flu_django.consumers.deferred.table import due_queues
from flu_django.consumers.worker.runner import QueueLoop
from flu_django.db.trouble import Trouble
from flu_django.delivery import process, routing
from flu_django.workers.lease import Leases
from flu_django.workers.registry import DEAD_AFTER_SECONDS, Worker

logger = logging.getLogger("flu_django")

TURN_SECONDS = 0.2
POLL_SECONDS = 1.0


class Housekeeper:
    """`leases` are those of the `ordered` queues. No method raises over a database that is down."""

    def __init__(
        self,
        worker: Worker,
        leases: Leases,
        queues: Sequence[QueueLoop],
        ordered: Sequence[str],
        report: Callable[[], Mapping[str, Any]],
    ) -> None:
        self._worker = worker
        self._leases = leases
        self._queues = queues
        self._ordered = set(ordered)
        self._report = report
        # None until it has been read.
        self._paused: set[str] | None = None
        self._poll_at = float("-inf")
        self._trouble = Trouble("Looking after the queues")
        self._agreeing = Trouble("Looking up the prefetch of earlier workers")

    def take_turn(self) -> None:
        now = time.monotonic()
        serving = [queue for queue in self._queues if not queue.has_ended]
        turning = {queue.name for queue in serving if now - queue.turned_at < DEAD_AFTER_SECONDS}
        if now >= self._poll_at or (self._has_news(serving) and not self._trouble.error):
            self._poll_at = now + POLL_SECONDS
            with self._trouble.survived():
                self._poll(serving)
        for queue in serving:
            if not queue.schedule.may_handle():
                queue.schedule.close()  # Before it is taken again, so that what another did meanwhile is looked up.
                queue.window.forget()
        granted = self._leases.claim(turning & self._ordered) | (turning - self._ordered)
        self._worker.serves = [queue.name for queue in serving]  # Others may take the rest.
        # One stuck loop silences the whole worker, or it would outrank a standby that could serve that queue.
        if len(turning) == len(serving):
            self._worker.beat(self._report)
        if new := [queue.window for queue in serving if queue.name in granted and not queue.window.is_agreed]:
            with self._agreeing.survived():
                for window in new:
                    window.agree()
        for queue in serving:
            is_running = self._paused is not None and queue.name not in self._paused
            is_wanted = is_running and queue.name in granted and queue.window.is_agreed
            if is_wanted != queue.schedule.is_open:
                (queue.schedule.open if is_wanted else queue.schedule.close)()
        self._release(self._ordered - granted)
        process.sweep()

    def _release(self, names: set[str]) -> None:
        """The leases of those among these queues that have nothing in flight."""
        held = [queue.schedule for queue in self._queues if queue.name in names and self._leases.holds(queue.name)]
        self._leases.release(names - {each.queue for each in held if each.is_busy or each.holds_deliveries})

    def _has_news(self, serving: Sequence[QueueLoop]) -> bool:
        """Whether there is something to write that should not wait for the next poll."""
        has_bindings = not all(queue.feed.is_recorded.is_set() for queue in serving)
        return has_bindings or any(queue.window.has_narrowed for queue in self._queues)

    def _poll(self, queues: Sequence[QueueLoop]) -> None:
        if unrecorded := [queue for queue in queues if not queue.feed.is_recorded.is_set()]:
            topology.record([queue.name for queue in unrecorded], get_settings())
            for queue in unrecorded:
                queue.feed.is_recorded.set()
        for queue in self._queues:  # Also one that has just ended.
            while checks := queue.feed.checks:
                routing.note(checks[0], get_settings())
                checks.popleft()
            if queue.window.has_narrowed:
                queue.window.record_narrowing()
        paused = set(pausing.paused_queues())
        for queue in queues:
            if (is_paused := queue.name in paused) != queue.lag.is_paused:
                if is_paused:  # At once, so that no call starts after the log has said so.
                    queue.schedule.close()
                logger.info("Queue %r is %s.", queue.name, "paused" if is_paused else "resumed")
                queue.lag.is_paused = is_paused
        self._paused = paused
        schedules = {queue.name: queue.schedule for queue in queues if queue.schedule.is_open}
        for name, due in due_queues(schedules, time.time() + POLL_SECONDS).items():
            schedules[name].expect(due)
