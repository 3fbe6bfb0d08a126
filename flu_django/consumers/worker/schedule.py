"""What one queue has for the pool to do. It stands between the queue's intake and the handler threads."""

import time
from collections.abc import Callable, Sequence

from flu_django.broker.protocol import Delivery
from flu_django.conf import get_settings
from flu_django.consumers.handlers import subscriptions
from flu_django.consumers.queue.deferrals import Deferrals
from flu_django.consumers.queue.jobs import Job
from flu_django.consumers.queue.lanes import Lane, Lanes
from flu_django.consumers.queue.sync import Sync
from flu_django.consumers.queue.table import DeferredTable
from flu_django.consumers.worker.performing import Performer
from flu_django.consumers.worker.pool import Pool, Work
from flu_django.consumers.worker.runs import Run
from flu_django.consumers.worker.unacked import Taken, Unacked

# A lane that has filled the prefetch for this long is deferred, so that other keys get past it.
CROWDING_SECONDS = 1.0
# So is any delivery that has been held for this long, which is well within RabbitMQ's consumer_timeout.
HOLDING_SECONDS = 600.0
# A row that has not started for this long is let go, for another worker or an operator.
LOADED_SECONDS = 10.0
_DATABASE_RETRY_SECONDS = 1.0
# How long a job waits that may not start, because an event that is suspected of crashes runs alone.
_GATE_SECONDS = 0.2
_NEVER = float("inf")


