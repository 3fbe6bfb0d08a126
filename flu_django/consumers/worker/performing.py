"""A queue's work on a thread of the pool: with the database's errors survived, and its connections looked after."""

import threading
import time

from django.db import close_old_connections

from flu_django.consumers.queue.sync import Sync
from flu_django.consumers.worker.runs import Run
from flu_django.db.outages import RetriedStep
from flu_django.db.sessions import return_pooled

_FRESH_SECONDS = 0.1


class _ThreadState(threading.local):
    recycled_at = float("-inf")


_thread = _ThreadState()


class Performer:
    """Each method says whether the database let it finish."""

    def __init__(self, queue: str) -> None:
        self._run_trouble = RetriedStep(f"Handling an event of queue {queue!r}")
        self._sync_trouble = RetriedStep(f"Deferring the events of queue {queue!r}")

    @property
    def cannot_sync(self) -> bool:
        return self._sync_trouble.error is not None

    def run(self, run: Run) -> bool:
        with self._run_trouble:
            # As around a request. On a busy thread, one event's end is the next one's start.
            if time.monotonic() > _thread.recycled_at + _FRESH_SECONDS:
                close_old_connections()
            run.perform()
            close_old_connections()
            _thread.recycled_at = time.monotonic()
            return True
        return False

    def give_up(self, run: Run) -> bool:
        with self._run_trouble:
            run.give_up()
            return True
        return False

    def file(self, sync: Sync) -> bool:
        with self._sync_trouble:
            sync.perform()
            return_pooled()
            return True
        return False
