"""Filters and tags for the package's own pages."""

import contextlib
import re
from itertools import islice
from typing import Any

from django import template
from django.db.models import Model
from django.urls import NoReverseMatch, reverse
from django.utils.html import escape
from django.utils.safestring import SafeString, mark_safe

from flu_django.events import printing
from flu_django.events.event import Event
from flu_django.operations import readable

register = template.Library()
for _filter in (readable.actor_of, readable.ago, readable.duration, readable.local_time):
    register.filter(_filter)


@register.filter
def printable(value: object) -> str:
    return printing.printable(str(value))


@register.filter
def dotted(name: object) -> SafeString:
    """Lets a line break after a dot of the name, so that it need not break inside a word."""
    return mark_safe(escape(printable(name)).replace(".", ".<wbr>"))


@register.filter
def lines_of(event: Event, limit: int) -> list[readable.Line]:
    return list(islice(readable.lines_of(event), limit))


@register.filter
def with_code(advice: str) -> SafeString:
    return mark_safe(re.sub("`([^`]+)`", r"<code>\1</code>", escape(printable(advice))))


@register.simple_tag(takes_context=True)
def flu_url(context: Any, subject: Model | str | None) -> str:
    """The page of a stored event, or the list of the model with this name. Empty if the user may not open it."""
    request = context["request"]
    name, page, arguments = (
        (subject._meta.model_name, "change", [subject.pk])
        if isinstance(subject, Model)
        else (subject, "changelist", [])
    )
    if subject and request.user.has_perm(f"flu_django.view_{name}"):
        with contextlib.suppress(NoReverseMatch):  # This site may lack those pages.
            return reverse(f"admin:flu_django_{name}_{page}", args=arguments, current_app=request.current_app)
    return ""
