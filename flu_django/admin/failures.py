"""The lists and detail pages of abandoned and parked events."""

from typing import Any

from django.contrib import admin
from django.http import HttpRequest, HttpResponse

from flu_django.admin import actions, listing
from flu_django.admin.events import Button, StoredEventAdmin
from flu_django.operations.selections import Rows, Selection


class FailedEventAdmin(StoredEventAdmin):
    buttons = [Button("retry", "Retry", "retry")]
    actions = ["retry_selected", "delete_selected"]
    gone_because = "has been retried or deleted"

    def has_delete_permission(self, request: HttpRequest, obj: Any = None) -> bool:
        return self.permits(request, "delete")

    def has_retry_permission(self, request: HttpRequest) -> bool:
        return self.permits(request, "retry")

    def history_of(self, row: Any) -> tuple[str, str]:
        return "Given up", ""

    def act(self, request: HttpRequest, name: str, selection: Selection) -> HttpResponse | None:
        if not (overtaken := self.perform(request, actions.retry_of(self.model, overtaken=False), selection)):
            return None
        return self.ask_first(
            request, Selection(selection.table, overtaken), "retry_selected", "Retry {} all the same?"
        )

    @admin.action(description="Retry selected %(verbose_name_plural)s", permissions=["retry"])
    def retry_selected(self, request: HttpRequest, rows: Rows) -> HttpResponse | None:
        if (confirmed := self.answered(request)) is None:
            return self.act(request, "retry", self.selected(request, rows))
        self.perform(request, actions.retry_of(self.model, overtaken=True), confirmed)
        return None

    @admin.action(description="Delete selected %(verbose_name_plural)s", permissions=["delete"])
    def delete_selected(self, request: HttpRequest, rows: Rows) -> HttpResponse | None:
        """Django's own would load and name every row."""
        if (confirmed := self.answered(request)) is not None:
            self.perform(request, actions.DELETE, confirmed)
        elif selection := self.selected(request, rows):
            return self.ask_first(request, selection, "delete_selected", "Delete {}?")
        return None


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
