"""Keeps an event that is sent again from undoing a newer one or being handled twice, unless that was asked for."""

from collections.abc import Sequence

from flu_django.consumers import inbox, outcomes, parking
from flu_django.consumers.jobs import Job
from flu_django.consumers.subscriptions import Subscription, matching
from flu_django.db.tables import own_rows_of
from flu_django.events.event import Event
from flu_django.exceptions import FluError, Park
from flu_django.models.failures import ParkedEvent

_TOO_OLD = "It was replayed without --again, and is older than INBOX_DAYS, so it may have been handled before."


class OvertakenError(FluError):
    """A later event of the same key has gone ahead of this one."""


def could_undo(row: ParkedEvent, event: Event) -> bool:
    """Whether a retry of the row could undo a later event. Without its handlers, nobody can say otherwise."""
    recipients = _recipients(row, event)
    return bool(row.key) and (not recipients or any(each.minds_order(event) for each in recipients))


def note_handled(subscription: Subscription, events: Sequence[Event]) -> None:
    """Mark the parked events that these have passed. Call it before their ack, so that a crash skips none."""

    def counts(row: ParkedEvent, old: Event, new: Event) -> bool:
        # Another handler that wants the later event too may yet fail on that, and then get both in their order.
        may_follow = any(
            each.id != subscription.id and each.id in matching(row.queue, new) for each in _recipients(row, old)
        )
        return row.queue == subscription.queue and could_undo(row, old) and not (row.handler and may_follow)

    parking.parked_keys.mark(events, counts)


def screen(job: Job, event: Event) -> None:
    """The job's turn has come. Park it if it is too late."""
    progress = job.progress
    if progress.parked_row:
        rows = own_rows_of(ParkedEvent.with_retried).filter(pk=progress.parked_row, queue=job.queue, event_id=event.id)
        if row := rows.exclude(overtaken_by="").first():
            _park_again(job, event, row)
        rows.delete()
        progress.parked_row = 0
    for task in list(progress.tasks.values()) if progress.is_replay else ():
        is_doubtful = not task.attempts and job.may_be_late(task.handler)
        if is_doubtful and (each := job.subscriptions[task.handler]).atomic and not inbox.has(each, event):
            outcomes.park(job, task, ParkedEvent.Reason.FAILED, Park(_TOO_OLD))


def prune() -> None:
    """The rows of retries that never had their turn, as in a queue that was deleted."""
    own_rows_of(ParkedEvent.with_retried).filter(retried_at__lt=inbox.horizon()).only("pk").delete()


def _park_again(job: Job, event: Event, row: ParkedEvent) -> None:
    """As a new row, since the retry may be about to put the old one out of sight."""
    fields = {"handler": row.handler, "attempts": row.attempts, "overtaken_by": row.overtaken_by}
    parking.store(again := parking.make_row(job.queue, job.body, event, row.reason, row.error, **fields))
    parking.announce(again, event, OvertakenError(f"Event {row.overtaken_by!r} was handled ahead of its retry."))
    for task in list(job.progress.tasks.values()):
        job.progress.finish(task)


def _recipients(row: ParkedEvent, event: Event) -> list[Subscription]:
    return [each for each in matching(row.queue, event).values() if row.handler in ("", each.id)]
