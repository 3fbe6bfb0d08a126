"""The operator's pages. For another AdminSite, call `register` with it."""

from django.contrib import admin

from flu_django.admin.deferred import DeferredEventAdmin
from flu_django.admin.failures import AbandonedEventAdmin, ParkedEventAdmin
from flu_django.admin.overview import OverviewAdmin
from flu_django.admin.recorded import RecordedEventAdmin
from flu_django.admin.timeline import HistoryMixin
from flu_django.models import AbandonedEvent, ParkedEvent, RecordedEvent
from flu_django.models.deferred import DeferredEvent
from flu_django.models.overview import Overview

__all__ = ["HistoryMixin", "register"]


def register(site: admin.AdminSite) -> None:
    site.register(Overview, OverviewAdmin)
    site.register(AbandonedEvent, AbandonedEventAdmin)
    site.register(ParkedEvent, ParkedEventAdmin)
    site.register(DeferredEvent, DeferredEventAdmin)
    site.register(RecordedEvent, RecordedEventAdmin)


register(admin.site)
