"""One process's consumer: a worker with a loop for each queue, and one that prunes the inbox."""

import threading
import time
from collections.abc import Mapping, Sequence
from typing import Any

from flu_django.consumers import crashes, inbox, subscriptions
from flu_django.consumers.lag import LagRegistry
from flu_django.consumers.runner import QueueLoop
from flu_django.db.tables import require_tables
from flu_django.db.trouble import Trouble
from flu_django.models.consumers import HandledEvent, PausedQueue
from flu_django.models.failures import ParkedEvent
from flu_django.models.workers import WorkerRecord
from flu_django.workers.drain import WorkLoop
from flu_django.workers.registry import DEAD_AFTER_SECONDS, Worker

PRUNE_SECONDS = 60.0


class Consumer:
    def __init__(self, queues: Sequence[str], priority: int = 0) -> None:
        self._worker = Worker("consumer", queues, priority)
        self._lag = LagRegistry()
        self._queues = [QueueLoop(name, self._worker, self._lag, self._beat) for name in queues]
        self._turned_at = dict.fromkeys(self._queues, time.monotonic())
        inboxes = {each.using for name in queues for each in subscriptions.registry[name] if each.atomic}
        self.loops: list[WorkLoop] = [*self._queues, _Housekeeper(self._worker, sorted(inboxes))]

    def _beat(self, loop: QueueLoop) -> None:
        """One stuck loop silences the whole worker, or it would outrank a standby that could serve that queue."""
        now = self._turned_at[loop] = time.monotonic()
        self._worker.serves = [each.name for each in self._queues if not each.has_ended]  # Others may take the rest.
        if all(each.has_ended or now - at < DEAD_AFTER_SECONDS for each, at in self._turned_at.items()):
            self._worker.beat(self._report)

    def _report(self) -> dict[str, Any]:
        outage = next((str(loop.outage) for loop in self._queues if loop.outage), None)
        return {**self._lag.report(), "outage": outage}


class _Housekeeper:
    """A `workers.drain.WorkLoop` apart, so that a slow delete holds up no queue."""

    def __init__(self, worker: Worker, inboxes: Sequence[str]) -> None:
        self.worker = worker
        self._inboxes = inboxes
        self._stopping = threading.Event()

    def run(self) -> None:
        trouble, checked, rest = Trouble("Pruning the inbox"), False, 0.0
        while not self._stopping.wait(rest):
            rest = PRUNE_SECONDS
            with trouble.survived():
                if not checked:
                    self._require_tables()
                    checked = True
                crashes.prune()
                if inbox.PRUNED_TOGETHER in [inbox.prune(alias) for alias in self._inboxes]:
                    rest = 0.01

    def stop(self) -> None:
        self._stopping.set()

    def stranded(self) -> Mapping[str, int]:
        return {}

    def release(self) -> None:
        """It holds nothing."""

    def _require_tables(self) -> None:
        require_tables(WorkerRecord, PausedQueue, ParkedEvent)
        for alias in self._inboxes:
            require_tables(HandledEvent, using=alias)
