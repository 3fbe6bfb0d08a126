"""Ends a consumer once nothing is due, for `flu consume --once`."""

import contextlib
import threading
import time
from collections.abc import Mapping, Sequence
from dataclasses import replace

from django.db import connections

from flu_django.broker.families import open_queue
from flu_django.conf import DATABASE_URL, get_settings
from flu_django.consumers.intake.base import Intake
from flu_django.consumers.queue import pausing
from flu_django.consumers.queue.table import due_queues, queues_with_queued_rows
from flu_django.db.tables import require_tables
from flu_django.delivery import origins, process
from flu_django.delivery.backlog import migrated_outboxes
from flu_django.delivery.table import OutboxTable
from flu_django.models.consumers import PausedQueue
from flu_django.models.deferred import DeferredEvent
from flu_django.workers.drain import WorkLoop
from flu_django.workers.registry import Worker

# Between two looks. An event that is on its way from the broker shows nowhere, and has this long to arrive.
_LOOK_SECONDS = 0.2


class Finisher:
    """A `workers.drain.WorkLoop` that stops `loops`. It waits out no outage, since a script waits for the exit.

    It goes by what the queues hold, so it makes no difference which worker does the work.
    """

    def __init__(self, worker: Worker, queues: Sequence[Intake], loops: Sequence[WorkLoop]) -> None:
        self.worker = worker
        self._queues = queues
        self._loops = loops
        self._stopped = threading.Event()

    def run(self) -> None:
        require_tables(DeferredEvent, PausedQueue)
        outboxes = migrated_outboxes() if process.application_sends(get_settings()) else []
        # A handler that ends between two looks may have caused an event which neither of them saw.
        quiet_after = None
        while not self._stopped.wait(_LOOK_SECONDS):
            runs = self._count_runs()
            if any(map(_has_unsent, outboxes)) or self._has_due():
                quiet_after = None
            elif quiet_after != self._count_runs():
                quiet_after = runs
            else:
                for loop in self._loops:
                    loop.stop()
                return

    def stop(self) -> None:
        self._stopped.set()

    def stranded(self) -> Mapping[str, int]:
        return {}

    def release(self) -> None:
        pass

    def _count_runs(self) -> int:
        return sum(queue.schedule.ended_runs for queue in self._queues)

    def _has_due(self) -> bool:
        if any(queue.schedule.is_busy or queue.holds_events for queue in self._queues):
            return True
        names = {queue.name for queue in self._queues}.difference(pausing.paused_queues())
        return bool(
            queues_with_queued_rows(names) or due_queues(names, time.time()) or any(map(self._has_ready, names))
        )

    def _has_ready(self, name: str) -> bool:
        if (settings := get_settings()).in_database:
            return False
        link = open_queue(settings.broker_urls, settings, name)
        with contextlib.closing(link), link.guarded():
            return not link.exists() or link.depth() > 0


def _has_unsent(database: str) -> bool:
    settings = get_settings()
    if outage := next((each.sender.outage for each in process.running_senders([database])), None):
        raise outage
    if OutboxTable(database, origins.destination_of(settings)).waiting().exists():
        process.note_commit(connections[database])
        return True
    before_broker = origins.destination_of(replace(settings, broker_url=DATABASE_URL))
    return settings.has_server and OutboxTable(database, before_broker).waiting().exists()
