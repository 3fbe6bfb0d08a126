"""What follows for an event that could not be handled: a later attempt, or parking."""

import logging
import time

from django.db import Error, connections, router

from flu_django.advice import command
from flu_django.conf import QUICK_ATTEMPTS, TRYING_SECONDS, QueueOptions
from flu_django.consumers.handlers import handling
from flu_django.consumers.handlers.calls import OverrunError
from flu_django.consumers.handlers.subscriptions import Subscription
from flu_django.consumers.queue import bindings, parking
from flu_django.consumers.queue.jobs import Job
from flu_django.consumers.queue.parking import CrashedError, UnmatchedError
from flu_django.consumers.queue.progress import UNKNOWN_HANDLER, Task
from flu_django.db.outages import close_connections
from flu_django.delivery.retries import retry_delay
from flu_django.events.event import Event
from flu_django.exceptions import Park, Retry
from flu_django.models.failures import ParkedEvent

logger = logging.getLogger("flu_django")

Reason = ParkedEvent.Reason

# How long an event waits for a worker that has its handler.
DEPLOY_SECONDS = 3600.0
_MIN_RECHECK_SECONDS, _MAX_RECHECK_SECONDS = 1.0, 300.0
_MAX_DELAY_SECONDS = 100 * 365 * 86400  # Much more could not be shown as a date.
_MIN_SLOW_DELAY_SECONDS = 1.0  # Or a delay of 0 would never add up to a day.
# A database that restarts can be back before anyone looks. But a handler may also lose its connection every time.
_FORGIVEN_LOST_CONNECTIONS = 3


def raise_unless_to_blame(subscription: Subscription, task: Task, error: BaseException) -> None:
    """Raise a database's error if the handler may have failed because that was down. Then no attempt is spent."""
    if isinstance(error, handling.InboxError):
        raise error
    if isinstance(error, OverrunError) and error.database_was_silent:
        error = handling.ConnectionLostError("The database did not answer while the handler ran.")
    broken = _broken_databases()
    # The handler may have left any connection in a transaction, except the one that has been rolled back for it.
    close_connections(spare=subscription.using if subscription.atomic and not broken else None)
    _require_databases({subscription.using, router.db_for_write(ParkedEvent), *broken})
    lost = isinstance(error, handling.ConnectionLostError) or (broken and isinstance(error, Error))
    if lost and task.lost_connections < _FORGIVEN_LOST_CONNECTIONS:
        task.lost_connections += 1
        raise error


def spend_attempt(job: Job, event: Event, task: Task, error: BaseException, options: QueueOptions) -> None:
    task.attempts += 1
    if isinstance(error, Park) or _is_used_up(task, options):
        task.fatal = error
        park(job, task, Reason.FAILED, error)
        return
    delay = retry_delay(task.attempts, options.retry_delay, options.max_retry_delay)
    if isinstance(error, Retry) and error.after is not None:
        delay = error.after
    if options.max_attempts is None and task.attempts >= QUICK_ATTEMPTS:
        delay = max(delay, _MIN_SLOW_DELAY_SECONDS)
    delay = min(delay, _MAX_DELAY_SECONDS)
    task.due, task.waited, task.error = time.time() + delay, task.waited + delay, parking.describe(error)
    logger.warning(
        "%s failed on event %r (attempt %d%s); it will be tried again in %g s.",
        task.handler,
        event.id,
        task.attempts,
        f" of {options.max_attempts}" if options.max_attempts else "",
        delay,
        exc_info=None if isinstance(error, Retry | OverrunError) else error,
        extra={"event_id": event.id, "routing_key": event.routing_key, "queue": job.queue},
    )


def _is_used_up(task: Task, options: QueueOptions) -> bool:
    """It goes by the delays and not by the clock, so a pause or a stopped worker uses nothing up."""
    if options.max_attempts is not None:
        return task.attempts >= options.max_attempts
    return task.attempts >= QUICK_ATTEMPTS and task.waited >= TRYING_SECONDS


def await_deploy(job: Job, event: Event, task: Task) -> None:
    """For a task whose handler this worker lacks. It is parked unless another version of the code may have that."""
    now, waited = time.time(), time.time() - task.due
    if task.handler == UNKNOWN_HANDLER:
        why = f"No handler of {job.queue!r} wants this event."
        awaited = bindings.awaited_bindings(job.queue, event)
        if awaited and waited >= DEPLOY_SECONDS:  # Or a removed handler would keep the queue an hour behind for good.
            bindings.stop_awaiting(awaited)
        if not awaited and job.progress.is_replay:  # The queue would never have been sent this one.
            job.progress.finish(task)
            return
        is_expected = bool(awaited)
    else:
        why = f"No handler {task.handler!r} of {job.queue!r} wants this event. If it was renamed, pass that as its id=."
        is_expected = task.attempts > 0 or not job.progress.only
    if not is_expected or waited >= DEPLOY_SECONDS:
        park(job, task, Reason.UNMATCHED, UnmatchedError(why))
        return
    task.recheck = now + min(max(waited, _MIN_RECHECK_SECONDS), _MAX_RECHECK_SECONDS, DEPLOY_SECONDS - waited)
    task.error = task.error or why
    if not job.has_row:
        logger.warning(
            "No handler here wants event %r (%r), so it waits up to an hour for a newer worker of queue %r. "
            "If its handler was removed, run %s.",
            event.id,
            event.routing_key,
            job.queue,
            command("declare", "--prune"),
            extra={"event_id": event.id, "routing_key": event.routing_key, "queue": job.queue},
        )


def park_crashed(job: Job, task: Task, deaths: int) -> None:
    error = CrashedError(f"{deaths} workers ended while {task.handler} was handling this event.")
    task.attempts = deaths
    park(job, task, Reason.CRASHED, error)


def park_undecodable(job: Job) -> None:
    assert job.error is not None
    routing_key = job.delivery.routing_key if job.delivery else ""
    parking.park(job.queue, job.body, None, Reason.UNDECODABLE, job.error, routing_key=routing_key)
    job.error = None
    job.progress.tasks.clear()


def park(job: Job, task: Task, reason: Reason, error: BaseException) -> None:
    fields = {"handler": task.handler, "attempts": task.attempts, "overtaken_by": job.progress.overtaken_by}
    parking.park(job.queue, job.body, job.event, reason, error, job.progress.parked_row, **fields)
    job.progress.finish(task)


def _broken_databases() -> list[str]:
    troubled = [connection for connection in connections.all(initialized_only=True) if connection.errors_occurred]
    return [each.alias for each in troubled if each.connection is None or not each.is_usable()]


def _require_databases(aliases: set[str]) -> None:
    for alias in aliases:
        with connections[alias].cursor() as cursor:
            cursor.execute("SELECT 1")  # A pooler accepts connections for a database that is down.
