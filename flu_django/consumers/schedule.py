"""Which of a queue's delivered events may be handled now. It stands between the loop and its handler threads."""

import heapq
import itertools
import threading
import time
from collections import deque
from collections.abc import Callable, Hashable, Iterable

from flu_django.conf import QueueOptions
from flu_django.consumers.jobs import Job
from flu_django.consumers.lag import Live

_RECHECK_SECONDS = 0.25


class Schedule:
    """Jobs stand in lanes, and only the first of a lane is started or waits for its retry."""

    def __init__(self, options: QueueOptions, may_start: Callable[[], bool], wake_loop: Callable[[], None]) -> None:
        self._options = options
        self._may_start = may_start
        self._wake_loop = wake_loop
        self._changed = threading.Condition(threading.Lock())
        self._tiebreak = itertools.count()
        self._running: set[Job] = set()
        self._last_handled: float | None = None
        self._open = self._ended = False
        # Delivered and unfinished, oldest first.
        self._held: dict[Job, None] = {}
        self._lanes: dict[Hashable, deque[Job]] = {}
        self._ready: deque[Job] = deque()
        self._retries: list[tuple[float, int, Job]] = []
        self._finished: list[Job] = []
        # By body: those that were waiting for a retry when the broker last took everything back.
        self._interrupted: dict[bytes, Job] = {}

    # The loop's side.

    def add(self, jobs: Iterable[Job]) -> None:
        with self._changed:
            for job in jobs:
                self._add(job)
            self._changed.notify(len(self._ready))

    def open(self) -> None:
        if not self._open:
            with self._changed:
                self._open = True
                self._changed.notify_all()

    def close(self, *, for_good: bool = False) -> int:
        """Start no more jobs. Returns how many are running."""
        with self._changed:
            self._open, self._ended = False, self._ended or for_good
            if for_good:
                self._changed.notify_all()
            return len(self._running)

    def take_finished(self) -> list[Job]:
        with self._changed:
            finished, self._finished = self._finished, []
            return finished

    def take_unstarted(self) -> list[Job]:
        """After `close`, and on an unordered queue."""
        with self._changed:
            unstarted = [job for job in self._held if job not in self._running]
            for job in unstarted:
                del self._held[job]
            self._lanes, self._ready, self._retries = {}, deque(), []
            return unstarted

    def forget(self) -> None:
        """The broker has taken everything back, so a job that is still running has nothing to ack."""
        with self._changed:
            self._open = False
            begun = {job.delivery.body: job for job in self._held if job.has_begun and job not in self._running}
            self._interrupted = begun or self._interrupted
            self._held, self._lanes, self._ready, self._retries, self._finished = {}, {}, deque(), [], []

    @property
    def running(self) -> int:
        return len(self._running)

    @property
    def waiting_for_retry(self) -> int:
        return len(self._retries)

    @property
    def is_empty(self) -> bool:
        with self._changed:
            return not (self._running or self._held or self._finished)

    def live(self) -> Live:
        with self._changed:
            oldest = next((job.event.timestamp.timestamp() for job in self._held if job.event), None)
            return Live(len(self._held), oldest, self._last_handled)

    # The handler threads' side.

    def next_job(self) -> Job | None:
        """Wait for one. None once the schedule is closed for good."""
        with self._changed:
            while not self._ended:
                while self._retries and self._retries[0][0] <= time.monotonic():
                    self._ready.appendleft(heapq.heappop(self._retries)[2])
                if self._ready and self._open and self._may_start():
                    self._running.add(job := self._ready.popleft())
                    return job
                due_in = self._retries[0][0] - time.monotonic() if self._retries else _RECHECK_SECONDS
                self._changed.wait(min(due_in, _RECHECK_SECONDS))
        return None

    def report(self, job: Job, retry_in: float | None) -> None:
        with self._changed:
            self._running.remove(job)
            if job in self._held:
                if retry_in is None:
                    self._finish(job)
                else:
                    heapq.heappush(self._retries, (time.monotonic() + retry_in, next(self._tiebreak), job))
            # While work is at hand, acks wait to go together.
            if self._open and self._ready and 2 * len(self._finished) < self._options.prefetch:
                return
        self._wake_loop()

    def _add(self, job: Job) -> None:
        self._held[job] = None
        if self._interrupted and (earlier := self._interrupted.pop(job.delivery.body, None)):
            job.continue_from(earlier)
        if (behind := self._lanes.get(lane := self._lane(job))) is None:
            self._lanes[lane] = deque()
            self._ready.append(job)
        else:
            behind.append(job)

    def _finish(self, job: Job) -> None:
        del self._held[job]
        self._finished.append(job)
        if job.event:
            self._last_handled = job.event.timestamp.timestamp()
        if behind := self._lanes.get(lane := self._lane(job)):
            self._ready.append(behind.popleft())
        else:
            self._lanes.pop(lane, None)

    def _lane(self, job: Job) -> Hashable:
        if not self._options.ordered:
            return job
        return job.key if self._options.concurrency > 1 else None
