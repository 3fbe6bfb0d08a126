"""What the lists and detail pages of abandoned, parked and deferred events share."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from django.contrib import admin
from django.core.exceptions import PermissionDenied
from django.db.models import Q
from django.http import HttpRequest, HttpResponse
from django.urls import URLPattern, path
from django.utils.html import format_html

from flu_django.admin import actions, listing
from flu_django.admin.base import EventAdmin
from flu_django.db.tables import own_rows
from flu_django.events import wire
from flu_django.events.printing import printable, printable_lines
from flu_django.exceptions import InvalidEventError
from flu_django.operations import failures, readable
from flu_django.operations.failures import Rows


class Button(NamedTuple):
    """On an event's own page."""

    name: str
    label: str
    permission: str
    act: Callable[[HttpRequest, Rows], None]


class StoredEventAdmin(EventAdmin):
    buttons: Sequence[Button]
    change_form_template = "admin/flu_django/failure.html"
    search_help_text = "An event's whole id or key, such as order:7, or a part of its name."

    def get_urls(self) -> list[URLPattern]:
        view = self.admin_site.admin_view(self.button_view)
        return [
            *(path(f"<int:number>/{b.name}/", view, {"button": b}, self.url_name(b.name)) for b in self.buttons),
            *super().get_urls(),
        ]

    # The list.

    def get_search_results(self, request: HttpRequest, queryset: Rows, search_term: str) -> tuple[Rows, bool]:
        if not search_term.strip():
            return queryset, False
        matches = failures.with_ids(search_term.split()) | failures.with_key(search_term)
        if not own_rows(self.model).filter(matches).exists():
            matches = self.with_name(search_term)
        return queryset.filter(matches), False

    def with_name(self, part: str) -> Q:
        return listing.with_name(self.model, part)

    @admin.display(description="queue and handler")
    def recipient(self, row: Any) -> str:
        handler = printable(row.handler)
        html = '{}<br><span class="flu-handler" title="{}">{}</span>'
        return format_html(html, printable(row.queue), handler, readable.shorten(handler, 60))

    @admin.display(description="reason")
    def cause(self, row: Any) -> str:
        return format_html('<span class="flu-badge flu-reason-{0}">{0}</span>', row.reason)

    @admin.display(description="error")
    def summary(self, row: Any) -> str:
        return format_html('<span class="flu-gist" title="{0}">{0}</span>', readable.gist(row.error, 200))

    # One event.

    def render_change_form(self, request: HttpRequest, context: dict[str, Any], *args: Any, **kwargs: Any) -> Any:
        row = context["original"]
        try:
            event = wire.decode(bytes(row.body))
        except InvalidEventError:
            event = None
        context |= {
            "event": event,
            "changes": readable.changes_of(event) if event else [],
            "error": printable_lines(row.error),
            "advice": failures.ADVICE.get(row.reason),
            "buttons": [button for button in self.buttons if self.permits(request, button.permission)],
            "history": self.history_of(row),
        }
        return super().render_change_form(request, context, *args, **kwargs)

    def history_of(self, row: Any) -> tuple[str, str]:
        """What happened at the row's time, and what to say after that."""
        raise NotImplementedError

    def button_view(self, request: HttpRequest, number: int, button: Button) -> HttpResponse:
        if not self.permits(request, button.permission):
            raise PermissionDenied
        rows = own_rows(self.model).filter(pk=number)
        if not rows.exists():
            self.tell_gone(request)
        elif actions.is_pressed(request, button.label):
            button.act(request, rows)
        return self.redirect(request, "change", number) if rows.exists() else self.redirect(request, "changelist")
