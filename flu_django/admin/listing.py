"""Filters and pages that stay quick over a million rows."""

from collections.abc import Iterator
from datetime import UTC, timedelta
from typing import Any

from django import forms
from django.contrib import admin
from django.contrib.admin.options import IncorrectLookupParameters
from django.contrib.admin.views.main import PAGE_VAR, ChangeList
from django.core.paginator import Page, Paginator
from django.http import HttpRequest
from django.utils import timezone
from django.utils.functional import cached_property

from flu_django.db.tables import own_rows
from flu_django.events.printing import printable, shorten
from flu_django.events.values import clean_text
from flu_django.operations.failures import distinct_values
from flu_django.operations.selections import Rows

# A list of recorded events counts, and pages through, no more than this.
MAX_LISTED = 10_000

_MAX_CHOICES = 50


class ValueFilter(admin.SimpleListFilter):
    """Offers the values of the indexed field `parameter_name`."""

    parameter_name: str
    template = "admin/flu_django/value_filter.html"
    # What to do about the values that it does not offer.
    way_to_others: str

    def lookups(self, request: HttpRequest, model_admin: Any) -> list[tuple[str, str]]:
        values = distinct_values(own_rows(model_admin.model), self.parameter_name, _MAX_CHOICES + 1)
        self.note = f"These are the first {_MAX_CHOICES}. {self.way_to_others}" if values[_MAX_CHOICES:] else ""
        del values[_MAX_CHOICES:]
        # Django drops a filter that has no choices, and would then list, and act on, every row.
        if (chosen := self.value()) is not None and chosen not in values:
            values.append(chosen)
        return [(value, shorten(printable(value), 60)) for value in values]

    def queryset(self, request: HttpRequest, queryset: Rows) -> Rows:
        chosen = self.value()
        return queryset if chosen is None else queryset.filter(**{self.parameter_name: clean_text(chosen)})


class NameFilter(ValueFilter):
    title = parameter_name = "name"
    way_to_others = "Search for any other name."


class QueueFilter(ValueFilter):
    title = parameter_name = "queue"
    way_to_others = "For another, add ?queue= and its name to the address."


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


class RangeFilter(admin.ListFilter):
    """From one time to another, in the user's time zone."""

    title = "exact time"
    template = "admin/flu_django/range_filter.html"

    _LOOKUPS = {"since": "gte", "before": "lt"}

    def __init__(self, request: HttpRequest, params: dict[str, Any], model: Any, model_admin: Any) -> None:
        super().__init__(request, params, model, model_admin)
        self.used_parameters = {name: params.pop(name)[-1] for name in self._LOOKUPS if name in params}
        self.others = [(name, value) for name, value in request.GET.items() if name not in (*self._LOOKUPS, PAGE_VAR)]
        self.error = ""

    def has_output(self) -> bool:
        return True

    def choices(self, changelist: Any) -> Iterator[Any]:
        return iter(())

    def expected_parameters(self) -> list[str | None]:
        return list(self._LOOKUPS)

    def queryset(self, request: HttpRequest, queryset: Rows) -> Rows:
        try:
            for name, typed in self.used_parameters.items():
                if instant := forms.DateTimeField(required=False).clean(typed):
                    instant.astimezone(UTC)  # At either end of the calendar, there may be no such time.
                    queryset = queryset.filter(**{f"{queryset.model.TIME_FIELD}__{self._LOOKUPS[name]}": instant})
        except (forms.ValidationError, OverflowError, ValueError):
            self.error = "That is no time. Write it as 2026-03-01 09:30."
            return queryset.none()
        return queryset


class ShrinkingChangeList(ChangeList):
    """A page that is no longer there gives way to the last. Django would show every row instead, with no filter."""

    def get_results(self, request: HttpRequest) -> None:
        self.newest = own_rows(self.model).order_by("pk").values_list("pk", flat=True).last()
        try:
            super().get_results(request)
        except IncorrectLookupParameters:
            self.page_num = self.model_admin.get_paginator(request, self.queryset, self.list_per_page).num_pages
            super().get_results(request)
        model_admin: Any = self.model_admin
        model_admin.prepare(self.result_list)


class IndexPaginator(Paginator):  # type: ignore[type-arg]
    """Finds a page's row numbers first, from the nearer end, so that a late page skips index entries and not rows."""

    object_list: Rows
    is_capped = False

    def page(self, number: int | str) -> Page[Any]:
        page = super().page(number)
        start, stop = max(page.start_index() - 1, 0), page.end_index()
        numbers = self.object_list.values_list("pk", flat=True)
        if start > self.count // 2 and not self.is_capped:
            numbers, start, stop = numbers.reverse(), self.count - stop, self.count - start
        page.object_list = self.object_list.filter(pk__in=list(numbers[start:stop]))
        return page


class CappedPaginator(IndexPaginator):
    """For a table that takes too long to count."""

    @cached_property
    def count(self) -> int:
        found: int = self.object_list.values("pk")[: MAX_LISTED + 1].count()
        self.is_capped = found > MAX_LISTED
        return min(found, MAX_LISTED)
