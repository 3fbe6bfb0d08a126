"""A thread's turn at one job, or at the jobs of a batch: each handler that is due is tried once."""

import contextlib
import time
from collections.abc import Callable, Sequence
from itertools import takewhile
from typing import NamedTuple

from flu_django.conf import QueueOptions
from flu_django.consumers import crashes, handling, outcomes
from flu_django.consumers.calls import Call
from flu_django.consumers.jobs import Job
from flu_django.consumers.progress import Task
from flu_django.consumers.subscriptions import Subscription
from flu_django.events.event import Event


class _Share(NamedTuple):
    """What one handler has to do for one job."""

    job: Job
    event: Event
    task: Task


class Run:
    """`jobs` are in the order of their arrival. A database's error ends the run, and spends no attempt."""

    def __init__(self, jobs: Sequence[Job], options: QueueOptions, may_go_on: Callable[[], bool]) -> None:
        self.jobs = jobs
        # The handler that is running, for the watchdog.
        self.call: Call | None = None
        self._options = options
        self._may_go_on = may_go_on
        self._shares: Sequence[_Share] = ()
        self._after_call = contextlib.ExitStack()
        self._tried: set[Task] = set()
        self._now = time.time()

    def perform(self) -> None:
        halted: set[str] = set()
        for place, job in enumerate(self.jobs):
            if not (job.is_done or job.lane in halted):
                if place and not self._may_go_on():
                    return
                self._advance(job, place)
                if not job.is_done:
                    halted.add(job.lane)

    def give_up(self) -> None:
        """Count the running call as failed, on another thread, since its own will not come back."""
        assert self.call and self.call.overrun
        with self._after_call:
            if len(self._shares) == 1:
                self._fail(self._shares[0], self.call.overrun)
            else:  # The next worker finds the guilty one.
                for share in self._shares:
                    share.task.alone = True
                    self._tried.add(share.task)

    def conclude(self) -> None:
        """Mark the jobs that must wait. Any other that is not done was cut short, and can go on soon."""
        for job in self.jobs:
            job.has_run = True
            job.must_wait = bool(job.progress.tasks) and not any(map(self._is_due, job.progress.tasks.values()))

    def _is_due(self, task: Task) -> bool:
        return task not in self._tried and (task.due <= self._now or not task.attempts)

    def _advance(self, job: Job, place: int) -> None:
        if (event := job.event) is None:
            assert job.error
            outcomes.park_undecodable(job, job.error)
            return
        for task in list(filter(self._is_due, job.progress.tasks.values())):
            if task.fatal:
                outcomes.park(job, task, outcomes.Reason.FAILED, task.fatal)
            elif subscription := job.subscriptions.get(task.handler):
                shares = self._gather(subscription, place) if subscription.batch else [_Share(job, event, task)]
                self._try(subscription, self._clear_of_crashes(subscription, shares), set())
            else:
                outcomes.await_deploy(job, event, task)
                self._tried.add(task)

    def _gather(self, subscription: Subscription, start: int) -> list[_Share]:
        """A later job joins only if each unfinished one ahead of it in its lane has joined, and is not held up."""
        shares: list[_Share] = []
        closed = {job.lane for job in self.jobs[:start] if not job.is_done}
        for job in self.jobs[start:]:
            if job.is_done or job.lane in closed:
                continue
            tasks = job.progress.tasks
            task = tasks.get(subscription.id)
            if job.event and task and self._is_due(task) and (task.may_join_batch or not shares):
                shares.append(_Share(job, job.event, task))
                if len(shares) == subscription.batch or not task.may_join_batch:
                    break
                if all(self._is_due(each) and each.handler in job.subscriptions for each in tasks.values()):
                    continue
            closed.add(job.lane)
        return shares

    def _clear_of_crashes(self, subscription: Subscription, shares: list[_Share]) -> list[_Share]:
        """The first ones that may run together. A suspect runs alone, and one that is proven guilty is parked."""
        if unknown := [share for share in shares if share.job.redelivered and share.task.deaths is None]:
            counts = crashes.count_deaths(subscription, [share.event for share in unknown])
            for share, count in zip(unknown, counts, strict=True):
                share.task.deaths = count
        job, event, task = shares[0]
        if not task.deaths:
            return list(takewhile(lambda share: not share.task.deaths, shares))
        if not crashes.is_proven(task.deaths, self._options):
            return shares[:1]
        outcomes.park_crashed(job, task, task.deaths + 1)
        crashes.forget(subscription, [event])
        return []

    def _try(self, subscription: Subscription, shares: list[_Share], halted: set[str]) -> None:
        """A batch that fails is halved until the guilty event stands alone. `halted` collects the lanes that stop."""
        if not (shares := [share for share in shares if share.job.lane not in halted]):
            return
        if self._attempt(subscription, shares) and (half := len(shares) // 2):
            for part in (shares[:half], shares[half:]):
                if self._may_go_on():
                    self._try(subscription, part, halted)
        halted.update(job.lane for job, _, task in shares if task.handler in job.progress.tasks)

    def _attempt(self, subscription: Subscription, shares: list[_Share]) -> bool:
        """Says whether the handler failed."""
        first = shares[0].task
        if not crashes.gate.enter(self, alone=bool(first.deaths)):
            return False
        with self._after_call:
            self._after_call.callback(crashes.gate.leave, self)
            if redelivered := [share.event for share in shares if share.job.redelivered]:
                self._after_call.enter_context(crashes.attempting(subscription, redelivered, first.deaths or 0))
                first.deaths = 0
            if (error := self._call(subscription, shares)) is not None:
                outcomes.raise_unless_to_blame(subscription, first, error)
                if len(shares) == 1:
                    self._fail(shares[0], error)
                return True
            for job, _, task in shares:
                job.progress.finish(task)
        return False

    def _call(self, subscription: Subscription, shares: list[_Share]) -> BaseException | None:
        events, bodies = [share.event for share in shares], [share.job.body for share in shares]
        attempt, self._shares = shares[0].task.attempts + 1, shares
        self.call = Call(subscription, events, bodies, attempt=attempt, timeout=self._options.timeout)
        try:
            handling.run(self.call)
        except BaseException as error:  # A handler's sys.exit() is a failure like any other.
            return error
        finally:
            self.call = None
        return None

    def _fail(self, share: _Share, error: BaseException) -> None:
        outcomes.spend_attempt(*share, error, self._options)
        self._tried.add(share.task)
