"""The list and detail page of deferred events."""

from collections.abc import Collection
from typing import Any

from django.contrib import admin
from django.http import HttpRequest
from django.urls import reverse
from django.utils.html import format_html

from flu_django.admin import actions, listing
from flu_django.admin.events import Button, StoredEventAdmin
from flu_django.events.printing import printable
from flu_django.operations import deferred
from flu_django.operations.selections import Rows, Selection


class DeferredEventAdmin(StoredEventAdmin):
    """None can be deleted. Park it first, which lets the events behind it go on."""

    buttons = [Button("run", "Run now", "run"), Button("park", "Park", "run")]
    actions = ["run_selected", "park_selected"]
    gone_because = "has been handled or parked"
    has_index_of_names = False
    list_display = ["event", "entity", "recipient", "cause", "due_in", "summary"]
    list_filter = [listing.QueueFilter, "reason"]

    def has_run_permission(self, request: HttpRequest) -> bool:
        return self.permits(request, "run")

    def get_ordering(self, request: HttpRequest) -> list[Any]:
        return ["id"]  # The order in which they are handled, so those that hold up others come first.

    def prepare(self, rows: Collection[Any]) -> None:
        deferred.note_ahead(rows)

    def history_of(self, row: Any) -> tuple[str, str]:
        return "Deferred", printable(f", and due {deferred.describe_due(row)}")

    @admin.display(description="due")
    def due_in(self, row: Any) -> str:
        if row.due is None and row.ahead:
            url = reverse(f"admin:{self.url_name('change')}", args=[row.ahead.pk], current_app=self.admin_site.name)
            return format_html('after <a href="{}" title="{}">{}</a>', url, str(row.ahead), self.event(row.ahead))
        return deferred.describe_due(row) + (f", for attempt {row.attempts + 1}" if row.attempts else "")

    def act(self, request: HttpRequest, name: str, selection: Selection) -> None:
        self.perform(request, actions.RUN if name == "run" else actions.PARK, selection)

    @admin.action(description="Run selected %(verbose_name_plural)s now", permissions=["run"])
    def run_selected(self, request: HttpRequest, rows: Rows) -> None:
        self.act(request, "run", self.selected(request, rows))

    @admin.action(description="Park selected %(verbose_name_plural)s", permissions=["run"])
    def park_selected(self, request: HttpRequest, rows: Rows) -> None:
        self.act(request, "park", self.selected(request, rows))
