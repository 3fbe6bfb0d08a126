"""What the lists and detail pages of abandoned, parked and deferred events share."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from django.contrib import admin
from django.core.exceptions import PermissionDenied
from django.http import HttpRequest, HttpResponse
from django.urls import URLPattern, path
from django.utils.html import format_html

from flu_django.admin import actions
from flu_django.admin.base import EventAdmin
from flu_django.advice import command
from flu_django.db.tables import own_rows
from flu_django.events.printing import printable, printable_lines, shorten
from flu_django.operations import failures, readable
from flu_django.operations.selections import Selection


class Button(NamedTuple):
    """On an event's own page."""

    name: str
    label: str
    permission: str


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

    @admin.display(description="queue and handler")
    def recipient(self, row: Any) -> str:
        html = '{} <span class="flu-handler" title="{}">{}</span>'
        return format_html(html, printable(row.queue), handler := printable(row.handler), shorten(handler, 120))

    @admin.display(description="reason")
    def cause(self, row: Any) -> str:
        html = '<span class="flu-badge flu-reason-{0}">{0}</span>'
        return format_html(
            html + (' <span class="flu-badge">overtaken</span>' if getattr(row, "overtaken_by", "") else ""), row.reason
        )

    @admin.display(description="error")
    def summary(self, row: Any) -> str:
        return format_html('<span class="flu-gist" title="{0}">{0}</span>', readable.gist(row.error, 200))

    # One event.

    def render_change_form(self, request: HttpRequest, context: dict[str, Any], *args: Any, **kwargs: Any) -> Any:
        row = context["original"]
        self.prepare([row])
        context |= {
            "error": printable_lines(row.error),
            "advice": failures.ADVICE.get(row.reason),
            "buttons": [button for button in self.buttons if self.permits(request, button.permission)],
            "history": self.history_of(row),
            "body_command": command(actions.subcommand_of(self.model), "list", row.reference, "--json"),
        }
        return super().render_change_form(request, context, *args, **kwargs)

    def history_of(self, row: Any) -> tuple[str, str]:
        """What happened at the row's time, and what to say after that."""
        raise NotImplementedError

    def act(self, request: HttpRequest, name: str, selection: Selection) -> HttpResponse | None:
        """What a button does. It may end in a question."""
        raise NotImplementedError

    def button_view(self, request: HttpRequest, number: int, button: Button) -> HttpResponse:
        if not self.permits(request, button.permission):
            raise PermissionDenied
        rows = own_rows(self.model).filter(pk=number)
        if not rows.exists():
            self.tell_gone(request)
        elif actions.is_pressed(request, button.label) and (
            question := self.act(request, button.name, Selection.of(rows))
        ):
            return question
        return self.redirect(request, "change", number) if rows.exists() else self.redirect(request, "changelist")
