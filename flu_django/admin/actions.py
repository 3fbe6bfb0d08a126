"""Acting on stored events within one request: bounded in time, told to the user, and kept in the admin's history."""

import contextlib
import re
import time
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any, NamedTuple

from django.contrib import messages
from django.contrib.admin.models import CHANGE, DELETION, LogEntry
from django.contrib.admin.options import get_content_type_for_model
from django.http import HttpRequest

from flu_django.advice import command
from flu_django.consumers.queue.late import OvertakenError
from flu_django.events.printing import printable
from flu_django.exceptions import FluError
from flu_django.models.failures import FailedEvent, ParkedEvent
from flu_django.operations import deferred, failures, retrying
from flu_django.operations.readable import counted
from flu_django.operations.selections import Selection, Steps, Tally

# Well within the 30 s after which application servers commonly kill a request.
WORKING_SECONDS = 10.0
# Past this many events, the history gets one entry for them all.
MAX_HISTORY_ENTRIES = 100

_SHOWN_REASONS = 3


class Action(NamedTuple):
    # As the command line and the history call it.
    name: str
    past: str
    take_steps: Callable[[Selection], Steps]
    # It has a place for how many events were dealt with.
    summary: str
    flag: int = CHANGE
    level: int = messages.SUCCESS


DELETE = Action("purge", "Deleted.", failures.purge, "Deleted {}.", DELETION)
RUN = Action("run", "Run now.", deferred.run_now, f"Ended the wait of {{}}. {deferred.IN_ORDER}")
PARK = Action("park", "Parked.", deferred.park, "Parked {}.")


def retry_of(model: type[FailedEvent], *, overtaken: bool) -> Action:
    # A parked event has only been handed back, and may fail as it did before.
    level = messages.INFO if model is ParkedEvent else messages.SUCCESS
    past, summary = (
        "Retried, although overtaken." if overtaken else "Retried.",
        f"Retried {{}}. {retrying.what_follows(model)}",
    )
    return Action("retry", past, partial(retrying.retry, overtaken=overtaken), summary, level=level)


def subcommand_of(model: Any) -> str:
    """The one of `flu` that lists these events and acts on them."""
    return str(model._meta.verbose_name).removesuffix(" event")


def is_pressed(request: HttpRequest, label: str) -> bool:
    """A button's address is opened with GET where its POST met the login page. The user is then told so."""
    if request.method != "POST":
        messages.warning(request, f"Nothing was done, perhaps because you had to log in first. Press {label} again.")
    return request.method == "POST"


def perform(request: HttpRequest, action: Action, selection: Selection, gone_because: str) -> list[int]:
    """Tell the user what became of each event. Returns the numbers of those that were kept for being overtaken."""
    tally, overtaken, failure = Tally(selection), [], ""
    is_few, failed = len(selection) <= MAX_HISTORY_ENTRIES, f"{action.name.capitalize()} failed: "
    rows, texts = list(selection.rows().defer("body", "error")) if is_few else [], dict[int, str]()
    deadline = time.monotonic() + WORKING_SECONDS
    try:
        with contextlib.closing(action.take_steps(selection)) as steps:
            for step in steps:
                tally.add(step)
                overtaken += [row.pk for row, error in step.kept.items() if isinstance(error, OvertakenError)]
                if is_few:
                    texts |= dict.fromkeys(step.done, action.past) | {
                        row.pk: f"{failed}{why}" for row, why in step.kept.items()
                    }
                if time.monotonic() > deadline:
                    break
    except FluError as error:
        failure = str(error)
    _tell(request, action, selection, tally, failure)
    tell_gone(request, tally.gone, len(selection), gone_because)
    if is_few:
        entries = [(row, texts.get(row.pk) or (failure and f"{failed}{failure}")) for row in rows]
        _log_each(request, [(row, text) for row, text in entries if text], action.flag)
    elif tally.done or tally.kept or failure:
        text = " ".join(
            filter(None, [action.past, f"Kept {tally.kept.total():,} more." if tally.kept else "", failure])
        )
        log_together(request, selection.table.model, action.flag, counted(tally.done, selection.noun), text)
    return overtaken


def tell_gone(request: HttpRequest, gone: int, total: int, because: str) -> None:
    if gone == total:
        messages.warning(request, f"Nothing was done: what you selected {because} already.")
    elif gone:
        messages.warning(request, f"{gone:,} of the {total:,} selected had gone already: each {because}.")


def _tell(request: HttpRequest, action: Action, selection: Selection, tally: Tally, failure: str) -> None:
    noun = selection.noun
    if tally.done:
        messages.add_message(request, action.level, action.summary.format(counted(tally.done, noun)))
    for reason, count in (shown := tally.kept.most_common(_SHOWN_REASONS)):
        messages.error(request, f"Kept {counted(count, noun)}: {reason}")
    usage = command(subcommand_of(selection.table.model), action.name, "--help")
    if others := tally.kept.total() - sum(count for _, count in shown):
        messages.error(request, f"Kept {others:,} more for other reasons. A terminal shows each: see {usage}.")
    if failure:
        messages.error(request, f"{failure} Kept {counted(tally.left, noun)} for a later {action.name}.")
    elif tally.left:
        stopped = f"Stopped after {WORKING_SECONDS:g} s, with {tally.left:,} to go."
        messages.warning(request, f"{stopped} Do it again, or use a terminal, which has no time limit: see {usage}.")


def log(request: HttpRequest, model: Any, flag: int, subject: str, text: str) -> None:
    """An entry of the history that is about no single row."""
    _entry(request, model, flag, subject, text).save()


def _log_each(request: HttpRequest, entries: Iterable[tuple[FailedEvent, str]], flag: int) -> None:
    LogEntry.objects.bulk_create([_entry(request, row, flag, str(row), text, str(row.pk)) for row, text in entries])


def log_together(request: HttpRequest, model: Any, flag: int, subject: str, text: str) -> None:
    # Without what was searched for: it may be the key of somebody who is being erased.
    filters = [f"{name}={value!r}" for name, value in request.GET.items() if name not in ("q", "key", "p", "o")]
    log(request, model, flag, subject, f"{text} Filters: {', '.join(filters) or 'none'}.")


def _entry(request: HttpRequest, model: Any, flag: int, subject: str, text: str, row: str | None = None) -> LogEntry:
    """The list of recent actions shows no message, so the title starts with the first words of it."""
    deed = re.split("[.:,]", text)[0]
    return LogEntry(
        user_id=request.user.pk,
        content_type_id=get_content_type_for_model(model).pk,
        object_id=row,
        object_repr=printable(f"{deed}: {subject}")[:200],
        action_flag=flag,
        change_message=text,
    )
