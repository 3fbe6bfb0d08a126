"""A queue's jobs in memory. Each stands in a lane, and only the first of a lane may start."""

from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import islice, takewhile

from flu_django.consumers.handlers.subscriptions import Subscription
from flu_django.consumers.queue.jobs import Job

# How long the oldest event of a batch waits for the batch to fill.
FILL_SECONDS = 0.1


@dataclass(slots=True, eq=False)
class Lane:
    name: str
    running: Sequence[Job] = ()
    waiting: deque[Job] = field(default_factory=deque)
    rests_until: float = float("-inf")

    @property
    def jobs(self) -> list[Job]:
        return [*self.running, *self.waiting]


class Lanes:
    """A lane exists while it has a job. Instants are on the monotonic clock."""

    def __init__(self) -> None:
        self._all: dict[str, Lane] = {}
        # Those that have a job waiting and none running, in the order of their turns.
        self._ready: dict[Lane, None] = {}
        # After `start` has found nothing: when it will.
        self.next_at = float("inf")

    def __iter__(self) -> Iterator[Lane]:
        return iter(list(self._all.values()))

    def of(self, jobs: Sequence[Job]) -> Iterable[Lane]:
        return {self._all[job.lane]: None for job in jobs}

    @property
    def has_ready(self) -> bool:
        return bool(self._ready)

    def add(self, job: Job) -> None:
        if (lane := self._all.get(job.lane)) is None:
            lane = self._all[job.lane] = Lane(job.lane)
            self._ready[lane] = None
        lane.waiting.append(job)

    def start(self, now: float, *, more_may_come: bool) -> Sequence[Job]:
        """The next job, or the jobs of a batch in the order of their arrival."""
        self.next_at, filling = float("inf"), set()
        for lane in self._ready:
            if lane.rests_until > now:
                self.next_at = min(self.next_at, lane.rests_until)
            elif (batcher := lane.waiting[0].batcher) is None:
                del self._ready[lane]
                lane.running = [lane.waiting.popleft()]
                return lane.running
            elif batcher.id not in filling:
                counts = self._gather(batcher, now)
                full_at = min(each.waiting[0].arrived_at for each in counts) + FILL_SECONDS
                may_grow = more_may_come and not lane.waiting[0].is_deferred
                if full_at <= now or sum(counts.values()) == batcher.batch or not may_grow:
                    jobs = [job for each, count in counts.items() for job in self._start(each, count)]
                    return sorted(jobs, key=lambda job: job.number)
                filling.add(batcher.id)
                self.next_at = min(self.next_at, full_at)
        return []

    def stop(self, lane: Lane, unfinished: Sequence[Job] = (), rests_until: float = 0) -> None:
        """The lane's run is over. What it left unfinished is first again."""
        lane.running = ()
        if unfinished:
            lane.waiting.extendleft(reversed(unfinished))
            lane.rests_until = rests_until
        self._sort_in(lane)

    def remove(self, lane: Lane, jobs: Sequence[Job]) -> None:
        """Of those that are waiting."""
        gone = set(jobs)
        lane.waiting = deque(job for job in lane.waiting if job not in gone)
        self._sort_in(lane)

    def _gather(self, batcher: Subscription, now: float) -> dict[Lane, int]:
        """How many jobs each lane adds to a batch."""
        counts, room = {}, batcher.batch or 1
        for lane in self._ready:
            if lane.rests_until <= now:
                wanted = takewhile(lambda job: batcher.id in job.progress.tasks, islice(lane.waiting, room))
                if count := sum(1 for _ in wanted):
                    counts[lane], room = count, room - count
                    if not room:
                        break
        return counts

    def _start(self, lane: Lane, count: int) -> list[Job]:
        del self._ready[lane]
        lane.running = jobs = [lane.waiting.popleft() for _ in range(count)]
        return jobs

    def _sort_in(self, lane: Lane) -> None:
        if lane.running:
            return
        if lane.waiting:
            self._ready[lane] = None
        else:
            self._ready.pop(lane, None)
            del self._all[lane.name]
