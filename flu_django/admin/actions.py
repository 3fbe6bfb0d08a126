"""Acting on stored events within one request: bounded in time, told to the user, and kept in the admin's history."""

import contextlib
import time
from collections import Counter
from collections.abc import Iterable
from typing import Any

from django.contrib import messages
from django.contrib.admin.models import CHANGE, DELETION, LogEntry
from django.contrib.admin.options import get_content_type_for_model
from django.http import HttpRequest

from flu_django.events.printing import printable
from flu_django.exceptions import FluError
from flu_django.models.failures import FailedEvent, ParkedEvent
from flu_django.operations import deferred, failures, retrying
from flu_django.operations.failures import Rows
from flu_django.operations.readable import counted, gist

# Well within the 30 s after which application servers commonly kill a request.
WORKING_SECONDS = 10.0
# Past this many events, the history gets one entry for them all.
MAX_HISTORY_ENTRIES = 100


def is_pressed(request: HttpRequest, label: str) -> bool:
    """A button's address is opened with GET where its POST met the login page. The user is then told so."""
    if request.method != "POST":
        messages.warning(request, f"Nothing was done, perhaps because you had to log in first. Press {label} again.")
    return request.method == "POST"


def retry(request: HttpRequest, rows: Rows) -> None:
    noun, total = rows.model._meta.verbose_name, rows.count()
    sent, refusals, failure = 0, Counter[str](), ""
    # What the history is to say of each, if they are few.
    texts = dict.fromkeys(rows.defer("body", "error"), "") if total <= MAX_HISTORY_ENTRIES else {}
    deadline = time.monotonic() + WORKING_SECONDS
    try:
        with contextlib.closing(retrying.retry(rows)) as batches:
            for batch in batches:
                sent += sum(error is None for _, error in batch)
                refusals.update(gist(str(error), 300) for _, error in batch if error)
                texts |= {
                    row: f"Retry failed: {error}" if error else "Retried." for row, error in batch if row in texts
                }
                if time.monotonic() > deadline:
                    _tell_unfinished(request, rows, total - sent - refusals.total(), "retry")
                    break
    except FluError as error:
        failure = f"Retry failed: {error}"
        messages.error(request, f"{error} Kept {counted(total - sent - refusals.total(), noun)} for a later retry.")
    if sent:
        # A parked event has only been handed back, and may fail as it did before.
        level = messages.INFO if rows.model is ParkedEvent else messages.SUCCESS
        messages.add_message(request, level, f"Retried {counted(sent, noun)}. {retrying.what_follows(rows.model)}")
    for refusal, count in refusals.most_common(3):
        messages.error(request, f"Kept {counted(count, noun)}: {refusal}")
    if not (sent or refusals or failure):
        messages.warning(request, "Nothing was sent: somebody else has retried or deleted that meanwhile.")
    _log_each(request, [(row, text or failure) for row, text in texts.items() if text or failure], CHANGE)
    if total > MAX_HISTORY_ENTRIES:
        text = f"Retried; {refusals.total():,} more were refused. {failure}".strip()
        log_together(request, rows, CHANGE, counted(sent, noun), text)


def delete(request: HttpRequest, rows: Rows) -> None:
    noun, total = rows.model._meta.verbose_name, rows.count()
    if total <= MAX_HISTORY_ENTRIES:
        _log_each(request, [(row, "") for row in rows.defer("body", "error")], DELETION)
    deleted = _count_in_time(request, rows, total, "purge", failures.purge(rows))
    messages.success(request, f"Deleted {counted(deleted, noun)}.")
    if total > MAX_HISTORY_ENTRIES:
        log_together(request, rows, DELETION, counted(deleted, noun), "Deleted.")


def run(request: HttpRequest, rows: Rows) -> None:
    noun, total = rows.model._meta.verbose_name, rows.count()
    if total <= MAX_HISTORY_ENTRIES:
        _log_each(request, [(row, "Run now.") for row in rows.defer("body", "error")], CHANGE)
    hastened = _count_in_time(request, rows, total, "run", deferred.run_now(rows))
    messages.success(request, f"Ended the wait of {counted(hastened, noun)}. {deferred.IN_ORDER}")
    if total > MAX_HISTORY_ENTRIES:
        log_together(request, rows, CHANGE, counted(hastened, noun), "Run now.")


def park(request: HttpRequest, rows: Rows) -> None:
    noun, total = rows.model._meta.verbose_name, rows.count()
    parked, kept, deadline = 0, 0, time.monotonic() + WORKING_SECONDS
    with contextlib.closing(deferred.park(rows)) as steps:
        for moved, left in steps:
            parked, kept = parked + len(moved), kept + left
            if total <= MAX_HISTORY_ENTRIES:
                _log_each(request, [(row, "Parked.") for row in moved], CHANGE)
            if time.monotonic() > deadline:
                _tell_unfinished(request, rows, total - parked - kept, "park")
                break
    if parked:
        messages.success(request, f"Parked {counted(parked, noun)}.")
    if kept:
        messages.error(request, f"Kept {counted(kept, noun)}. {deferred.IN_HAND}")
    if total > MAX_HISTORY_ENTRIES and parked:
        log_together(request, rows, CHANGE, counted(parked, noun), "Parked.")


def log(request: HttpRequest, model: Any, flag: int, subject: str, text: str) -> None:
    """An entry of the history that is about no single row."""
    _entry(request, model, flag, subject, text).save()


def _count_in_time(request: HttpRequest, rows: Rows, total: int, action: str, steps: Iterable[int]) -> int:
    """Take steps until the time is up, and say how many rows they dealt with."""
    done, deadline = 0, time.monotonic() + WORKING_SECONDS
    for count in steps:
        done += count
        if time.monotonic() > deadline:
            _tell_unfinished(request, rows, total - done, action)
            break
    return done


def _tell_unfinished(request: HttpRequest, rows: Rows, left: int, action: str) -> None:
    if left > 0:
        command = rows.model._meta.model_name.removesuffix("event")
        messages.warning(
            request,
            f"Stopped after {WORKING_SECONDS:g} s, with {left:,} to go. Do it again, or use the `{action}` command of "
            f"manage.py flu {command}, which has no time limit.",
        )


def _log_each(request: HttpRequest, entries: Iterable[tuple[FailedEvent, str]], flag: int) -> None:
    LogEntry.objects.bulk_create([_entry(request, row, flag, str(row), text, str(row.pk)) for row, text in entries])


def log_together(request: HttpRequest, rows: Rows, flag: int, subject: str, text: str) -> None:
    # Without what was searched for: it may be the key of somebody who is being erased.
    filters = [f"{name}={value!r}" for name, value in request.GET.items() if name not in ("q", "key", "p", "o")]
    log(request, rows.model, flag, subject, f"{text} Filters: {', '.join(filters) or 'none'}.")


def _entry(request: HttpRequest, model: Any, flag: int, subject: str, text: str, row: str | None = None) -> LogEntry:
    return LogEntry(
        user_id=request.user.pk,
        content_type_id=get_content_type_for_model(model).pk,
        object_id=row,
        object_repr=printable(subject)[:200],
        action_flag=flag,
        change_message=text,
    )
