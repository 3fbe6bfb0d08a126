"""The list of recorded events, each event's page, and replay."""

from functools import reduce
from operator import or_
from typing import Any

from django.contrib import admin
from django.db.models import BinaryField, Case, Q, When
from django.db.models.functions import Length
from django.db.models.lookups import LessThan
from django.http import HttpRequest, HttpResponse
from django.utils.html import format_html

from flu_django.admin import listing, replaying
from flu_django.admin.base import EventAdmin
from flu_django.admin.timeline import timeline_url
from flu_django.conf import get_settings
from flu_django.events import wire
from flu_django.events.event import Event
from flu_django.events.values import clean_text
from flu_django.history import timeline
from flu_django.history.catching_up import record_all
from flu_django.history.fates import fates_of
from flu_django.history.reading import find_spelling
from flu_django.operations import failures, readable
from flu_django.operations.failures import Rows

# The list reads no larger body, so that a page of large events fits in memory.
_LISTED_BODY_BYTES = 100_000
_MAX_SEARCHED_IDS = 100


class RecordedEventAdmin(EventAdmin):
    actions = ["replay_selected"]
    change_form_template = "admin/flu_django/recorded.html"
    change_list_template = "admin/flu_django/recorded_list.html"
    gone_because = "has expired or been forgotten"
    list_display = ["event", "entity", "actor", "summary", "when"]
    list_filter = [listing.DateFilter, listing.RangeFilter, listing.NameFilter]
    paginator = listing.CappedPaginator
    search_help_text = "A whole key such as order:7, the id of an event or of a request, or a part of a name."

    def has_delete_permission(self, request: HttpRequest, obj: Any = None) -> bool:
        return False

    def has_replay_permission(self, request: HttpRequest) -> bool:
        return self.permits(request, "replay")

    # The list.

    def get_queryset(self, request: HttpRequest) -> Rows:
        small = When(LessThan(Length("body"), _LISTED_BODY_BYTES), then="body")
        rows: Rows = super().get_queryset(request).annotate(small_body=Case(small, output_field=BinaryField()))
        return rows

    def get_search_results(self, request: HttpRequest, queryset: Rows, search_term: str) -> tuple[Rows, bool]:
        """Only by the fields that have such a value, since an OR keeps a database from reading an index in order."""
        if not search_term.strip():
            return queryset, False
        spellings = {field: find_spelling(field, search_term) for field in ("event_id", "key", "request_id", "name")}
        matches = [failures.exactly(field, text) for field, text in spellings.items() if text]
        if not matches:
            ids = [clean_text(word).lower() for word in search_term.split()[:_MAX_SEARCHED_IDS] if len(word) == 36]
            matches = [Q(event_id__in=ids), listing.with_name(self.model, search_term)]
        return queryset.filter(reduce(or_, matches)), False

    def changelist_view(self, request: HttpRequest, extra_context: dict[str, Any] | None = None) -> HttpResponse:
        context = {"keeps_history": get_settings().keeps_history, **(extra_context or {})}
        record_all()
        return super().changelist_view(request, context)

    @admin.display(description="by")
    def actor(self, row: Any) -> str:
        return readable.shorten(readable.actor_of(event), 60) if (event := _listed_event(row)) else ""

    @admin.display(description="changes")
    def summary(self, row: Any) -> str:
        event = _listed_event(row)
        gist = readable.summarize(event) if event else "It is too large to show here."
        return format_html('<span class="flu-gist" title="{0}">{0}</span>', gist)

    @admin.display(description="occurred at", ordering="occurred_at")
    def when(self, row: Any) -> str:
        return super().when(row)

    @admin.action(description="Replay selected %(verbose_name_plural)s", permissions=["replay"])
    def replay_selected(self, request: HttpRequest, rows: Rows) -> HttpResponse | None:
        return replaying.ask_or_replay(self, request, rows) if self.any_left(request, rows) else None

    # One event.

    def render_change_form(self, request: HttpRequest, context: dict[str, Any], *args: Any, **kwargs: Any) -> Any:
        event = context["original"].event
        related = {
            "effects": ("causation_id", event.id),
            "cause": ("event_id", event.causation_id),
            "request_events": ("request_id", event.request_id),
        }
        context |= {
            name: timeline.latest_page(timeline.rows_with(field, value))
            for name, (field, value) in related.items()
            if value
        }
        context |= {
            "event": event,
            "changes": readable.changes_of(event),
            "fates": fates_of([event])[event.id],
            "timeline_url": timeline_url(self.admin_site, request, event),
            "can_replay": self.has_replay_permission(request),
        }
        return super().render_change_form(request, context, *args, **kwargs)


def _listed_event(row: Any) -> Event | None:
    return wire.decode(bytes(row.small_body)) if row.small_body else None
