"""The list of recorded events, each event's page, and replay."""

from datetime import timedelta
from typing import Any

from django.contrib import admin
from django.db.models import BinaryField, Case, When
from django.db.models.functions import Length
from django.db.models.lookups import LessThan
from django.http import HttpRequest, HttpResponse
from django.utils.html import format_html

from flu_django.admin import listing, replaying
from flu_django.admin.base import EventAdmin
from flu_django.admin.timeline import timeline_url
from flu_django.advice import command
from flu_django.capture.remasking import remasked
from flu_django.conf import get_settings
from flu_django.events import wire
from flu_django.events.event import Event
from flu_django.events.printing import shorten
from flu_django.events.values import format_instant
from flu_django.history import timeline
from flu_django.history.catching_up import record_all
from flu_django.history.fates import fates_of
from flu_django.models.history import RecordedEvent
from flu_django.operations import readable
from flu_django.operations.selections import Rows

# The list reads no larger body, so that a page of large events fits in memory.
_LISTED_BODY_BYTES = 100_000


class RecordedEventAdmin(EventAdmin):
    actions = ["replay_selected"]
    change_form_template = "admin/flu_django/recorded.html"
    change_list_template = "admin/flu_django/recorded_list.html"
    gone_because = "has expired or been forgotten"
    list_display = ["event", "entity", "actor", "summary", "when"]
    list_filter = [listing.DateFilter, listing.RangeFilter, listing.NameFilter]
    paginator = listing.CappedPaginator
    search_fields = ["key", "request_id"]
    search_help_text = "A whole key such as order:7, the id of an event or of a request, or a part of a name."

    def has_replay_permission(self, request: HttpRequest) -> bool:
        return self.permits(request, "replay")

    # The list.

    def get_queryset(self, request: HttpRequest) -> Rows:
        small = When(LessThan(Length("body"), _LISTED_BODY_BYTES), then="body")
        rows: Rows = super().get_queryset(request).annotate(small_body=Case(small, output_field=BinaryField()))
        return rows

    def changelist_view(self, request: HttpRequest, extra_context: dict[str, Any] | None = None) -> HttpResponse:
        context = {"keeps_history": get_settings().keeps_history, **(extra_context or {})}
        record_all()
        return super().changelist_view(request, context)

    @admin.display(description="by")
    def actor(self, row: Any) -> str:
        return shorten(readable.actor_of(event), 60) if (event := _listed_event(row)) else ""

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
        return replaying.ask_or_replay(self, request, rows)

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
            "fates": fates_of([event])[event.id],
            "timeline_url": timeline_url(self.admin_site, request, event),
            "can_replay": self.has_replay_permission(request),
            "body_command": _command_to_print(context["original"]),
        }
        return super().render_change_form(request, context, *args, **kwargs)


def _command_to_print(row: RecordedEvent) -> str:
    """`flu history` takes no id, so the event is found by its key and its millisecond."""
    since, before = (format_instant(row.occurred_at + timedelta(milliseconds=step)) for step in (0, 1))
    return command("history", *filter(None, [row.key]), "--since", since, "--before", before, "--json")


def _listed_event(row: Any) -> Event | None:
    return wire.decode(remasked(bytes(row.small_body))) if row.small_body else None
