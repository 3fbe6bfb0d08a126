"""A thread's turn at one job, or at the jobs of a batch: each handler that is due is tried once."""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import takewhile

from flu_django.conf import QueueOptions
from flu_django.consumers.handlers import crashes, handling, inbox
from flu_django.consumers.handlers.calls import Call
from flu_django.consumers.handlers.subscriptions import Subscription
from flu_django.consumers.queue import late, outcomes
from flu_django.consumers.queue.jobs import Job
from flu_django.consumers.queue.progress import Task
from flu_django.events.event import Event
from flu_django.workers import activity


@dataclass(slots=True)
class _Share:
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
        # The events that have a row of `crashes` while they are attempted.
        self._marked: Sequence[Event] = ()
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
        shares, error = self._shares, self.call.overrun
        try:
            outcomes.raise_unless_to_blame(self.call.subscription, shares[0].task, error)
            if len(shares) == 1:
                self._fail(shares[0], error)
            else:  # The next worker finds the guilty one.
                for share in shares:
                    share.task.alone = True
                    self._tried.add(share.task)
        finally:
            self._end_attempt(self.call.subscription)

    def has_put_off(self, job: Job) -> bool:
        """Whether an unfinished job has something to wait for, or attempts that must not be forgotten."""
        tasks = job.progress.tasks.values()
        return bool(tasks) and (not self._tried.isdisjoint(tasks) or not any(map(self._is_due, tasks)))

    def _is_due(self, task: Task) -> bool:
        return task not in self._tried and (task.due <= self._now or not task.attempts)

    def _advance(self, job: Job, place: int) -> None:
        if (event := job.event) is None:
            outcomes.park_undecodable(job)
            return
        for task in list(job.progress.tasks.values()):
            if task.handler not in job.progress.tasks or not self._is_due(task):
                continue
            if task.fatal is not None:
                outcomes.park(job, task, outcomes.Reason.FAILED, task.fatal)
            elif (subscription := job.subscriptions.get(task.handler)) is None:
                outcomes.await_deploy(job, event, task)
                self._tried.add(task)
            elif subscription.batch:
                shares = self._gather(subscription, place)
                if shares := shares[: late.screen(subscription, [share.job for share in shares])]:
                    self._try_batch(subscription, self._clear(subscription, shares), set())
            elif late.screen(subscription, [job]):
                shares = [_Share(job, event, task)]
                if not job.redelivered or self._clear(subscription, shares):
                    self._attempt(subscription, shares)

    def _gather(self, subscription: Subscription, start: int) -> list[_Share]:
        """A later job joins only if each unfinished one ahead of it in its lane has joined, and is not held up."""
        shares: list[_Share] = []
        closed = {job.lane for job in self.jobs[:start] if not job.is_done}
        for job in self.jobs[start:]:
            if job.is_done or job.lane in closed:
                continue
            if job.progress.again and job.event and any(share.event.id == job.event.id for share in shares):
                break  # The inbox would take it for a repeat of the one that has joined.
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

    def _clear(self, subscription: Subscription, shares: list[_Share]) -> list[_Share]:
        """The first ones that may run together. A suspect runs alone, and one that is proven guilty is parked."""
        if unknown := [share for share in shares if share.job.redelivered and share.task.deaths is None]:
            counts = crashes.count_deaths(subscription, [share.event for share in unknown])
            for share, count in zip(unknown, counts, strict=True):
                share.task.deaths = count
        job, event, task = shares[0].job, shares[0].event, shares[0].task
        if not task.deaths:
            return list(takewhile(lambda share: not share.task.deaths, shares))
        if not crashes.is_proven(task.deaths, self._options):
            return shares[:1]
        outcomes.park_crashed(job, task, task.deaths + 1)
        crashes.forget(subscription, [event])
        return []

    def _try_batch(self, subscription: Subscription, shares: list[_Share], halted: set[str]) -> None:
        """A batch that fails is halved until the guilty event stands alone. `halted` collects the lanes that stop."""
        if not (shares := [share for share in shares if share.job.lane not in halted]):
            return
        if self._attempt(subscription, shares) and (half := len(shares) // 2):
            for part in (shares[:half], shares[half:]):
                if self._may_go_on():
                    self._try_batch(subscription, part, halted)
        halted.update(share.job.lane for share in shares if subscription.id in share.job.progress.tasks)

    def _attempt(self, subscription: Subscription, shares: list[_Share]) -> bool:
        """Says whether the handler failed."""
        first = shares[0].task
        if not crashes.gate.enter(self, alone=bool(first.deaths)):
            return False
        try:
            self._shares, self._marked = shares, [share.event for share in shares if share.job.redelivered]
            if self._marked:
                crashes.mark(subscription, self._marked, first.deaths or 0)
                first.deaths = 0
            replays = {share.event.id: again for share in shares if (again := share.job.progress.again)}
            if replays and subscription.atomic:
                inbox.reopen(subscription, replays)
            if (error := self._call(subscription, shares)) is None:
                late.note_handled(subscription, [share.event for share in shares])
                for share in shares:
                    share.job.progress.finish(share.task)
                return False
            outcomes.raise_unless_to_blame(subscription, first, error)
            if len(shares) == 1:
                self._fail(shares[0], error)
            return True
        finally:
            self._end_attempt(subscription)

    def _end_attempt(self, subscription: Subscription) -> None:
        try:
            if self._marked:
                crashes.forget(subscription, self._marked)
        finally:
            crashes.gate.leave(self)

    def _call(self, subscription: Subscription, shares: list[_Share]) -> BaseException | None:
        events, bodies = [share.event for share in shares], [share.job.body for share in shares]
        self.call = Call(subscription, events, bodies, shares[0].task.attempts + 1, self._options.timeout)
        try:
            if handling.run(self.call):
                activity.note("handled", len(events))
        except BaseException as error:  # A handler's sys.exit() is a failure like any other.
            return error
        finally:
            self.call = None
        return None

    def _fail(self, share: _Share, error: BaseException) -> None:
        outcomes.spend_attempt(share.job, share.event, share.task, error, self._options)
        self._tried.add(share.task)
