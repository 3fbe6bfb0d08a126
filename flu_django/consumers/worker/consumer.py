"""One process's consumer: a loop for each queue, one pool of handler threads, and the chores that serve them all."""

import threading
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

from django.db import connections, router

from flu_django.conf import get_settings
from flu_django.consumers import crashes, inbox, late, subscriptions
from flu_django.consumers.worker.housekeeping import TURN_SECONDS, Housekeeper
from flu_django.consumers.worker.pool import Pool
from flu_django.consumers.worker.runner import QueueLoop
from flu_django.consumers.worker.watchdog import Watchdog
from flu_django.db.sessions import pool_size
from flu_django.db.tables import require_tables
from flu_django.db.trouble import Trouble
from flu_django.exceptions import ConfigurationError
from flu_django.models.consumers import HandledEvent, PausedQueue, QueuePrefetch, Route
from flu_django.models.deferred import DeferredEvent
from flu_django.models.failures import ParkedEvent
from flu_django.models.workers import WorkerRecord
from flu_django.workers.drain import WorkLoop
from flu_django.workers.lease import Leases
from flu_django.workers.registry import Worker

DEFAULT_THREADS = 16
PRUNE_SECONDS = 60.0
_WATCH_SECONDS = 0.1


class Consumer:
    def __init__(self, queues: Sequence[str], priority: int = 0, threads: int | None = None) -> None:
        options = {name: get_settings().queue(name) for name in queues}
        ordered = [name for name in queues if options[name].ordered]
        _require_spare_connection()
        self._worker = worker = Worker("consumer", queues, priority)
        self._pool = Pool(threads or max(DEFAULT_THREADS, *(each.concurrency for each in options.values())))
        leases = Leases(worker, ordered)
        self._queues = [
            QueueLoop(name, worker, self._pool, partial(leases.holds, name) if name in ordered else lambda: True)
            for name in queues
        ]
        self._watchdog = Watchdog([queue.schedule for queue in self._queues], self._break)
        self._housekeeper = Housekeeper(worker, leases, self._queues, ordered, self._report)
        self._inboxes = {each.using for name in queues for each in subscriptions.registry[name] if each.atomic}
        self._has_tables = False
        self._pruning = Trouble("Pruning the inbox")
        # Each on a thread of its own, so that a slow query holds up neither the heartbeat nor a timeout.
        chores = (self._keep_house, self._keep_time, self._watch, self._prune, self._raise_failure)
        self.loops: list[WorkLoop] = [*self._queues, *(_Chore(worker, each, self._has_ended) for each in chores)]

    def _has_ended(self) -> bool:
        return all(queue.has_ended for queue in self._queues)

    def _keep_house(self) -> float:
        self._housekeeper.take_turn()
        return TURN_SECONDS

    def _keep_time(self) -> float:
        self._pool.keep_time(TURN_SECONDS)
        if self._has_ended():
            self._pool.close()
        return 0

    def _watch(self) -> float:
        self._watchdog.look()
        return _WATCH_SECONDS

    def _raise_failure(self) -> float:
        """That stops the worker. It is a chore apart, since the others are needed during the drain."""
        if failure := self._watchdog.failure or self._pool.failure:
            raise failure
        return TURN_SECONDS

    def _prune(self) -> float:
        with self._pruning.survived():
            if not self._has_tables:
                require_tables(WorkerRecord, PausedQueue, ParkedEvent, DeferredEvent, QueuePrefetch, Route)
                for alias in sorted(self._inboxes):
                    require_tables(HandledEvent, using=alias)
                self._has_tables = True
            crashes.prune()
            late.prune()
            have_more = [inbox.prune(alias) == inbox.PRUNED_TOGETHER for alias in self._inboxes]
            have_more += [prune([queue.name for queue in self._queues]) for prune in subscriptions.pruners]
            if any(have_more):
                return 0.01
            connections.close_all()
        return PRUNE_SECONDS

    def _break(self) -> None:
        self._worker.is_broken = True
        for queue in self._queues:
            queue.stop()

    def _report(self) -> dict[str, Any]:
        return {
            "lag": {queue.name: reading for queue in self._queues if (reading := queue.lag.report())},
            "outage": next((str(outage) for queue in self._queues if (outage := queue.feed.outage)), None),
            "slow": self._watchdog.report(),
        }


class _Chore:
    """A `workers.drain.WorkLoop` that serves the queues, and so goes on for as long as one of them drains."""

    def __init__(self, worker: Worker, take_turn: Callable[[], float], is_over: Callable[[], bool]) -> None:
        """`take_turn` returns how long to rest."""
        self.worker = worker
        self._take_turn = take_turn
        self._is_over = is_over
        self._stopping = threading.Event()
        self._released = threading.Event()

    def run(self) -> None:
        is_last = False
        while not (is_last or self._released.is_set()):
            is_last, rest = self._is_over(), self._take_turn()
            if rest > TURN_SECONDS:
                is_last = self._stopping.wait(rest)  # No drain lasts long enough to need it again.
            elif not is_last:
                self._released.wait(rest)

    def stop(self) -> None:
        self._stopping.set()

    def stranded(self) -> Mapping[str, int]:
        return {}

    def release(self) -> None:
        self._released.set()


def _require_spare_connection() -> None:
    if pool_size(alias := router.db_for_write(WorkerRecord)) == 1:
        raise ConfigurationError(
            f"The pool of database {alias!r} has one connection, which the worker's heartbeat would keep from the "
            "handlers. Give the pool a max_size of 2 or more."
        )
