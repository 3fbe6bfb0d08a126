"""The list and detail page of deferred events."""

from typing import Any

from django.contrib import admin
from django.db.models import Q
from django.http import HttpRequest

from flu_django.admin import actions, listing
from flu_django.admin.events import Button, StoredEventAdmin
from flu_django.events.values import clean_text
from flu_django.operations import deferred
from flu_django.operations.failures import Rows


class DeferredEventAdmin(StoredEventAdmin):
    buttons = [Button("run", "Run now", "run", actions.run), Button("park", "Park", "run", actions.park)]
    actions = ["run_selected", "park_selected"]
    gone_because = "has been handled or parked"
    list_display = ["event", "entity", "recipient", "cause", "due_in", "summary"]
    list_filter = [listing.QueueFilter, "reason"]

    def has_delete_permission(self, request: HttpRequest, obj: Any = None) -> bool:
        return False  # Park it first, which lets the events behind it go on.

    def has_run_permission(self, request: HttpRequest) -> bool:
        return self.permits(request, "run")

    def get_ordering(self, request: HttpRequest) -> list[Any]:
        return ["id"]  # The order in which they are handled, so those that hold up others come first.

    def with_name(self, part: str) -> Q:
        return Q(name__icontains=clean_text(part.strip()))  # This table has no index of names to step through.

    def history_of(self, row: Any) -> tuple[str, str]:
        return "Deferred", f", and due {deferred.describe_due(row)}"

    @admin.display(description="due")
    def due_in(self, row: Any) -> str:
        attempt = f", for attempt {row.attempts + 1}" if row.attempts else ""
        return deferred.describe_due(row) + attempt

    @admin.action(description="Run selected %(verbose_name_plural)s now", permissions=["run"])
    def run_selected(self, request: HttpRequest, rows: Rows) -> None:
        if self.any_left(request, rows):
            actions.run(request, rows)

    @admin.action(description="Park selected %(verbose_name_plural)s", permissions=["run"])
    def park_selected(self, request: HttpRequest, rows: Rows) -> None:
        if self.any_left(request, rows):
            actions.park(request, rows)
