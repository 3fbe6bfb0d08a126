"""A consumer's chores on the database: its heartbeat, leases, pauses and due times, for all of its queues."""

import logging
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from flu_django.conf import get_settings
from flu_django.consumers.intake.base import Intake
from flu_django.consumers.intake.leftovers import Leftovers
from flu_django.consumers.queue import pausing
from flu_django.consumers.queue.table import due_queues, queues_with_queued_rows
from flu_django.db.outages import RetriedStep
from flu_django.db.tables import require_tables
from flu_django.delivery import process
from flu_django.delivery.backlog import outbox_databases
from flu_django.models.consumers import PausedQueue, QueuePrefetch, Route
from flu_django.models.deferred import DeferredEvent
from flu_django.models.failures import ParkedEvent
from flu_django.models.workers import WorkerRecord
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
        queues: Sequence[Intake],
        ordered: Sequence[str],
        report: Callable[[], Mapping[str, Any]],
    ) -> None:
        self._worker = worker
        self._leases = leases
        self._queues = queues
        self._ordered = set(ordered)
        self._report = report
        # No queue is served before it is known which are paused.
        self._has_polled = False
        self._poll_at = float("-inf")
        self._leftovers = [Leftovers(database) for database in outbox_databases()]
        self._polling = RetriedStep("Looking after the queues")

    def take_turn(self) -> None:
        now = time.monotonic()
        serving = [queue for queue in self._queues if not queue.has_ended]
        turning = {queue.name for queue in serving if now - queue.turned_at < DEAD_AFTER_SECONDS}
        if now >= self._poll_at or (any(each.has_urgent_notes for each in self._queues) and not self._polling.error):
            self._poll_at = now + POLL_SECONDS
            with self._polling:
                self._poll(serving)
        for queue in serving:
            if not queue.schedule.may_handle():
                queue.schedule.close()  # Before it is taken again, so that what another did meanwhile is looked up.
                queue.stand_by()
        granted = self._leases.claim(turning & self._ordered) | (turning - self._ordered)
        self._worker.serves = [queue.name for queue in serving]  # Others may take the rest.
        # One stuck loop silences the whole worker, or it would outrank a standby that could serve that queue.
        if len(turning) == len(serving):
            self._worker.beat(self._report)
        may_open = self._has_polled and not any(each.are_awaited() for each in self._leftovers)
        for queue in serving:
            is_wanted = queue.name in granted and queue.prepare() and may_open and not queue.is_paused
            if is_wanted != queue.schedule.is_open:
                (queue.schedule.open if is_wanted else queue.schedule.close)()
        self._release(self._ordered - granted)
        process.sweep()

    def _release(self, names: set[str]) -> None:
        """The leases of those among these queues that have nothing in flight."""
        held = [queue for queue in self._queues if queue.name in names and self._leases.holds(queue.name)]
        self._leases.release(names - {each.name for each in held if each.schedule.is_busy or each.holds_events})

    def _poll(self, queues: Sequence[Intake]) -> None:
        if not self._has_polled:
            require_tables(WorkerRecord, PausedQueue, ParkedEvent, DeferredEvent, QueuePrefetch, Route)
        for leftovers in self._leftovers:  # Not before this database is up, since a failed first look ends the wait.
            leftovers.poll()
        for queue in self._queues:  # Also one that has just ended.
            queue.write_notes()
        paused = pausing.paused_queues()
        for queue in queues:
            if (is_paused := queue.name in paused) != queue.is_paused:
                if is_paused:  # At once, so that no call starts after the log has said so.
                    queue.schedule.close()
                logger.info("Queue %r is %s.", queue.name, "paused" if is_paused else "resumed")
                queue.is_paused = is_paused
        self._has_polled = True
        schedules = {queue.name: queue.schedule for queue in queues if queue.schedule.is_open}
        for name, due in due_queues(schedules, time.time() + POLL_SECONDS).items():
            schedules[name].expect(due)
        for name in queues_with_queued_rows(schedules) if get_settings().has_server else ():
            schedules[name].sweep_soon()
