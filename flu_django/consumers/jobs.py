"""An event in a worker's hands, from the broker or from the table of deferred events."""

import hashlib
import itertools
import time
from typing import Self

from flu_django.broker.protocol import Delivery
from flu_django.conf import QueueOptions
from flu_django.consumers import subscriptions
from flu_django.consumers.progress import UNKNOWN_HANDLER, Progress, Task
from flu_django.consumers.subscriptions import Subscription
from flu_django.events import wire
from flu_django.events.event import Event
from flu_django.events.message import HANDLER_HEADER, PARKED_HEADER
from flu_django.events.values import clean_text
from flu_django.models.consumers import digest
from flu_django.models.deferred import DeferredEvent

_numbers = itertools.count()


def lane_column(options: QueueOptions) -> str:
    """Events that agree in this attribute, of a job or a row, are handled one after another."""
    if not options.ordered:
        return "digest"
    return "key_digest" if options.concurrency > 1 else "queue_digest"


class Job:
    # None for one that was loaded from its row.
    delivery: Delivery | None = None
    # None for a message that is no event, and then `error` says why.
    event: Event | None = None
    error: Exception | None = None
    # It has a row, or is about to get one, and so is finished by deleting that.
    is_deferred = False
    has_row = False
    # A run has had it, so its row may be out of date.
    has_run = False
    # None of its remaining handlers is to be called now.
    must_wait = False
    _digest = ""

    def __init__(self, queue: str, body: bytes, progress: Progress, *, since: float, redelivered: bool) -> None:
        """`since` is when it left the broker, in seconds since the epoch."""
        self.queue = queue
        self.body = body
        self.progress = progress
        self.redelivered = redelivered
        self.number = next(_numbers)
        self.arrived_at = time.monotonic()
        self.lane = self.key = ""
        self.subscriptions: dict[str, Subscription] = {}
        try:
            event = wire.decode(body)
            # flu-rails sends no key. Events that have neither count as one key's.
            self.key = event.key or (clean_text(f"{event.entity_name}:{event.entity_id}") if event.entity_name else "")
        except Exception as error:  # Whatever a stranger's message causes, it must not stop its queue.
            self.error = error
            return
        self.event = event
        self._assign(event, since)

    @classmethod
    def delivered(cls, queue: str, column: str, delivery: Delivery) -> Self:
        progress = Progress(only=clean_text(delivery.headers.get(HANDLER_HEADER, ""))[:255])
        job = cls(queue, delivery.body, progress, since=time.time(), redelivered=delivery.redelivered)
        job.delivery = delivery
        job.lane = getattr(job, column) if job.event else job.digest
        return job

    @classmethod
    def loaded(cls, row: DeferredEvent, column: str, *, redelivered: bool) -> Self:
        progress, since = Progress.load(row.progress), row.deferred_at.timestamp()
        job = cls(row.queue, bytes(row.body), progress, since=since, redelivered=redelivered)
        job._digest, job.lane = row.digest, getattr(row, column)
        job.is_deferred = job.has_row = True
        job.arrived_at = float("-inf")  # No batch waits for more to come.
        return job

    @property
    def digest(self) -> str:
        if not self._digest:
            retry = self.delivery.headers.get(PARKED_HEADER, "") if self.delivery else ""
            self._digest = digest(self.queue, clean_text(retry), hashlib.blake2b(self.body).hexdigest())
        return self._digest

    @property
    def key_digest(self) -> str:
        return digest(self.queue, self.key)

    @property
    def queue_digest(self) -> str:
        return digest(self.queue)

    @property
    def is_done(self) -> bool:
        return not (self.progress.tasks or self.error)

    @property
    def first_task(self) -> Task | None:
        """The one that is due first."""
        return min(list(self.progress.tasks.values()), key=lambda task: task.next_at, default=None)

    @property
    def batcher(self) -> Subscription | None:
        """The first handler that would take it together with others."""
        for handler, task in self.progress.tasks.items():
            if (subscription := self.subscriptions.get(handler)) and subscription.batch and task.may_join_batch:
                return subscription
        return None

    def _assign(self, event: Event, since: float) -> None:
        """A task for each handler that wants it. That of a handler which this worker lacks is kept."""
        progress, tasks = self.progress, self.progress.tasks
        self.subscriptions = {each.id: each for each in subscriptions.matching(self.queue, event)}
        tasks.pop(UNKNOWN_HANDLER, None)
        for handler in [progress.only] if progress.only else self.subscriptions:
            if handler not in tasks and handler not in progress.done:
                tasks[handler] = Task(handler, due=since)
        if not (tasks or progress.done):
            tasks[UNKNOWN_HANDLER] = Task(UNKNOWN_HANDLER, due=since)
