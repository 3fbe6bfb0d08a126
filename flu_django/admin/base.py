"""What the lists and pages of all stored events share: nothing is edited there, and rows may go at any time."""

from typing import Any

from django.contrib import admin, messages
from django.contrib.admin.helpers import ACTION_CHECKBOX_NAME
from django.contrib.admin.templatetags.admin_urls import add_preserved_filters
from django.contrib.admin.utils import unquote
from django.contrib.auth import get_permission_codename
from django.http import HttpRequest, HttpResponse, HttpResponseRedirect
from django.template.response import TemplateResponse
from django.urls import reverse

from flu_django.admin import listing
from flu_django.db.tables import own_rows
from flu_django.events.printing import printable
from flu_django.operations import readable
from flu_django.operations.failures import Rows

_SHOWN_BODY_CHARACTERS = 200_000
_SHOWN_BEFORE_ACTING = 10


class EventAdmin(admin.ModelAdmin):  # type: ignore[type-arg]
    # What has become of an event that is no longer there, as in "has been deleted".
    gone_because: str
    fields = ["name"]
    list_per_page = 50
    paginator = listing.IndexPaginator
    search_fields = ["event_id", "key", "name"]
    show_facets = admin.ShowFacets.NEVER
    show_full_result_count = False
    sortable_by = ["when"]

    class Media:
        css = {"all": ["flu_django/admin.css"]}
        js = ["flu_django/forms.js"]

    def has_add_permission(self, request: HttpRequest) -> bool:
        return False

    def has_change_permission(self, request: HttpRequest, obj: Any = None) -> bool:
        return False

    def permits(self, request: HttpRequest, action: str) -> bool:
        return request.user.has_perm(f"{self.opts.app_label}.{get_permission_codename(action, self.opts)}")

    def url_name(self, page: str) -> str:
        return f"{self.opts.app_label}_{self.opts.model_name}_{page}"

    def redirect(self, request: HttpRequest, page: str, *arguments: object) -> HttpResponse:
        """The list keeps its filters."""
        url = reverse(f"admin:{self.url_name(page)}", args=arguments, current_app=self.admin_site.name)
        kept: dict[str, Any] = {"preserved_filters": self.get_preserved_filters(request), "opts": self.opts}
        return HttpResponseRedirect(add_preserved_filters(kept, url))

    # The list.

    def get_changelist(self, request: HttpRequest, **kwargs: Any) -> Any:
        return listing.ShrinkingChangeList

    def get_queryset(self, request: HttpRequest) -> Rows:
        return own_rows(self.model).defer("body")

    def get_ordering(self, request: HttpRequest) -> list[Any]:
        return [f"-{self.model.TIME_FIELD}", "-id"]

    def changelist_view(self, request: HttpRequest, extra_context: dict[str, Any] | None = None) -> HttpResponse:
        title = str(self.opts.verbose_name_plural).capitalize()
        return super().changelist_view(request, {"title": title, **(extra_context or {})})

    @admin.display(description="event")
    def event(self, row: Any) -> str:
        return readable.shorten(printable(row.name or row.reference), 60)

    @admin.display(description="key")
    def entity(self, row: Any) -> str:
        return readable.shorten(printable(row.key), 40)

    def when(self, row: Any) -> str:
        return readable.local_time(getattr(row, row.TIME_FIELD))

    # Actions.

    def any_left(self, request: HttpRequest, rows: Rows) -> bool:
        """Of the selection. It tells the user of those that have gone since the list was shown."""
        selected = set() if _is_across(request) else set(request.POST.getlist(ACTION_CHECKBOX_NAME))
        if not rows.values("pk").first():
            messages.warning(request, f"Nothing was done: what you selected {self.gone_because} already.")
            return False
        if selected and (gone := len(selected) - rows.count()) > 0:
            messages.warning(request, f"{gone:,} of the {len(selected):,} selected had gone already.")
        return True

    def ask_first(self, request: HttpRequest, rows: Rows, template: str, title: str, **more: Any) -> HttpResponse:
        """A page whose form posts the same selection again."""
        request.current_app = self.admin_site.name
        sample, total = list(rows[:_SHOWN_BEFORE_ACTING]), rows.count()
        context = {
            **self.admin_site.each_context(request),
            "title": title.format(readable.counted(total, str(self.opts.verbose_name))),
            "opts": self.opts,
            "media": self.media,
            "sample": sample,
            "others": total - len(sample),
            "action": request.POST.get("action"),
            "selected": request.POST.getlist(ACTION_CHECKBOX_NAME),
            "select_across": int(_is_across(request)),
            **more,
        }
        return TemplateResponse(request, f"admin/flu_django/{template}", context)

    # One event.

    def change_view(self, request: HttpRequest, object_id: str, *args: Any, **kwargs: Any) -> HttpResponse:
        return self._unless_there(request, object_id) or super().change_view(request, object_id, *args, **kwargs)

    def delete_view(self, request: HttpRequest, object_id: str, *args: Any, **kwargs: Any) -> HttpResponse:
        return self._unless_there(request, object_id) or super().delete_view(request, object_id, *args, **kwargs)

    def response_delete(self, request: HttpRequest, obj_display: str, obj_id: int) -> HttpResponse:
        """Django's own leads to the list only for a user who may change its rows."""
        response = super().response_delete(request, obj_display, obj_id)
        return self.redirect(request, "changelist") if self.has_view_permission(request) else response

    def render_change_form(self, request: HttpRequest, context: dict[str, Any], *args: Any, **kwargs: Any) -> Any:
        body = bytes(context["original"].body)
        text, is_cut = readable.format_body(body, _SHOWN_BODY_CHARACTERS)
        context |= {"title": str(self.opts.verbose_name).capitalize(), "subtitle": None}
        context |= {"body": text, "body_size": len(body), "body_is_cut": is_cut}
        return super().render_change_form(request, context, *args, **kwargs)

    def tell_gone(self, request: HttpRequest) -> None:
        messages.warning(request, f"That event {self.gone_because} already.")

    def _unless_there(self, request: HttpRequest, object_id: str) -> HttpResponse | None:
        if self.has_view_permission(request) and self.get_object(request, unquote(object_id)) is None:
            self.tell_gone(request)
            return self.redirect(request, "changelist")
        return None


def _is_across(request: HttpRequest) -> bool:
    return request.POST.get("select_across", "0").lower() not in ("", "0", "false")
