"""A queue's work on a thread of the pool. It survives a database's errors, and keeps its connections."""

from flu_django.consumers.queue.sync import Sync
from flu_django.consumers.worker.runs import Run
from flu_django.db.outages import RetriedStep
from flu_django.db.sessions import close_unfit_connections


class Performer:
    """Each method says whether the database let it finish."""

    def __init__(self, queue: str) -> None:
        self._running = RetriedStep(f"Handling an event of queue {queue!r}")
        self._syncing = RetriedStep(f"Deferring the events of queue {queue!r}")

    @property
    def cannot_sync(self) -> bool:
        return self._syncing.error is not None

    def run(self, run: Run) -> bool:
        with self._running:
            run.perform()
            close_unfit_connections()
            return True
        return False

    def give_up(self, run: Run) -> bool:
        with self._running:
            run.give_up()
            return True
        return False

    def sync(self, sync: Sync) -> bool:
        with self._syncing:
            sync.perform()
            close_unfit_connections()
            return True
        return False
