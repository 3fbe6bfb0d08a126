"""The page that says what is wrong, and what to do."""

import contextlib
from datetime import UTC, datetime, timedelta
from typing import Any, NamedTuple
from urllib.parse import urlencode

from django.contrib.admin.models import CHANGE
from django.core.exceptions import PermissionDenied
from django.db.models import Model
from django.http import HttpRequest, HttpResponse, HttpResponseRedirect
from django.template.response import TemplateResponse
from django.urls import NoReverseMatch, URLPattern, path, reverse
from django.utils import timezone

from flu_django.admin import actions
from flu_django.admin.base import SharedAdmin
from flu_django.checks.tenants import is_in_tenant
from flu_django.conf import get_settings
from flu_django.consumers.queue import lag, pausing
from flu_django.db.tables import own_rows
from flu_django.exceptions import FluError
from flu_django.models.deferred import DeferredEvent
from flu_django.models.failures import AbandonedEvent, FailedEvent, ParkedEvent
from flu_django.models.history import RecordedEvent, as_stored
from flu_django.operations import failures
from flu_django.operations.concerns import Concern, Thresholds, find_concerns, find_hints, find_notices
from flu_django.operations.status import Status, read_status
from flu_django.workers.activity import Activity

BROKER_PATIENCE_SECONDS = 1.0

_FAILURES = {"abandoned": AbandonedEvent, "parked": ParkedEvent}
_CHART_HOURS, _CHART_MINUTES = 24, 60
_CHART_HEIGHT, _BAR_PITCH = 48, 10
# For so long after an event, the overview says that events flow.
_FLOWING_SECONDS = 60


class _Bar(NamedTuple):
    start: datetime
    events: int
    x: int
    y: int
    height: int


class OverviewAdmin(SharedAdmin):
    def has_pause_permission(self, request: HttpRequest) -> bool:
        return request.user.has_perm("flu_django.pause_queue") and not is_in_tenant()

    def get_urls(self) -> list[URLPattern]:
        change = self.admin_site.admin_view(self.pause_view)
        return [
            path("", self.admin_site.admin_view(self.changelist_view), name="flu_django_overview_changelist"),
            path("pause/", change, {"paused": True}, name="flu_django_overview_pause"),
            path("resume/", change, {"paused": False}, name="flu_django_overview_resume"),
        ]

    def changelist_view(self, request: HttpRequest, extra_context: dict[str, Any] | None = None) -> HttpResponse:
        if not self.has_view_permission(request):
            raise PermissionDenied
        status = read_status(BROKER_PATIENCE_SECONDS)
        request.current_app = self.admin_site.name
        context = {
            **self.admin_site.each_context(request),
            "title": "Overview",
            "opts": self.opts,
            "status": status,
            "concerns": [(each, self._list_of(request, each)) for each in find_concerns(status, Thresholds())],
            "notices": list(find_notices(status)),
            "hints": list(find_hints(status)),
            "deferred_url": self._list_url(request, DeferredEvent),
            "failed": [
                self._failed(request, AbandonedEvent, status.abandoned),
                self._failed(request, ParkedEvent, status.parked),
            ],
            "flows": [_flow(kind, each, status) for kind, each in status.activity.items()],
            "keeps_history": get_settings().keeps_history,
            "history_url": self._list_url(request, RecordedEvent),
            "can_pause": self.has_pause_permission(request),
            **(extra_context or {}),
        }
        template = "overview_status.html" if "refresh" in request.GET else "overview.html"
        return TemplateResponse(request, f"admin/flu_django/{template}", context)

    def pause_view(self, request: HttpRequest, paused: bool) -> HttpResponse:
        if not self.has_pause_permission(request):
            raise PermissionDenied
        if actions.is_pressed(request, "Pause" if paused else "Resume"):
            self._pause_or_resume(request, paused)
        return HttpResponseRedirect(reverse("admin:flu_django_overview_changelist", current_app=self.admin_site.name))

    def _pause_or_resume(self, request: HttpRequest, paused: bool) -> None:
        try:
            queue = lag.find_queue(request.POST.get("queue", ""))
        except FluError as error:
            self.message_user(request, str(error), "error")
            return
        verb = "Paused" if paused else "Resumed"
        if (pausing.pause if paused else pausing.resume)(queue):
            actions.log(request, self.model, CHANGE, f"queue {queue}", f"{verb}.")
        self.message_user(request, f"{verb} {queue!r}. Every worker follows within 5 s.", "success")

    def _list_of(self, request: HttpRequest, concern: Concern) -> str | None:
        """The address of the events that it is about."""
        if concern.deferring_queue and (url := self._list_url(request, DeferredEvent)):
            return f"{url}?{urlencode({'queue': concern.deferring_queue})}"
        model = _FAILURES.get(concern.code)
        return self._list_url(request, model) if model else None

    def _list_url(self, request: HttpRequest, model: type[Model]) -> str | None:
        name = model._meta.model_name
        if request.user.has_perm(f"flu_django.view_{name}"):
            with contextlib.suppress(NoReverseMatch):  # This site may have the overview alone.
                return reverse(f"admin:flu_django_{name}_changelist", current_app=self.admin_site.name)
        return None

    def _failed(self, request: HttpRequest, model: type[FailedEvent], counts: dict[str, int]) -> dict[str, Any]:
        return {
            "title": model._meta.verbose_name_plural,
            "url": self._list_url(request, model),
            "reasons": [(reason, count, failures.ADVICE.get(reason)) for reason, count in counts.items()],
            "chart": _by_hour(model) if counts else None,
        }


def _flow(kind: str, activity: Activity, status: Status) -> dict[str, Any]:
    minutes = range(activity.minute - _CHART_MINUTES + 1, activity.minute + 1)
    starts = [as_stored(datetime.fromtimestamp(60 * minute, UTC)) for minute in minutes]
    is_flowing = activity.last_age is not None and activity.last_age < _FLOWING_SECONDS
    chart = _chart(starts, activity.by_minute[-_CHART_MINUTES:])
    state = "stopped" if status.is_broker_down else "flowing" if is_flowing else "idle"
    return {"kind": kind, "activity": activity, "state": state, "chart": chart}


def _by_hour(model: type[FailedEvent]) -> dict[str, Any]:
    """A range of the index for each hour. Grouping by hour would read every row, and needs MySQL's zone tables."""
    hour = timedelta(hours=1)
    last = timezone.now().replace(minute=0, second=0, microsecond=0)
    starts = [last - ago * hour for ago in reversed(range(_CHART_HOURS))]
    rows, field = own_rows(model), model.TIME_FIELD
    counts = [rows.filter(**{f"{field}__gte": start, f"{field}__lt": start + hour}).count() for start in starts]
    return _chart(starts, counts)


def _chart(starts: list[datetime], counts: list[int]) -> dict[str, Any]:
    heights = [count and max(2, _CHART_HEIGHT * count // max(counts)) for count in counts]
    bars = [
        _Bar(start, count, index * _BAR_PITCH, _CHART_HEIGHT - height, height)
        for index, (start, count, height) in enumerate(zip(starts, counts, heights, strict=True))
    ]
    return {"bars": bars, "peak": max(counts), "width": len(bars) * _BAR_PITCH, "height": _CHART_HEIGHT}
