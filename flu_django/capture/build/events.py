"""The event that a row's change makes."""

import contextlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

from django.db.models import Model

from flu_django.capture.build.columns import Column, Columns, columns_for, key_of
from flu_django.capture.build.draft import Draft
from flu_django.capture.build.entities import Entity
from flu_django.capture.build.options import Predicate
from flu_django.capture.changes import Change, Unreadable, Values, same
from flu_django.capture.meta import pk_fields, root_of
from flu_django.conf import resolve
from flu_django.db.guard import call_guarded
from flu_django.events.event import ENTITY_CHANGE
from flu_django.events.message import Message


def build_events(entity: Entity, changes: Iterable[Change], using: str, status: str = "new") -> list[Message]:
    """A change makes none if nothing that is tracked has changed, or if `when` vetoes it."""
    columns = columns_for(entity.model)
    shared: Draft | None = None

    def start(change: Change) -> Draft:
        nonlocal shared
        if entity.options.needs_instance:
            return change.note or draft_event(entity, change, using)
        # No function of the user's looks at the row, so one draft serves them all.
        shared = shared or draft_event(entity, change, using)
        return shared

    return [message for change in changes if (message := compose(columns, change, start, status))]


def compose(columns: Columns, change: Change, start: Callable[[Change], Draft], status: str = "new") -> Message | None:
    """It needs no model. `start` is called only if something has changed, and its draft is left as it is."""
    action = change.action
    # What kept a part from being built. The event goes without that part, and is abandoned.
    failures: list[Exception] = []
    changes = differences(columns, change, failures) if action == "update" else {}
    if action == "update" and not (changes or failures or change.links):
        return None
    if (draft := start(change)).vetoed:
        return None
    data, key = describe(columns, change, changes, draft, failures)
    name = f"{action} {columns.entity_name}"
    return draft.encode(name, ENTITY_CHANGE, data, key, status, failures[0] if failures else None)


def describe(
    columns: Columns, change: Change, changes: dict[str, list[Any]], draft: Draft, failures: list[Exception]
) -> tuple[dict[str, Any], str | None]:
    """An event's data and its key. `changes` are the differences of an update, and otherwise empty."""
    action, values = change.action, change.after or change.before
    entity_id = key = None
    try:
        entity_id, key = columns.entity_id(values), columns.key(values)
    except Exception as error:
        failures.append(error)
    data = {
        "entityId": entity_id,
        "entityName": columns.entity_name,
        "actionName": action,
        "changes": changes,
        "associations": _show(columns.associations, values, failures),
        "userMetadata": draft.user_metadata,
        "requestId": draft.context.get("requestId"),
        "requestMetadata": draft.context.get("requestMetadata", {}),
    }
    if action == "create":
        for name, value in _show(columns.tracked, values, failures).items():
            if value is None:
                data.setdefault("nulls", []).append(name)
            else:
                changes[name] = [None, value]
    elif action == "destroy":
        changes[columns.pk_name] = [entity_id, None]
    if change.links:
        data["relations"] = _show_links(columns, change.links, failures)
    if columns.state is not None:
        data["state"] = _show(columns.state, values, failures)
    return data, key


def draft_event(entity: Entity, change: Change, using: str) -> Draft:
    """Ask the user's functions about an event."""
    draft, options = Draft(), entity.options
    if not options.needs_instance:
        draft.ask_emitter(options.emitter, None)
    elif (instance := draft.attempt(_instance, entity, change, using)) is not None:
        with _as_saved(instance, change, using):
            draft.vetoed = bool(options.when and draft.attempt(_vetoes, options.when, instance, change.action))
            if not draft.vetoed:
                draft.ask_metadata(options.metadata_for(change.action), instance)
                draft.ask_emitter(options.emitter, instance)
    return draft


def _vetoes(when: Predicate, instance: Model, action: str) -> bool:
    return call_guarded(lambda: not resolve(when)(instance, action))  # A queryset runs its query when it is judged.


def _instance(entity: Entity, change: Change, using: str) -> Model:
    """The application's own, if it stands for this row. In one that is made here, unread fields are deferred."""
    values, held = change.after or change.before, change.instance
    if isinstance(held, entity.model) and (not _has_key(held) or key_of(held) == columns_for(entity.model).key(values)):
        return held
    names = [field.attname for field in entity.model._meta.concrete_fields if field.attname in values]
    names = [name for name in names if type(values[name]) is not Unreadable]
    return entity.model.from_db(using, names, [values[name] for name in names])


def _has_key(instance: Model) -> bool:
    """Not while the database has yet to choose it."""
    held = [
        getattr(instance, field.attname) for field in (*instance._meta.pk_fields, *pk_fields(root_of(type(instance))))
    ]
    return not any(value is None or hasattr(value, "resolve_expression") for value in held)


@contextlib.contextmanager
def _as_saved(instance: Model, change: Change, using: str) -> Iterator[None]:
    """As the user's functions expect to find it. Django marks it so only after the whole write has succeeded."""
    state, held, values = instance._state, vars(instance), change.after
    kept = instance.pk, state.db, state.adding
    instance.pk, state.db, state.adding = instance.pk if _has_key(instance) else change.pk, using, False
    # What only the database can work out, such as `F("n") + 1`.
    unknown = {
        name: held[name]
        for field in instance._meta.concrete_fields
        if (name := field.attname) in held and name in values and type(values[name]) is not Unreadable
        if field.generated or hasattr(held[name], "resolve_expression")
    }
    held |= {name: values[name] for name in unknown}
    try:
        yield
    finally:
        held |= unknown
        instance.pk, state.db, state.adding = kept


def differences(columns: Columns, change: Change, failures: list[Exception]) -> dict[str, list[Any]]:
    """The pairs of values that differ, unless only `auto_now` ones do."""
    before, after = change.before, change.after
    changes, deliberate = {}, False
    for column in columns.tracked:
        if (name := column.attname) in before and name in after and not same(before[name], after[name]):
            try:
                if pair := column.change(before[name], after[name]):
                    changes[column.name] = pair
                    deliberate = deliberate or not column.automatic
            except Exception as error:
                failures.append(error)
    return changes if deliberate or failures else {}


def _show(columns: Sequence[Column], values: Values, failures: list[Exception]) -> dict[str, Any]:
    shown = {}
    for column in columns:
        if column.attname in values:  # The table may have lost it.
            try:
                shown[column.name] = column.shown(values[column.attname])
            except Exception as error:
                failures.append(error)
    return shown


def _show_links(
    columns: Columns, links: dict[str, tuple[list[Any], list[Any]]], failures: list[Exception]
) -> dict[str, Any]:
    try:
        return {
            columns.links[name].name: {
                "added": list(map(columns.links[name].shown, added)),
                "removed": list(map(columns.links[name].shown, removed)),
            }
            for name, (added, removed) in links.items()
        }
    except Exception as error:
        failures.append(error)
        return {}
