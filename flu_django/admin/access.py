"""Who may see which events, and which of their fields."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from django.contrib.admin import ModelAdmin
from django.contrib.admin.utils import flatten_fieldsets
from django.core.exceptions import ObjectDoesNotExist
from django.db import connections
from django.db.models import Model
from django.forms import ALL_FIELDS
from django.http import HttpRequest

from flu_django.capture.build.lookup import entities_by_name, fields_by_name
from flu_django.capture.build.options import fixed_emitter
from flu_django.capture.build.registry import entity_of
from flu_django.capture.meta import lineage, pk_fields
from flu_django.checks.tenants import is_in_tenant
from flu_django.events.event import ENTITY_CHANGE, Event
from flu_django.events.names import mask_keys


def mixes_tenants(model: type[Model]) -> bool:
    """Whether a row shares its key and its emitter with rows of other tenants."""
    entity = entity_of(model)
    return is_in_tenant() and fixed_emitter(entity.options.emitter if entity else None) is not None


def may_view_deleted(model_admin: Any, request: HttpRequest, row: Model) -> bool:
    """Where the admin's own rules cannot tell, it takes the permission to read the whole history."""
    may_read_all = request.user.has_perm("flu_django.view_recordedevent")
    # A queryset that shows only some rows cannot be asked about one that is gone.
    is_decided = not (visible := model_admin.get_queryset(request)).query.has_filters()
    is_decided &= not _overrides(model_admin, "get_object")
    # With `when`, events need not tell the change that hid the row.
    if (entity := entity_of(type(row))) and entity.options.when:
        is_decided &= not _overrides(model_admin, "has_view_permission", "has_change_permission")
    meta, quote = row._meta, connections[visible.db].ops.quote_name
    pointing = [
        each.related_model for each in meta.get_fields(include_hidden=True) if each.one_to_many or each.one_to_one
    ]
    emptied = {quote(model._meta.db_table) for model in (*lineage(type(row)), *pointing) if isinstance(model, type)}

    def notice(execute: Callable[..., Any], sql: str, *args: Any) -> Any:
        nonlocal is_decided
        # Nor can a rule that looks for the row, or for those that went with it.
        is_decided = is_decided and not any(table in sql for table in emptied)
        return execute(sql, *args)

    try:
        with connections[visible.db].execute_wrapper(notice):
            return bool(model_admin.has_view_or_change_permission(request, row)) and (is_decided or may_read_all)
    except ObjectDoesNotExist:  # It has read a field that no event tells, or followed a key to another deleted row.
        return may_read_all


def _overrides(model_admin: Any, *methods: str) -> bool:
    return any(getattr(type(model_admin), name) is not getattr(ModelAdmin, name) for name in methods)


def field_filter(model_admin: Any, request: HttpRequest, row: Model) -> Callable[[Event], Event]:
    """Takes the fields that this user may not see out of the row's events."""
    if (names := _history_fields(model_admin, request, row)) is None:
        return lambda event: event
    model = type(row)
    names |= {field.name for table in lineage(model) for field in pk_fields(table)}

    def shown(event: Event) -> Event:
        entity = entities_by_name().get(event.entity_name or "") or entity_of(model)
        fields = fields_by_name(entity.model if entity else model, event.timestamp)
        kept = {name for name, holders in fields.items() if all(field.name in names for field in holders)}
        if event.kind != ENTITY_CHANGE:  # A manual event may repeat a field's value.
            hidden = {
                key
                for name, holders in fields.items()
                if name not in kept or (entity and any(map(entity.masks, holders)))
                for key in (name, name.removesuffix("_id"))
            }
            return replace(event, data=mask_keys(event.data, lambda key, _: key in hidden))
        parts = {
            part: {name: value for name, value in getattr(event, part).items() if name in kept}
            for part in ("changes", "relations", "associations", "state")
        }
        return replace(event, data=event.data | parts)

    return shown


def _history_fields(model_admin: Any, request: HttpRequest, row: Model) -> set[str] | None:
    """None for all."""
    if (given := model_admin.history_fields) is not None:
        return None if given == ALL_FIELDS else set(given)
    try:
        return set(flatten_fieldsets(model_admin.get_fieldsets(request, row)))
    except ObjectDoesNotExist:  # The page depends on what is no longer known of a deleted row.
        return set()
