"""A delivered message on its way to an ack: attempts, retries and parking."""

import contextlib
import logging
import time
from dataclasses import dataclass

from django.db import Error, connections, router

from flu_django.broker.protocol import Delivery
from flu_django.conf import QueueOptions
from flu_django.consumers import crashes, handling, subscriptions
from flu_django.consumers.parking import CrashedError, UnmatchedError, park
from flu_django.consumers.subscriptions import Subscription
from flu_django.db.trouble import close_connections
from flu_django.delivery.retries import retry_delay
from flu_django.events import wire
from flu_django.events.event import Event
from flu_django.exceptions import InvalidEventError
from flu_django.models.failures import ParkedEvent

logger = logging.getLogger("flu_django")

Reason = ParkedEvent.Reason

_GATE_SECONDS = 0.2
# A database that restarts can be back before anyone looks. But a handler may also lose its connection every time.
_FORGIVEN_LOST_CONNECTIONS = 3


@dataclass(slots=True, eq=False)
class _Task:
    """One handler's share of a job."""

    subscription: Subscription
    attempts: int = 0
    lost_connections: int = 0
    error: BaseException | None = None
    # How many workers died while they ran it, once that has been looked up.
    deaths: int | None = None
    succeeded: bool = False
    due_at: float = float("-inf")


class Job:
    __slots__ = ("_error", "_tasks", "delivery", "event", "key")

    def __init__(self, delivery: Delivery) -> None:
        self.delivery = delivery
        self.event: Event | None = None
        # What must be handled in order. Events that have no key count as one key's.
        self.key: str | None = None
        self._tasks: list[_Task] | None = None
        try:
            self.event = event = wire.decode(delivery.body)
        except InvalidEventError as error:
            self._error = error
            return
        self.key = event.key or (event.entity_name and f"{event.entity_name}:{event.entity_id}")  # As from flu-rails.

    def advance(self, queue: str, options: QueueOptions) -> float | None:
        """Try each unfinished handler once. Returns the seconds until the next round, or None for an ack.

        Raises a database's error while that is down, and then no attempt is spent.
        """
        body, event = self.delivery.body, self.event
        if event is None:
            park(queue, body, None, Reason.UNDECODABLE, self._error, routing_key=self.delivery.routing_key)
            return None
        if self._tasks is None:
            if not (matching := subscriptions.matching(queue, event)):
                park(queue, body, event, Reason.UNMATCHED, UnmatchedError(f"No handler of {queue!r} wants this event."))
                return None
            self._tasks = [_Task(subscription) for subscription in matching]
        for task in list(self._tasks):
            if task.due_at <= time.monotonic() and self._settle(task, event, options):
                self._tasks.remove(task)
        return max(0, min(task.due_at for task in self._tasks) - time.monotonic()) if self._tasks else None

    @property
    def has_begun(self) -> bool:
        return bool(self._tasks)

    def continue_from(self, earlier: "Job") -> None:
        """Keep the attempts of an earlier delivery. The broker takes back an event whose retries last too long."""
        self._tasks = earlier._tasks

    def _settle(self, task: _Task, event: Event, options: QueueOptions) -> bool:
        """Says whether this handler is done with the event."""
        subscription, redelivered = task.subscription, self.delivery.redelivered
        name, task.due_at = (subscription, event.id), time.monotonic() + _GATE_SECONDS
        if crashes.gate.is_running(name):  # For an earlier delivery, whose row would look like a death.
            return False
        if task.deaths is None:
            task.deaths = crashes.count_deaths(subscription, event) if redelivered else 0
        if crashes.is_proven(task.deaths, options):
            error = CrashedError(f"{task.deaths + 1} workers ended while {subscription.id} was handling this event.")
            self._park(task, Reason.CRASHED, error, task.deaths + 1)
            crashes.forget(subscription, event)
            return True
        if not crashes.gate.enter(name, alone=task.deaths > 0):
            return False
        with contextlib.ExitStack() as afterwards:
            afterwards.callback(crashes.gate.leave, name)
            if redelivered:
                afterwards.enter_context(crashes.attempting(subscription, event, task.deaths))
                task.deaths = 0
            if not task.succeeded and task.attempts < options.max_attempts:
                self._attempt(task, event, options)
        if task.error and task.attempts >= options.max_attempts:
            self._park(task, Reason.FAILED, task.error, task.attempts)
        return task.error is None or task.attempts >= options.max_attempts

    def _attempt(self, task: _Task, event: Event, options: QueueOptions) -> None:
        subscription = task.subscription
        try:
            handling.run(subscription, event, self.delivery.body)
        except handling.InboxError:
            raise
        except BaseException as error:  # A handler's sys.exit() is a failure like any other.
            broken = _broken_databases()
            _require_databases({subscription.using, router.db_for_write(ParkedEvent), *broken})
            lost = isinstance(error, handling.ConnectionLostError) or (broken and isinstance(error, Error))
            if lost and task.lost_connections < _FORGIVEN_LOST_CONNECTIONS:
                task.lost_connections += 1
                raise
            task.attempts, task.error = task.attempts + 1, error
            if task.attempts < options.max_attempts:
                task.due_at = time.monotonic() + retry_delay(task.attempts, options.retry_delay)
                _log_failure(task, event, options)
        else:
            task.succeeded, task.error = True, None

    def _park(self, task: _Task, reason: Reason, error: BaseException, attempts: int) -> None:
        queue, handler = task.subscription.queue, task.subscription.id
        park(queue, self.delivery.body, self.event, reason, error, handler=handler, attempts=attempts)


def _broken_databases() -> list[str]:
    troubled = [connection for connection in connections.all(initialized_only=True) if connection.errors_occurred]
    return [each.alias for each in troubled if each.connection is None or not each.is_usable()]


def _require_databases(aliases: set[str]) -> None:
    """Raise if one is down, since that may be why the handler failed."""
    close_connections()
    for alias in aliases:
        with connections[alias].cursor() as cursor:
            cursor.execute("SELECT 1")  # A pooler accepts connections for a database that is down.


def _log_failure(task: _Task, event: Event, options: QueueOptions) -> None:
    logger.warning(
        "%s failed on event %r (attempt %d of %d); it will be tried again in %g s.",
        task.subscription.id,
        event.id,
        task.attempts,
        options.max_attempts,
        retry_delay(task.attempts, options.retry_delay),
        exc_info=task.error,
        extra={"event_id": event.id, "routing_key": event.routing_key, "queue": task.subscription.queue},
    )
