"""What the lists and pages of all stored events share: nothing is edited there, and rows may go at any time."""

from collections.abc import Collection
from typing import Any

from django.contrib import admin, messages
from django.contrib.admin.exceptions import DisallowedModelAdminLookup
from django.contrib.admin.helpers import ACTION_CHECKBOX_NAME
from django.contrib.admin.templatetags.admin_urls import add_preserved_filters
from django.contrib.admin.utils import unquote
from django.contrib.auth import get_permission_codename
from django.contrib.auth.decorators import login_not_required
from django.http import HttpRequest, HttpResponse, HttpResponseRedirect
from django.template.response import TemplateResponse
from django.urls import URLPattern, path, reverse

from flu_django.admin import actions, listing, questions
from flu_django.admin.searching import search
from flu_django.capture.remasking import remasked
from flu_django.checks.tenants import is_in_tenant
from flu_django.db.tables import own_rows, row_number
from flu_django.events import wire
from flu_django.events.printing import printable, shorten
from flu_django.operations import readable
from flu_django.operations.selections import Rows, Selection

_SHOWN_BODY_CHARACTERS = 200_000
_SHOWN_BEFORE_ACTING = 10
_LAPSED = "lapsed"
# The parameters that a list's address may have: those of our filters, and plain fields.
_FILTERS = ("name", "queue", "when", "since", "before")
_LOOKUPS = ("reason", "key", "event_id", "handler", "emitter", "request_id", "causation_id")


class SharedAdmin(admin.ModelAdmin):  # type: ignore[type-arg]
    """Our tables hold the events of every tenant, so their pages are closed in a tenant's schema."""

    def permits(self, request: HttpRequest, action: str) -> bool:
        codename = get_permission_codename(action, self.opts)
        return request.user.has_perm(f"{self.opts.app_label}.{codename}") and not is_in_tenant()

    def has_view_permission(self, request: HttpRequest, obj: Any = None) -> bool:
        return self.permits(request, "view")

    def has_add_permission(self, request: HttpRequest) -> bool:
        return False

    def has_change_permission(self, request: HttpRequest, obj: Any = None) -> bool:
        return False

    def has_delete_permission(self, request: HttpRequest, obj: Any = None) -> bool:
        return False


class EventAdmin(SharedAdmin):
    # What has become of an event that is no longer there, as in "has been deleted".
    gone_because: str
    has_index_of_names = True
    change_list_template = "admin/flu_django/event_list.html"
    fields = ["name"]
    list_per_page = 50
    paginator = listing.IndexPaginator
    # Those that a search matches as a whole, besides the id.
    search_fields = ["key"]
    show_facets = admin.ShowFacets.NEVER
    show_full_result_count = False
    sortable_by = ["when"]

    class Media:
        css = {"all": ["flu_django/admin.css"]}
        js = ["flu_django/forms.js"]

    def get_urls(self) -> list[URLPattern]:
        view = self.admin_site.admin_view(self.changelist_view)

        @login_not_required  # `view` asks for the login.
        def note_lapse(request: HttpRequest) -> HttpResponse:
            """The login page leads back to this address, but not to what was posted."""
            if request.method == "POST" and not self.admin_site.has_permission(request):
                request.META["QUERY_STRING"] = "&".join(filter(None, [request.GET.urlencode(), _LAPSED]))
            return view(request)

        return [path("", note_lapse, name=self.url_name("changelist")), *super().get_urls()]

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

    def get_search_results(self, request: HttpRequest, queryset: Rows, search_term: str) -> tuple[Rows, bool]:
        return search(queryset, search_term, self.search_fields, has_index_of_names=self.has_index_of_names), False

    def lookup_allowed(self, lookup: str, value: str, request: HttpRequest | None = None) -> bool:
        """Django allows any lookup of any field, with which a body could be read letter by letter."""
        return (lookup in _FILTERS or lookup.removesuffix("__exact") in _LOOKUPS) and "\0" not in value

    def prepare(self, rows: Collection[Any]) -> None:
        """For being shown."""

    def changelist_view(self, request: HttpRequest, extra_context: dict[str, Any] | None = None) -> HttpResponse:
        if (query := request.GET.copy()).pop(_LAPSED, None) is not None:
            messages.warning(request, "Nothing was done, because you had to log in first. Choose the action again.")
            return HttpResponseRedirect(f"{request.path}?{query.urlencode()}")
        title = str(self.opts.verbose_name_plural).capitalize()
        try:
            return super().changelist_view(request, {"title": title, **(extra_context or {})})
        except DisallowedModelAdminLookup:
            messages.error(request, "That address has a filter which this list does not know. These are all events.")
            return HttpResponseRedirect(request.path)

    @admin.display(description="event")
    def event(self, row: Any) -> str:
        return shorten(printable(row.name or row.reference), 60)

    @admin.display(description="key")
    def entity(self, row: Any) -> str:
        return shorten(printable(row.key), 60)

    def when(self, row: Any) -> str:
        return readable.local_time(getattr(row, row.TIME_FIELD))

    # Actions.

    def selected(self, request: HttpRequest, rows: Rows) -> Selection:
        """Without those that have come since the list was shown. It tells the user of those that have gone."""
        newest = row_number(request.POST.get("flu_newest", ""))
        selection = Selection.of(rows if newest is None else rows.filter(pk__lte=newest))
        is_across = request.POST.get("select_across", "0").lower() not in ("", "0", "false")
        total = len(selection) if is_across else len(set(request.POST.getlist(ACTION_CHECKBOX_NAME)))
        actions.tell_gone(request, total - len(selection), total, self.gone_because)
        return selection

    def answered(self, request: HttpRequest) -> Selection | None:
        return questions.answered(request, own_rows(self.model))

    def perform(self, request: HttpRequest, action: actions.Action, selection: Selection) -> list[int]:
        return actions.perform(request, action, selection, self.gone_because) if selection else []

    def ask_first(
        self, request: HttpRequest, selection: Selection, action: str, title: str, **more: Any
    ) -> HttpResponse:
        """A page whose form posts this very selection to the list's action, whose template is named after it."""
        request.current_app = self.admin_site.name
        sample = selection.rows(selection.numbers[-_SHOWN_BEFORE_ACTING:]).defer("body").order_by("-pk")
        context = {
            **self.admin_site.each_context(request),
            "title": title.format(readable.counted(len(selection), selection.noun)),
            "opts": self.opts,
            "media": self.media,
            "sample": sample,
            "others": len(selection) - len(sample),
            "list_url": self.redirect(request, "changelist")["Location"],
            "answer": {"action": action, ACTION_CHECKBOX_NAME: "0", questions.FIELD: questions.seal(selection, action)},
            **more,
        }
        return TemplateResponse(request, f"admin/flu_django/confirm_{action.removesuffix('_selected')}.html", context)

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
        body = remasked(bytes(context["original"].body))
        event = wire.decode_or_none(body)
        context |= {"event": event, "changes": readable.changes_of(event) if event else []}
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
