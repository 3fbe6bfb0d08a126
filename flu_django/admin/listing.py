"""Filters and pages that stay quick over a million rows."""

from datetime import timedelta
from typing import Any

from django.contrib import admin
from django.core.paginator import Page, Paginator
from django.http import HttpRequest
from django.utils import timezone

from flu_django.db.tables import own_rows
from flu_django.events.values import clean_text
from flu_django.operations.failures import Rows, distinct_values
from flu_django.operations.readable import printable, shorten

_MAX_CHOICES = 50


class ValueFilter(admin.SimpleListFilter):
    """Offers the values of the indexed field `parameter_name`."""

    parameter_name: str

    def lookups(self, request: HttpRequest, model_admin: Any) -> list[tuple[str, str]]:
        values = distinct_values(own_rows(model_admin.model), self.parameter_name, _MAX_CHOICES)
        # Django drops a filter that has no choices, and would then list, and act on, every row.
        if (chosen := self.value()) is not None and chosen not in values:
            values.append(chosen)
        return [(value, shorten(printable(value), 60)) for value in values]

    def queryset(self, request: HttpRequest, queryset: Rows) -> Rows:
        chosen = self.value()
        return queryset if chosen is None else queryset.filter(**{self.parameter_name: clean_text(chosen)})


class NameFilter(ValueFilter):
    title = parameter_name = "name"


class QueueFilter(ValueFilter):
    title = parameter_name = "queue"


class DateFilter(admin.SimpleListFilter):
    title = "date"
    parameter_name = "when"

    _SPANS = {
        "hour": ("Past hour", "gte", timedelta(hours=1)),
        "day": ("Past 24 hours", "gte", timedelta(days=1)),
        "week": ("Past 7 days", "gte", timedelta(days=7)),
        "before-week": ("Over 7 days ago", "lt", timedelta(days=7)),
        "before-month": ("Over 30 days ago", "lt", timedelta(days=30)),
    }

    def lookups(self, request: HttpRequest, model_admin: Any) -> list[tuple[str, str]]:
        return [(value, label) for value, (label, _, _) in self._SPANS.items()]

    def queryset(self, request: HttpRequest, queryset: Rows) -> Rows:
        if (chosen := self.value()) not in self._SPANS:
            return queryset if chosen is None else queryset.none()
        _, lookup, age = self._SPANS[chosen]
        return queryset.filter(**{f"{queryset.model.TIME_FIELD}__{lookup}": timezone.now() - age})


class IndexPaginator(Paginator):  # type: ignore[type-arg]
    """Finds a page's row numbers first, from the nearer end, so that a late page skips index entries and not rows."""

    object_list: Rows

    def page(self, number: int | str) -> Page[Any]:
        page = super().page(number)
        start, stop = max(page.start_index() - 1, 0), page.end_index()
        numbers = self.object_list.values_list("pk", flat=True)
        if start > self.count // 2:
            numbers, start, stop = numbers.reverse(), self.count - stop, self.count - start
        page.object_list = self.object_list.filter(pk__in=list(numbers[start:stop]))
        return page
