"""A row's timeline, on the History page of its own model's admin."""

import contextlib
from collections.abc import Collection
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from django.contrib import admin
from django.contrib.admin.utils import quote, unquote
from django.core import checks
from django.core.exceptions import PermissionDenied, ValidationError
from django.core.signing import BadSignature, Signer
from django.db import router
from django.db.models import Model
from django.forms import ALL_FIELDS
from django.http import HttpRequest, HttpResponse, HttpResponseRedirect
from django.template.response import TemplateResponse
from django.urls import reverse

from flu_django.admin import access
from flu_django.capture.build.registry import entity_of
from flu_django.conf import get_settings
from flu_django.conf.rules import suggest
from flu_django.db.tables import own_rows
from flu_django.events.event import Event
from flu_django.history import rows, timeline
from flu_django.history.catching_up import record_all
from flu_django.history.reading import Position
from flu_django.history.timeline import Entry
from flu_django.models import RecordedEvent

_Base = admin.ModelAdmin[Any] if TYPE_CHECKING else object
_TEMPLATE = "admin/flu_django/timeline.html"


class HistoryMixin(_Base):  # type: ignore[valid-type,misc]
    """Puts a row's events on its History page, also once the row is deleted. List it before ModelAdmin."""

    # The names of the fields that a timeline shows, or "__all__". By default, those on the row's own page.
    history_fields: Collection[str] | None = None

    def check(self, **kwargs: Any) -> list[checks.CheckMessage]:
        names = [field.name for field in (*self.opts.fields, *self.opts.many_to_many)]
        given = () if self.history_fields in (None, ALL_FIELDS) else self.history_fields or ()
        unknown = [given] if isinstance(given, str) else [name for name in given if name not in names]
        message = "history_fields is a list of the model's fields, so it cannot hold {!r}."
        errors = [
            checks.Error(message.format(name), suggest(name, names), type(self), "flu_django.E018") for name in unknown
        ]
        return [*super().check(**kwargs), *errors]

    def history_view(
        self, request: HttpRequest, object_id: str, extra_context: dict[str, Any] | None = None
    ) -> HttpResponse:
        record_all()
        if (instance := self.get_object(request, unquote(object_id))) is not None:
            response: HttpResponse = super().history_view(request, object_id, extra_context)
            if isinstance(response, TemplateResponse):  # Its page stays, below ours, whoever has changed it.
                page = response.resolve_template(response.template_name)
                ours = _timeline_of(self, instance, request, is_deleted=False)
                context = {**(response.context_data or {}), "flu_page": page, **ours}
                response.template_name, response.context_data = _TEMPLATE, context
            return response
        if (instance := _deleted_row(self, request, object_id)) is None:
            return super().history_view(request, object_id, extra_context)  # type: ignore[no-any-return]
        request.current_app = self.admin_site.name
        context = {
            **self.admin_site.each_context(request),
            "title": f"History of the deleted {self.opts.verbose_name} {instance.pk}",
            "opts": self.opts,
            "flu_page": "admin/flu_django/deleted_row.html",
            **_timeline_of(self, instance, request, is_deleted=True),
            **(extra_context or {}),
        }
        return TemplateResponse(request, _TEMPLATE, context)

    def change_view(self, request: HttpRequest, object_id: str, *args: Any, **kwargs: Any) -> HttpResponse:
        """A link to a row that is deleted leads to what happened to it."""
        response: HttpResponse = super().change_view(request, object_id, *args, **kwargs)
        if request.method == "GET" and isinstance(response, HttpResponseRedirect):
            with contextlib.suppress(PermissionDenied):
                if _deleted_row(self, request, object_id):
                    return HttpResponseRedirect(_history_url(self, unquote(object_id)))
        return response


def timeline_url(site: admin.AdminSite, request: HttpRequest, event: Event) -> str | None:
    """Of the row that an event is about, if this site has its timeline."""
    for model, model_admin in site._registry.items():
        entity = entity_of(model) if isinstance(model_admin, HistoryMixin) else None
        if entity and entity.name == event.entity_name and model_admin.has_view_or_change_permission(request):
            with contextlib.suppress(ValidationError, ValueError, TypeError):
                pk = model._meta.pk.to_python(event.entity_id)
                row = model_admin.get_object(request, str(pk)) or rows.recall(model, pk, router.db_for_read(model))
                if row and rows.name_of(row) == (event.key, event.emitter):
                    return _history_url(model_admin, pk)
    return None


def _history_url(model_admin: Any, pk: Any) -> str:
    name = f"admin:{model_admin.opts.app_label}_{model_admin.opts.model_name}_history"
    return reverse(name, args=[quote(pk)], current_app=model_admin.admin_site.name)


def _deleted_row(model_admin: Any, request: HttpRequest, object_id: str) -> Model | None:
    """None if it has no events, or still exists and is only hidden from this user. Raises PermissionDenied."""
    model, visible = model_admin.model, model_admin.get_queryset(request)
    try:
        pk = model._meta.pk.to_python(unquote(object_id))
        if model._base_manager.using(visible.db).filter(pk=pk).exists() or not (
            row := rows.recall(model, pk, visible.db)
        ):
            return None
    except (ValidationError, ValueError):
        return None
    if not access.may_view_deleted(model_admin, request, row):
        raise PermissionDenied
    return row


def _timeline_of(model_admin: Any, instance: Model, request: HttpRequest, *, is_deleted: bool) -> dict[str, Any]:
    name, before, settings = rows.name_of(instance), None, get_settings()
    # Signed, or a user could type an address that leads past the start of the row's life.
    signer = Signer(salt=f"flu_django.timeline {request.user.pk} {name.key}")
    with contextlib.suppress(BadSignature):
        before = Position.parse(signer.unsign(request.GET.get("before", "")))
    recorded, mixes_tenants = own_rows(RecordedEvent).filter(name.condition), access.mixes_tenants(type(instance))
    page = timeline.latest_page(recorded.none() if mixes_tenants else recorded, before)
    shown = access.field_filter(model_admin, request, instance)
    entries, is_cut = page.entries[::-1], False
    count = _length_of_life(entries, has_ended=is_deleted and before is None)
    # Another row may have had this key before, and been one that this user may not view.
    if count is not None and not request.user.has_perm("flu_django.view_recordedevent"):
        entries, is_cut = entries[:count], bool(entries[count:] or page.earlier)
    return {
        "entries": [replace(entry, event=shown(entry.event)) for entry in entries],
        "mixes_tenants": mixes_tenants,
        "earlier": not is_cut and page.earlier and signer.sign(str(page.earlier)),
        "is_cut": is_cut,
        "is_latest": before is None,
        "is_deleted": is_deleted,
        "event_key": name.key,
        "history_days": settings.history_days,
        "is_tracked": entity_of(type(instance)) is not None,
        "knows_who": bool(settings.request_metadata),
    }


def _length_of_life(newest_first: list[Entry], *, has_ended: bool) -> int | None:
    """How many are those of the key's last row. None if its start is not among them."""
    for place, entry in enumerate(newest_first):
        if entry.event.action == "create":
            return place + 1
        if entry.event.action == "destroy" and not has_ended:
            return place
        has_ended = has_ended and entry.event.action is None
    return None
