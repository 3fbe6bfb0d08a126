"""One process's consumer: the intake of its queues, one pool of handler threads, and the chores that serve them all."""

import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any

from django.db import router

from flu_django.conf import get_settings
from flu_django.consumers.handlers import crashes, inbox, subscriptions
from flu_django.consumers.housekeeping import TURN_SECONDS, Housekeeper
from flu_django.consumers.intake.base import Intake
from flu_django.consumers.intake.broker import BrokerIntake
from flu_django.consumers.intake.poller import Poller
from flu_django.consumers.once import Finisher
from flu_django.consumers.queue import late
from flu_django.consumers.worker.pool import Pool
from flu_django.consumers.worker.watchdog import StuckError, Watchdog
from flu_django.db.sessions import pool_size
from flu_django.db.tables import require_tables
from flu_django.exceptions import ConfigurationError
from flu_django.models.consumers import HandledEvent
from flu_django.models.workers import WorkerRecord
from flu_django.workers.drain import WorkLoop
from flu_django.workers.lease import Leases
from flu_django.workers.pruning import Pruner
from flu_django.workers.registry import Worker

DEFAULT_THREADS = 16
_WATCH_SECONDS = 0.1


class Consumer:
    """Run its `loops` with `workers.drain.serve`, and its `pruners` with `workers.pruning`."""

    def __init__(
        self, queues: Sequence[str], priority: int = 0, threads: int | None = None, *, once: bool = False
    ) -> None:
        options = {name: get_settings().queue(name) for name in queues}
        ordered = [name for name in queues if options[name].ordered]
        _require_spare_connection()
        self._worker = worker = Worker("consumer", queues, priority)
        size = threads or max(DEFAULT_THREADS, *(each.concurrency for each in options.values()))
        self._pool = Pool(size, worker.fail)
        leases = Leases(worker, ordered)
        may_handle = {name: partial(leases.holds, name) if name in ordered else lambda: True for name in queues}
        self._queues, intake_loops = _make_intakes(worker, self._pool, may_handle)
        self._watchdog = Watchdog([queue.schedule for queue in self._queues], self._break)
        self._housekeeper = Housekeeper(worker, leases, self._queues, ordered, self._report)
        self._inboxes = {each.using for name in queues for each in subscriptions.registry[name] if each.atomic}
        self.pruners: dict[str, Pruner] = {"the inbox": self._prune}
        # Time is kept apart from the chores, since a timeout must also fire while the database hangs.
        chores = _SupportLoop(worker, self._housekeeper.take_turn, TURN_SECONDS, self._has_ended)
        timer = _SupportLoop(worker, self._keep_time, 0, self._has_ended)
        self.loops: list[WorkLoop] = [*intake_loops, chores, timer]
        if once:
            self.loops.append(Finisher(worker, self._queues, intake_loops))

    def _has_ended(self) -> bool:
        return all(queue.has_ended for queue in self._queues)

    def _keep_time(self) -> None:
        self._pool.keep_time(_WATCH_SECONDS)
        self._watchdog.look()
        if self._has_ended():
            self._pool.close()

    def _prune(self) -> Iterator[None]:
        try:
            for alias in sorted(self._inboxes):  # Here, since that database may hang, and the heartbeat must not.
                require_tables(HandledEvent, using=alias)
        except ConfigurationError as error:
            self._worker.fail(error)
            return
        crashes.prune()
        late.prune()
        while True:
            have_more = [inbox.prune(alias) == inbox.PRUNED_TOGETHER for alias in self._inboxes]
            have_more += [prune([queue.name for queue in self._queues]) for prune in subscriptions.pruners]
            if not any(have_more):
                return
            yield

    def _break(self, error: StuckError) -> None:
        self._worker.is_broken = True
        self._worker.fail(error)
        for queue in self._queues:
            queue.schedule.close(for_good=True)

    def _report(self) -> dict[str, Any]:
        return {
            "lag": {queue.name: reading for queue in self._queues if (reading := queue.report_lag())},
            "outage": next((str(outage) for queue in self._queues if (outage := queue.outage)), None),
            "slow": self._watchdog.report(),
        }


class _SupportLoop:
    """A `workers.drain.WorkLoop` that serves the queues, and so goes on for as long as one of them drains."""

    def __init__(self, worker: Worker, take_turn: Callable[[], None], rest: float, is_over: Callable[[], bool]) -> None:
        self.worker = worker
        self._take_turn = take_turn
        self._rest = rest
        self._is_over = is_over
        self._released = threading.Event()

    def run(self) -> None:
        while True:
            is_last = self._is_over()
            self._take_turn()
            if is_last or self._released.wait(self._rest):
                return

    def stop(self) -> None:
        pass

    def stranded(self) -> Mapping[str, int]:
        return {}

    def release(self) -> None:
        self._released.set()


def _make_intakes(
    worker: Worker, pool: Pool, queues: Mapping[str, Callable[[], bool]]
) -> tuple[Sequence[Intake], Sequence[WorkLoop]]:
    """One for each queue, and the loops that run them."""
    if get_settings().in_database:
        poller = Poller(worker, pool, queues)
        return poller.intakes, [poller]
    intakes = [BrokerIntake(name, worker, pool, may_handle) for name, may_handle in queues.items()]
    return intakes, intakes


def _require_spare_connection() -> None:
    if pool_size(alias := router.db_for_write(WorkerRecord)) == 1:
        raise ConfigurationError(
            f"The pool of database {alias!r} has one connection, which the worker's heartbeat would keep from the "
            "handlers. Give the pool a max_size of 2 or more."
        )
