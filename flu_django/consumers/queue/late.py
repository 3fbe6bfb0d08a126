"""Keeps an event that is sent again from undoing a newer one or being handled twice, unless that was asked for."""

from collections.abc import Sequence

from flu_django.consumers.handlers import inbox
from flu_django.consumers.handlers.subscriptions import Subscription, matching
from flu_django.consumers.queue import outcomes, parking
from flu_django.consumers.queue.jobs import Job
from flu_django.db.tables import chunks, own_rows_of
from flu_django.events.event import Event
from flu_django.exceptions import FluError, Park
from flu_django.models.failures import ParkedEvent, stored_key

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
        return could_undo(row, old) and not (row.handler and may_follow)

    if not parking.parked_keys.are_none():
        parking.parked_keys.mark(events, counts, queue=subscription.queue)


def screen(subscription: Subscription, jobs: Sequence[Job]) -> int:
    """The turn of these has come. Returns how many of the first may run together. If none, the first was too late.

    One that is in doubt runs first or not at all, since those ahead of it may yet overtake it.
    """
    if parking.parked_keys.are_none() and not any(job.progress.is_replay or job.progress.parked_row for job in jobs):
        return len(jobs)
    rows = _parked_before(subscription, jobs)
    for place, job in enumerate(jobs):
        is_in_doubt = job in rows or _is_too_old(subscription, job)
        if is_in_doubt and (place or not _admit(subscription, job, rows.get(job))):
            return place
    return len(jobs)


def prune() -> None:
    """A retry that never had its turn, as in a queue that was deleted, is a parked event again."""
    rows = own_rows_of(ParkedEvent.with_retried).filter(retried_at__lt=inbox.horizon())
    rows.filter(body=b"").only("pk").delete()
    rows.update(retried_at=None)


def _parked_before(subscription: Subscription, jobs: Sequence[Job]) -> dict[Job, ParkedEvent]:
    """Besides its retry, a parked event comes again in a replay, or after a worker died before its ack."""
    keys = parking.parked_keys.among({stored_key(job.key) for job in jobs if job.key})
    suspects = [
        (job, event.id)
        for job in jobs
        if (job.progress.parked_row or (keys and stored_key(job.key) in keys))
        and not (job.progress.again or job.progress.overtaken_by)
        and (event := job.event)
        and subscription.minds_order(event)
    ]
    if not suspects:
        return {}
    rows = own_rows_of(ParkedEvent.with_retried).filter(queue=subscription.queue, handler__in=["", subscription.id])
    ids = (event_id for _, event_id in suspects)
    found = {row.event_id: row for part in chunks(ids) for row in rows.filter(event_id__in=part).order_by("pk")}
    return {job: found[event_id] for job, event_id in suspects if event_id in found}


def _is_too_old(subscription: Subscription, job: Job) -> bool:
    progress, event = job.progress, job.event
    if not (event and progress.is_replay and subscription.atomic) or progress.again:
        return False
    is_doubtful = not progress.tasks[subscription.id].attempts and subscription.minds_order(event)
    return is_doubtful and inbox.has_forgotten(event) and not inbox.has(subscription, event)


def _admit(subscription: Subscription, job: Job, row: ParkedEvent | None) -> bool:
    progress, task = job.progress, job.progress.tasks[subscription.id]
    if row is None:
        outcomes.park(job, task, ParkedEvent.Reason.FAILED, Park(_TOO_OLD))
        return False
    is_its_retry = row.pk == progress.parked_row
    if row.body and not row.overtaken_by:
        if is_its_retry:
            row.delete()
        return True
    if row.body and is_its_retry:  # One without a body is what `flu forget` has left.
        _park_again(row, job.event)
    for each in [task] if row.handler else list(progress.tasks.values()):
        progress.finish(each)
    return False


def _park_again(row: ParkedEvent, event: Event | None) -> None:
    """As a new row, since the retry may be about to put the old one out of sight."""
    again = parking.make_row(
        row.queue, bytes(row.body), event, row.reason, row.error, handler=row.handler, attempts=row.attempts
    )
    parking.store(again, replaces=row.pk)
    parking.announce(again, event, OvertakenError(f"Event {row.overtaken_by!r} was handled ahead of its retry."))


def _recipients(row: ParkedEvent, event: Event) -> list[Subscription]:
    return [each for each in matching(row.queue, event).values() if row.handler in ("", each.id)]
