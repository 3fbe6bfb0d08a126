"""An event in a worker's hands, delivered from its queue or loaded from the deferred events."""

import hashlib
import itertools
import time
import uuid
from collections.abc import Mapping
from typing import Self

from flu_django.broker.database.rows import QueuedRow
from flu_django.broker.protocol import Delivery
from flu_django.conf import QueueOptions, get_settings
from flu_django.consumers.handlers.subscriptions import Subscription, matching, registry
from flu_django.consumers.queue.progress import UNKNOWN_HANDLER, Progress, Task
from flu_django.events import wire
from flu_django.events.event import Event, key_of_event
from flu_django.events.message import PARKED_HEADER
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
    # Those that want it, by id.
    subscriptions: Mapping[str, Subscription] = {}
    # It has a row, or is about to get one, and so is finished by deleting that.
    is_deferred = False
    has_row = False
    # Without a broker: the id of the row that it was delivered from. To defer the job is to move that row.
    queued_row = 0
    # A run has had it, so its row may be out of date.
    has_run = False
    # None of its remaining handlers is to be called now.
    must_wait = False
    # It gets a row of its own even if it repeats a message that has one.
    is_never_merged = False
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
        try:
            event = wire.decode(body)
            self.key = key_of_event(event)
        except Exception as error:  # Whatever a stranger's message causes, it must not stop its queue.
            self.error = error
            return
        self.event = event
        self._assign(event, since)

    @classmethod
    def loaded(cls, row: DeferredEvent, *, redelivered: bool) -> Self:
        progress, since = Progress.load(row.progress), row.deferred_at.timestamp()
        job = cls(row.queue, bytes(row.body), progress, since=since, redelivered=redelivered)
        job._digest, job.lane = row.digest, row.lane
        job.is_deferred = job.has_row = True
        return job

    @property
    def digest(self) -> str:
        if not self._digest:
            retry = self.delivery.headers.get(PARKED_HEADER, "") if self.delivery else ""
            occasion = uuid.uuid4().hex if self.is_never_merged else clean_text(retry) + self.progress.again
            self._digest = digest(self.queue, occasion, hashlib.blake2b(self.body).hexdigest())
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
        self.subscriptions = matching(self.queue, event)
        tasks.pop(UNKNOWN_HANDLER, None)
        for handler in [progress.only] if progress.only else self.subscriptions:
            if handler not in tasks and handler not in progress.done:
                tasks[handler] = Task(handler, 0, since)
        if not (tasks or progress.done):
            tasks[UNKNOWN_HANDLER] = Task(UNKNOWN_HANDLER, due=since)


class JobMaker:
    """Makes jobs of one queue's deliveries."""

    def __init__(self, queue: str) -> None:
        options = get_settings().queue(queue)
        self._queue = queue
        self._column = lane_column(options)
        self._only_lane = digest(queue) if self._column == "queue_digest" else ""
        # Repeats come as a run of old events. Without an inbox, those that were handled are handled again, and if the
        # others were then dropped for having rows, the key would end on an old event.
        self._never_merges = options.ordered and not all(each.atomic for each in registry.get(queue, ()))

    def job_of(self, delivery: Delivery) -> Job:
        progress = Progress.from_headers(delivery.headers) if delivery.headers else Progress()
        return self._make(delivery, progress)

    def job_of_row(self, row: QueuedRow, *, redelivered: bool) -> Job:
        delivery = Delivery(row.id, row.routing_key, row.body, redelivered, {})
        job = self._make(delivery, Progress.load(row.progress), row.digest)
        job.queued_row = row.id
        return job

    def _make(self, delivery: Delivery, progress: Progress, row_digest: str = "") -> Job:
        job = Job(self._queue, delivery.body, progress, since=time.time(), redelivered=delivery.redelivered)
        job._digest = row_digest
        job.delivery, job.is_never_merged = delivery, self._never_merges
        job.lane = (self._only_lane or getattr(job, self._column)) if job.event else job.digest
        return job