class Schedule:
    """A `pool.Source`. It starts jobs while it is open and `may_handle` agrees."""

    def __init__(
        self, queue: str, worker_id: str, pool: Pool, may_handle: Callable[[], bool], wake_intake: Callable[[], None]
    ) -> None:
        self.queue = queue
        self.may_handle = may_handle
        self.is_open = self._has_ended = False
        self.runs: set[Run] = set()
        self.ended_runs = 0
        self._options = options = get_settings().queue(queue)
        self.load, self.concurrency = 0, options.concurrency
        self._pool = pool
        self._wake_intake = wake_intake
        self._unacked = Unacked()
        self._lanes = Lanes()
        table, page = DeferredTable(queue, worker_id), max(options.prefetch, 2 * subscriptions.largest_batch(queue))
        self._column = table.column
        self._deferrals = Deferrals(table, self._lanes, options.concurrency, page)
        self._syncs_at = self._check_lanes_at = -_NEVER
        self._performer = Performer(queue)

    # The housekeeper's side.

    def open(self) -> None:
        with self._pool.lock:
            if not (self.is_open or self._has_ended):
                self.is_open = True
                self._deferrals.begin()
                self._pool.offer(self)
                self._wake_intake()

    def close(self, *, for_good: bool = False) -> None:
        """Start no more jobs, and let go of the deferred ones that wait in memory."""
        with self._pool.lock:
            self._has_ended = self._has_ended or for_good
            if self.is_open:
                self.is_open = False
                self._let_go_of_rows()
                self._pool.offer(self)
                self._wake_intake()

    def expect(self, due: float) -> None:
        with self._pool.lock:
            self._deferrals.expect(due)
            self._pool.offer(self)

    def sweep_soon(self) -> None:
        with self._pool.lock:
            self._deferrals.sweep_soon()
            self._pool.offer(self)

    @property
    def is_busy(self) -> bool:
        """A handler runs, or something is about to be written. What cannot be written goes back to the broker."""
        with self._pool.lock:
            deferrals = self._deferrals
            return bool(self.runs) or deferrals.is_syncing or (deferrals.has_writes and not self._performer.cannot_sync)

    @property
    def unfinished(self) -> int:
        """How many events its handlers are at work on."""
        return sum(not job.is_done for run in list(self.runs) for job in run.jobs)

    @property
    def holds_deliveries(self) -> bool:
        return not self._unacked.is_empty

    # The intake's side.

    def add(self, jobs: Sequence[Job], window: int) -> None:
        """`window` is how many deliveries may be unacked before no more come."""
        with self._pool.lock:
            if self._unacked.is_new:
                # Until just now, the previous consumer may have deferred events, and a sender that was not set to this
                # broker may have queued some.
                self._deferrals.sweep_soon()
            self._unacked.add(jobs, window)
            for job in jobs:
                # Without an order, only a repeat can have a row to wait behind.
                self._deferrals.admit(job, may_have_row=bool(job.event) and (self._options.ordered or job.redelivered))
            self._pool.offer(self)

    def take_settled(self) -> list[Delivery]:
        """Those that may be acked."""
        with self._pool.lock:
            return self._unacked.take_settled()

    def defer_stale_lanes(self) -> None:
        """Defer the lanes that have stood in memory for too long."""
        if (now := time.monotonic()) < self._check_lanes_at:
            return
        self._check_lanes_at = now + CROWDING_SECONDS / 4
        with self._pool.lock:
            could_start_more = self.load < self.concurrency and not self._lanes.has_ready
            is_crowded = self._column == "key_digest" and self._unacked.is_full and could_start_more
            if stale := [lane for lane in self._lanes if _is_stale(lane, now, is_crowded=is_crowded)]:
                for lane in stale:
                    self._deferrals.defer(lane)
                self._pool.offer(self)

    def take_unstarted(self) -> list[Delivery]:
        """For the broker to take back, on an unordered queue."""
        with self._pool.lock:
            return self._unacked.take_back(self._remove_unstarted())

    def forget(self) -> None:
        """The broker takes everything back, so a job that is still running has nothing to ack."""
        with self._pool.lock:
            self._remove_unstarted()
            self._unacked.forget()

    def taken(self) -> Taken:
        with self._pool.lock:
            return self._unacked.describe()

    # The watchdog's side.

    def give_up(self, run: Run) -> None:
        self._pool.replace(Work(self, run, self._performer.give_up, self._end_run))

    # The pool's side, under its lock.

    def take_sync(self, now: float) -> Work | float:
        if self._deferrals.is_idle:
            return _NEVER
        is_open, has_thread = self._may_start(), self.load < self.concurrency
        if (due := max(self._deferrals.next_at(now, is_open=is_open, may_load=has_thread), self._syncs_at)) > now:
            return due
        if not self.may_handle():  # The next worker has had these from the broker, and must not get them again.
            self._deferrals.drop_writes(lambda job: job not in self._unacked)
        sync = self._deferrals.start(now, is_open=is_open, may_load=has_thread)
        return Work(self, sync, self._performer.sync, self._end_sync)

    def take_run(self, now: float) -> Work | float:
        if self.load >= self.concurrency or not self._may_start():
            return _NEVER
        if not (jobs := self._lanes.start(now, more_may_come=not self._unacked.is_full)):
            return self._lanes.next_at
        self.runs.add(run := Run(jobs, self._options, self._may_start))
        self.load += 1
        return Work(self, run, self._performer.run, self._end_run)

    def _may_start(self) -> bool:
        return self.is_open and self.may_handle()

    def _end_run(self, run: Run, succeeded: bool) -> None:
        self.runs.remove(run)
        self.ended_runs += 1
        self.load -= 1
        for lane in self._lanes.of(run.jobs):
            jobs = lane.running
            if unfinished := [job for job in jobs if not job.is_done]:
                self._keep(lane, unfinished, run, _GATE_SECONDS if succeeded else _DATABASE_RETRY_SECONDS)
            else:
                self._lanes.stop(lane)
            for job in jobs:
                if not unfinished or job.is_done:
                    self._unacked.settle(job)
                    if job.is_deferred:
                        self._deferrals.finish(job, is_last=not lane.waiting)
        if not self.is_open:
            self._let_go_of_rows()
        # While work is at hand, acks wait to go together.
        if not (self.is_open and self._lanes.has_ready) or self._unacked.is_half_settled:
            self._wake_intake()

    def _keep(self, lane: Lane, jobs: list[Job], run: Run, rest: float) -> None:
        """Jobs that a run has left unfinished wait in the table. If it was only cut short, they rest in memory."""
        for job in jobs:
            job.has_run, job.must_wait = True, run.has_put_off(job)
        if any(job.must_wait for job in jobs):
            self._lanes.stop(lane, jobs)
            self._deferrals.defer(lane)
        else:  # One that the broker has taken back comes again.
            kept = [job for job in jobs if job.is_deferred or job in self._unacked]
            self._lanes.stop(lane, kept, time.monotonic() + rest)

    def _end_sync(self, sync: Sync, succeeded: bool) -> None:
        if succeeded:
            for job in self._deferrals.conclude(sync):
                self._unacked.settle(job)
        else:
            self._deferrals.fail()
            self._syncs_at = time.monotonic() + _DATABASE_RETRY_SECONDS
        if not self.is_open:
            self._let_go_of_rows()
        self._wake_intake()

    def _let_go_of_rows(self) -> None:
        for lane in self._lanes:
            if any(job.is_deferred for job in lane.waiting):
                self._deferrals.defer(lane)

    def _remove_unstarted(self) -> list[Job]:
        unstarted = self._deferrals.take_arrivals()
        for lane in self._lanes:
            unstarted += (jobs := [job for job in lane.waiting if not job.is_deferred])
            self._lanes.remove(lane, jobs)
        return unstarted


def _is_stale(lane: Lane, now: float, *, is_crowded: bool) -> bool:
    if any(now - job.arrived_at >= HOLDING_SECONDS for job in lane.running if job.event and not job.is_deferred):
        return True
    limit = CROWDING_SECONDS if is_crowded else HOLDING_SECONDS
    waiting = (job for job in lane.waiting if job.event)
    return any(now - job.arrived_at >= (LOADED_SECONDS if job.is_deferred else limit) for job in waiting)
