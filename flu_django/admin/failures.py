"""The lists and detail pages of abandoned and parked events."""

from typing import Any

from django.contrib import admin
from django.contrib.admin.helpers import ACTION_CHECKBOX_NAME
from django.db.models import Max
from django.http import HttpRequest, HttpResponse
from django.template.response import TemplateResponse

from flu_django.admin import actions, listing
from flu_django.admin.events import Button, StoredEventAdmin
from flu_django.operations import readable
from flu_django.operations.failures import Rows

_SHOWN_BEFORE_DELETING = 10


class FailedEventAdmin(StoredEventAdmin):
    buttons = [Button("retry", "Retry", "retry", actions.retry)]
    actions = ["retry_selected", "delete_selected"]
    gone_message = "That event has been retried or deleted already."

    def has_retry_permission(self, request: HttpRequest) -> bool:
        return self.permits(request, "retry")

    def history_of(self, row: Any) -> tuple[str, str]:
        return "Given up", ""

    @admin.action(description="Retry selected %(verbose_name_plural)s", permissions=["retry"])
    def retry_selected(self, request: HttpRequest, rows: Rows) -> None:
        actions.retry(request, rows)

    @admin.action(description="Delete selected %(verbose_name_plural)s", permissions=["delete"])
    def delete_selected(self, request: HttpRequest, rows: Rows) -> HttpResponse | None:
        """Django's own would load and name every row."""
        newest = request.POST.get("newest", "")
        if newest.isdecimal() and len(newest) <= 18:  # Events that failed after the question was asked are spared.
            actions.delete(request, rows.filter(pk__lte=int(newest)))
            return None
        request.current_app = self.admin_site.name
        sample, total = list(rows[:_SHOWN_BEFORE_DELETING]), rows.count()
        context = {
            **self.admin_site.each_context(request),
            "title": f"Delete {readable.counted(total, str(self.opts.verbose_name))}?",
            "opts": self.opts,
            "media": self.media,
            "sample": sample,
            "others": total - len(sample),
            "newest": rows.aggregate(newest=Max("pk"))["newest"] or 0,
            "selected": request.POST.getlist(ACTION_CHECKBOX_NAME),
            "select_across": request.POST.get("select_across", "0"),
        }
        return TemplateResponse(request, "admin/flu_django/confirm_delete.html", context)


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
