"""The lists and detail pages of abandoned and parked events."""

from typing import Any

from django.contrib import admin
from django.db.models import Max
from django.http import HttpRequest, HttpResponse

from flu_django.admin import actions, listing
from flu_django.admin.events import Button, StoredEventAdmin
from flu_django.operations.failures import Rows


class FailedEventAdmin(StoredEventAdmin):
    buttons = [Button("retry", "Retry", "retry", actions.retry)]
    actions = ["retry_selected", "delete_selected"]
    gone_because = "has been retried or deleted"

    def has_retry_permission(self, request: HttpRequest) -> bool:
        return self.permits(request, "retry")

    def history_of(self, row: Any) -> tuple[str, str]:
        return "Given up", ""

    @admin.action(description="Retry selected %(verbose_name_plural)s", permissions=["retry"])
    def retry_selected(self, request: HttpRequest, rows: Rows) -> None:
        if self.any_left(request, rows):
            actions.retry(request, rows)

    @admin.action(description="Delete selected %(verbose_name_plural)s", permissions=["delete"])
    def delete_selected(self, request: HttpRequest, rows: Rows) -> HttpResponse | None:
        """Django's own would load and name every row."""
        newest = request.POST.get("newest", "")
        if is_confirmed := newest.isdecimal() and len(newest) <= 18:
            rows = rows.filter(pk__lte=int(newest))  # Events that failed after the question was asked are spared.
        if not self.any_left(request, rows):
            return None
        if is_confirmed:
            actions.delete(request, rows)
            return None
        return self.ask_first(request, rows, "confirm_delete.html", "Delete {}?", **rows.aggregate(newest=Max("pk")))


class AbandonedEventAdmin(FailedEventAdmin):
    list_display = ["event", "entity", "cause", "summary", "when"]
    list_filter = ["reason", listing.DateFilter, listing.NameFilter]

    @admin.display(description="abandoned at", ordering="abandoned_at")
    def when(self, row: Any) -> str:
        return super().when(row)


class ParkedEventAdmin(FailedEventAdmin):
    list_display = ["event", "entity", "recipient", "cause", "summary", "when"]
    list_filter = [listing.QueueFilter, "reason", listing.DateFilter, listing.NameFilter]

    @admin.display(description="parked at", ordering="parked_at")
    def when(self, row: Any) -> str:
        return super().when(row)
