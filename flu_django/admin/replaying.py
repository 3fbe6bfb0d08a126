"""Replaying a selection of recorded events: the question, and what follows the answer."""

import contextlib
import time

from django import forms
from django.contrib import messages
from django.contrib.admin.models import CHANGE
from django.http import HttpRequest, HttpResponse

from flu_django.admin import actions
from flu_django.admin.base import EventAdmin
from flu_django.admin.listing import MAX_LISTED
from flu_django.advice import command
from flu_django.conf.rules import NAME
from flu_django.consumers.handlers import subscriptions
from flu_django.events.printing import printable
from flu_django.exceptions import FluError
from flu_django.history.replay import Replay, new_replay_id
from flu_django.models import RecordedEvent
from flu_django.operations.readable import counted
from flu_django.operations.selections import Rows, Selection
from flu_django.workers import claims

_USE_THE_COMMAND = f"A terminal has no such limit: see {command('replay', '--help')}."
# For so long, a form that is posted twice sends its events once.
_ANSWERED_SECONDS = 3600.0


class ReplayForm(forms.Form):
    queue = forms.CharField(
        widget=forms.TextInput({"list": "flu-queues", "autocomplete": "off"}),
        help_text="One of this project's queues, or another service's. No other queue gets these events.",
    )
    again = forms.BooleanField(
        label="Handle them again",
        required=False,
        help_text="Without this, each handler skips the events that it has handled before.",
    )
    replay_id = forms.RegexField(r"^[0-9a-f]{1,32}\Z", widget=forms.HiddenInput)

    def clean_queue(self) -> str:
        if not NAME.accepts(queue := str(self.cleaned_data["queue"])):
            raise forms.ValidationError(f"A queue's name is {NAME.wanted}.")
        return queue


def ask_or_replay(model_admin: EventAdmin, request: HttpRequest, rows: Rows) -> HttpResponse | None:
    queues = sorted(subscriptions.registry)
    if (selection := model_admin.answered(request)) is not None:
        if (form := ReplayForm(request.POST)).is_valid() and (replay := _prepare(request, form, selection)):
            actions.tell_gone(request, len(selection) - replay.rows.count(), len(selection), model_admin.gone_because)
            _send(request, replay)
            return None
    elif rows.values("pk")[MAX_LISTED:].first():
        messages.error(request, f"Nothing was sent: a replay here takes {MAX_LISTED:,} events. {_USE_THE_COMMAND}")
        return None
    elif selection := model_admin.selected(request, rows):
        form = ReplayForm(initial={"queue": queues[0] if len(queues) == 1 else "", "replay_id": new_replay_id()})
    else:
        return None
    return model_admin.ask_first(request, selection, "replay_selected", "Replay {}?", form=form, queues=queues)


def _prepare(request: HttpRequest, form: ReplayForm, selection: Selection) -> Replay | None:
    """None if the form now says what stands in the way."""
    answers = form.cleaned_data
    replay = Replay(selection.rows(), answers["queue"], again=answers["again"], replay_id=answers["replay_id"])
    if risk := replay.find_risk():
        form.add_error("again", f"{risk} Select newer events, or have these all handled again.")
    try:
        replay.require_queue()
    except FluError as error:
        form.add_error("queue", printable(str(error)))
        subject = counted(len(selection), "recorded event")
        actions.log_together(request, RecordedEvent, CHANGE, subject, printable(f"Replay failed: {error}"))
    return None if form.errors else replay


def _send(request: HttpRequest, replay: Replay) -> None:
    if not claims.take([f"replay {replay.id} {replay.queue} {replay.again}"], _ANSWERED_SECONDS):
        messages.warning(request, "This replay has been started already, so nothing more was sent.")
        return
    total, deadline, why = replay.rows.count(), time.monotonic() + actions.WORKING_SECONDS, ""
    try:
        with contextlib.closing(replay.steps()) as steps:
            if any(time.monotonic() > deadline for _ in steps):
                why = f"The admin works for {actions.WORKING_SECONDS:g} s at a time. {_USE_THE_COMMAND}"
    except FluError as error:
        why = str(error)
    text = printable(replay.describe())
    if why and (left := total - replay.sent - replay.passed_over) > 0:
        text += printable(f" The replay stopped before the last {counted(left, 'event')}. {why}")
        messages.error(request, text)
    else:
        messages.add_message(request, messages.SUCCESS if replay.sent else messages.WARNING, text)
    actions.log_together(request, RecordedEvent, CHANGE, counted(replay.sent, "recorded event"), f"Replayed. {text}")
