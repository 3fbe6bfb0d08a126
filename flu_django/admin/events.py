"""What the lists and detail pages of abandoned, parked and deferred events share."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from django.contrib import admin
from django.contrib.admin.templatetags.admin_urls import add_preserved_filters
from django.contrib.auth import get_permission_codename
from django.core.exceptions import PermissionDenied
from django.http import HttpRequest, HttpResponse, HttpResponseRedirect
from django.urls import URLPattern, path, reverse
from django.utils import timezone
from django.utils.html import format_html
from django.views.decorators.http import require_POST

from flu_django.admin import listing
from flu_django.db.tables import own_rows
from flu_django.events import wire
from flu_django.exceptions import InvalidEventError
from flu_django.operations import failures, readable
from flu_django.operations.failures import Rows

_SHOWN_BODY_BYTES = 200_000


class Button(NamedTuple):
    """On an event's own page."""

    name: str
    label: str
    permission: str
    act: Callable[[HttpRequest, Rows], None]


class StoredEventAdmin(admin.ModelAdmin):  # type: ignore[type-arg]
    buttons: Sequence[Button]
    gone_message: str
    change_form_template = "admin/flu_django/failure.html"
    fields = ["name"]
    list_per_page = 50
    paginator = listing.IndexPaginator
    search_fields = ["event_id", "key"]
    search_help_text = "An event's whole id or key, such as order:7."
    show_facets = admin.ShowFacets.NEVER
    show_full_result_count = False
    sortable_by = ["when"]

    class Media:
        css = {"all": ["flu_django/admin.css"]}

    def has_add_permission(self, request: HttpRequest) -> bool:
        return False

    def has_change_permission(self, request: HttpRequest, obj: Any = None) -> bool:
        return False

    def permits(self, request: HttpRequest, action: str) -> bool:
        return request.user.has_perm(f"{self.opts.app_label}.{get_permission_codename(action, self.opts)}")

    def get_urls(self) -> list[URLPattern]:
        view = self.admin_site.admin_view(require_POST(self.button_view))
        return [
            *(path(f"<int:number>/{b.name}/", view, {"button": b}, self._url_name(b.name)) for b in self.buttons),
            *super().get_urls(),
        ]

    def _url_name(self, page: str) -> str:
        return f"{self.opts.app_label}_{self.opts.model_name}_{page}"

    # The list.

    def get_queryset(self, request: HttpRequest) -> Rows:
        return own_rows(self.model).defer("body")

    def get_ordering(self, request: HttpRequest) -> list[Any]:
        return [f"-{self.model.TIME_FIELD}", "-id"]

    def get_search_results(self, request: HttpRequest, queryset: Rows, search_term: str) -> tuple[Rows, bool]:
        if search_term.strip():
            queryset = queryset.filter(failures.with_ids(search_term.split()) | failures.with_key(search_term))
        return queryset, False

    def changelist_view(self, request: HttpRequest, extra_context: dict[str, Any] | None = None) -> HttpResponse:
        title = str(self.opts.verbose_name_plural).capitalize()
        return super().changelist_view(request, {"title": title, **(extra_context or {})})

    @admin.display(description="event")
    def event(self, row: Any) -> str:
        return readable.shorten(readable.printable(row.name or row.reference), 60)

    @admin.display(description="key")
    def entity(self, row: Any) -> str:
        return readable.shorten(readable.printable(row.key), 40)

    @admin.display(description="queue and handler")
    def recipient(self, row: Any) -> str:
        handler = readable.printable(row.handler)
        html = '{}<br><span class="flu-handler" title="{}">{}</span>'
        return format_html(html, readable.printable(row.queue), handler, readable.shorten(handler, 60))

    @admin.display(description="reason")
    def cause(self, row: Any) -> str:
        return format_html('<span class="flu-badge flu-reason-{0}">{0}</span>', row.reason)

    @admin.display(description="error")
    def summary(self, row: Any) -> str:
        return format_html('<span class="flu-gist" title="{0}">{0}</span>', readable.gist(row.error, 200))

    def when(self, row: Any) -> str:
        return f"{row.failed_at.astimezone(timezone.get_current_timezone()):%Y-%m-%d %H:%M:%S}"

    # One event.

    def render_change_form(self, request: HttpRequest, context: dict[str, Any], *args: Any, **kwargs: Any) -> Any:
        row = context["original"]
        body = bytes(row.body)
        try:
            event = wire.decode(body)
        except InvalidEventError:
            event = None
        context |= {
            "title": str(self.opts.verbose_name).capitalize(),
            "subtitle": None,
            "event": event,
            "changes": readable.changes_of(event) if event else [],
            "error": readable.printable_lines(row.error),
            "body": readable.format_body(body[:_SHOWN_BODY_BYTES]),
            "body_size": len(body),
            "body_is_cut": len(body) > _SHOWN_BODY_BYTES,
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
        if rows.exists():
            button.act(request, rows)
        else:
            self.message_user(request, self.gone_message, "warning")
        page, arguments = ("change", [number]) if rows.exists() else ("changelist", [])
        url = reverse(f"admin:{self._url_name(page)}", args=arguments, current_app=self.admin_site.name)
        kept: dict[str, Any] = {"preserved_filters": self.get_preserved_filters(request), "opts": self.opts}
        return HttpResponseRedirect(add_preserved_filters(kept, url))
