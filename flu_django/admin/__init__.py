"""The operator's pages. For another AdminSite, register these classes on it."""

from django.contrib import admin

from flu_django.admin.failures import AbandonedEventAdmin, ParkedEventAdmin
from flu_django.models import AbandonedEvent, ParkedEvent
from flu_django.models.overview import Overview  # noqa

__all__ = ["AbandonedEventAdmin", "ParkedEventAdmin"]

admin.site.register(AbandonedEvent, AbandonedEventAdmin)
admin.site.register(ParkedEvent, ParkedEventAdmin)
