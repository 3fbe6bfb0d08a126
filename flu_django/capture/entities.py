"""A tracked model: which columns it reports, and the events that the differences between its rows make."""

from collections.abc import Callable, Collection, Mapping, Sequence
from functools import cached_property
from typing import Any

import orjson
from django.db.backends.base.base import BaseDatabaseWrapper
from django.db.models import ManyToManyField, Model
from django.utils.crypto import salted_hmac

from flu_django.capture.draft import Draft
from flu_django.capture.fields import simplifier
from flu_django.capture.options import TrackOptions
from flu_django.capture.rows import AnyField, Reader, Row, Rows, Selected, pk_fields
from flu_django.conf import get_settings
from flu_django.db.guard import call_guarded
from flu_django.events.event import ENTITY_CHANGE
from flu_django.events.message import Message
from flu_django.events.names import FILTERED, is_masked, spelled
from flu_django.events.values import fingerprint, to_json

# Finds the instance that the application holds for a row's primary key, if it holds one.
InstanceFinder = Callable[[tuple[Any, ...]], Model | None]


def root_of(model: type[Model]) -> type[Model]:
    """The top of a multi-table family."""
    concrete = model._meta.concrete_model or model
    return root_of(next(iter(concrete._meta.parents))) if concrete._meta.parents else concrete


def is_named(field: AnyField, names: Collection[str]) -> bool:
    return field.name in names or field.attname in names


class Column:
    """One value of a row, as events show it."""

    def __init__(self, selected: Selected, index: int, *, masked: bool) -> None:
        self.index = index
        self.name = spelled(selected.field.attname)
        self.masked = masked
        self.automatic = bool(getattr(selected.field, "auto_now", False))
        self._to_python = selected.to_python
        self._simplify = simplifier(selected.field)
        self._is_raw = not (selected.converters or self._simplify)

    def plain(self, row: Row, connection: BaseDatabaseWrapper) -> Any:
        if self._is_raw:
            return row[self.index]
        value = self._to_python(row[self.index], connection)
        return self._simplify(value) if self._simplify and value is not None else value

    def shown(self, row: Row, connection: BaseDatabaseWrapper) -> Any:
        if (value := row[self.index] if self._is_raw else self.plain(row, connection)) is None:
            return None
        return FILTERED if self.masked else to_json(value)

    def change(self, before: Row, after: Row, connection: BaseDatabaseWrapper) -> list[Any] | None:
        old, new = self.shown(before, connection), self.shown(after, connection)
        # Masking hides a difference, and so does Python, to which 1 is True.
        if old == new and fingerprint(self.plain(before, connection)) == fingerprint(self.plain(after, connection)):
            return None
        return [old, new]


class Entity:
    def __init__(self, model: type[Model], options: TrackOptions, name: str, root_name: str) -> None:
        self.model = self.subject = model
        self.options = options
        self.name = name
        self.root_name = root_name
        meta = model._meta
        excluded = {*options.exclude, *get_settings().excluded_fields}
        visible = [field for field in (*meta.concrete_fields, *meta.many_to_many) if not is_named(field, excluded)]
        chosen = [field for field in visible if options.fields is None or is_named(field, options.fields)]
        self.many_to_many = [field for field in chosen if isinstance(field, ManyToManyField)]
        self.tracked = [field for field in chosen if not field.many_to_many]
        self.associations = [field for field in visible if field.many_to_one or field.one_to_one]
        self.state = [field for field in visible if options.snapshot and not field.many_to_many]
        self.root_key = pk_fields(root_of(model))
        self._layouts: dict[str, _Layout] = {}

    def masks(self, field: AnyField) -> bool:
        if getattr(field.remote_field, "parent_link", False) and self.masks(field.target_field):  # type: ignore[attr-defined]
            return True
        return is_named(field, self.options.mask) or is_masked(field.attname)

    def notices(self, names: Collection[str]) -> bool:
        """Whether a write to these fields alone could make an event."""
        return any(is_named(field, names) for field in pk_fields(self.model)) or any(
            field.generated or is_named(field, names) for field in self.tracked
        )

    def reader(self, connection: BaseDatabaseWrapper) -> Reader:
        return self._layout(connection).reader

    def key_of(self, instance: Model) -> str:
        parts = []
        for field in self.root_key:
            value, simplify = field.to_python(getattr(instance, field.attname)), simplifier(field)
            parts.append(simplify(value) if simplify else value)
        return self._key(parts)

    def key_of_row(self, connection: BaseDatabaseWrapper, row: Row) -> str:
        return self._key([column.plain(row, connection) for column in self._layout(connection).root_key])

    def report(
        self, connection: BaseDatabaseWrapper, before: Rows, after: Rows, find: InstanceFinder | None = None
    ) -> list[Message]:
        """One event for each row that differs."""
        messages = [
            self.event(connection, "destroy", row, find=find) for key, row in before.items() if key not in after
        ]
        for key, row in after.items():
            if (old := before.get(key)) is None:
                messages.append(self.event(connection, "create", row, find=find))
            elif old != row:
                messages.append(self._update(connection, old, row, find))
        return [message for message in messages if message]

    def draft(self, action: str, load: Callable[[], Model]) -> Draft | None:
        """Ask the user's functions about an event. None if `when` vetoes it."""
        draft, options = Draft(), self.options
        instance = draft.attempt(load) if options.needs_instance else None
        if instance is not None:
            if options.when and draft.attempt(_vetoes, options.when, instance, action):
                return None
            draft.ask_metadata(options.metadata_for(action), instance)
        draft.ask_emitter(options.emitter, instance)
        return draft

    def event(
        self,
        connection: BaseDatabaseWrapper,
        action: str,
        row: Row,
        *,
        find: InstanceFinder | None = None,
        draft: Draft | None = None,
        changes: dict[str, list[Any]] | None = None,
        relations: Mapping[str, Any] | None = None,
        status: str = "new",
    ) -> Message | None:
        layout = self._layout(connection)
        if not (draft := draft or self.draft(action, lambda: self._instance(connection, row, find))):
            return None
        entity_id: Any = [draft.attempt(column.shown, row, connection) for column in layout.pk]
        entity_id = entity_id if self.model._meta.is_composite_pk else entity_id[0]
        if action == "create":
            values = _show(layout.tracked, row, connection, draft)
            changes = {name: [None, value] for name, value in values.items() if value is not None}
        elif action == "destroy":
            changes = {layout.pk_name: [entity_id, None]}
        data = {
            "entityId": entity_id,
            "entityName": self.name,
            "actionName": action,
            "changes": changes or {},
            "associations": _show(layout.associations, row, connection, draft),
            "userMetadata": draft.user_metadata,
            "requestId": draft.context.get("requestId"),
            "requestMetadata": draft.context.get("requestMetadata", {}),
        }
        if relations:
            data["relations"] = relations
        if self.options.snapshot:
            data["state"] = _show(layout.state, row, connection, draft)
        key = draft.attempt(self.key_of_row, connection, row)
        return draft.encode(f"{action} {self.name}", ENTITY_CHANGE, data, key, status)

    def _update(
        self, connection: BaseDatabaseWrapper, before: Row, after: Row, find: InstanceFinder | None
    ) -> Message | None:
        changes, failure, deliberate = {}, None, False
        for column in self._layout(connection).tracked:
            if before[column.index] != after[column.index]:
                try:
                    if pair := column.change(before, after, connection):
                        changes[column.name] = pair
                        deliberate = deliberate or not column.automatic
                except Exception as error:
                    failure = error
        if not (deliberate or failure):
            return None
        if not (draft := self.draft("update", lambda: self._instance(connection, after, find))):
            return None
        draft.error = draft.error or failure
        return self.event(connection, "update", after, draft=draft, changes=changes)

    def _instance(self, connection: BaseDatabaseWrapper, row: Row, find: InstanceFinder | None) -> Model:
        reader = self.reader(connection)
        held = find(reader.key(row, connection)) if find else None
        return held if isinstance(held, self.model) else reader.instance(self.model, row, connection)

    def _key(self, values: Sequence[Any]) -> str:
        text = ",".join(
            [part if type(part := to_json(each)) is str else orjson.dumps(part).decode() for each in values]
        )
        if self._hides_key:
            text = salted_hmac("flu_django.key", text, algorithm="sha256").hexdigest()[:32]
        return f"{self.root_name}:{text}"

    @cached_property
    def _hides_key(self) -> bool:
        return any(map(self.masks, self.root_key))

    def _layout(self, connection: BaseDatabaseWrapper) -> "_Layout":
        if (layout := self._layouts.get(connection.alias)) is None:
            layout = self._layouts[connection.alias] = _Layout(self, connection)
        return layout


class _Layout:
    """Where an entity's values stand in the rows that one database returns."""

    def __init__(self, entity: Entity, connection: BaseDatabaseWrapper) -> None:
        pk = pk_fields(entity.model)
        shown = [*entity.tracked, *entity.associations, *entity.state]
        fields = list(dict.fromkeys([*pk, *entity.root_key, *shown, *map(_link_target, entity.many_to_many)]))
        self.reader = Reader(entity.model, fields, connection)
        columns = {
            selected.field: Column(selected, index, masked=entity.masks(selected.field))
            for index, selected in enumerate(self.reader.columns)
        }
        self.pk_name = spelled(entity.model._meta.pk.attname)
        self.pk = [columns[field] for field in pk]
        self.root_key = [columns[field] for field in entity.root_key]
        self.tracked = [columns[field] for field in entity.tracked]
        self.associations = [columns[field] for field in entity.associations]
        self.state = [columns[field] for field in entity.state]


def _vetoes(when: Callable[[Model, str], object], instance: Model, action: str) -> bool:
    return call_guarded(lambda: not when(instance, action))  # A queryset runs its query only when it is judged.


def _link_target(field: Any) -> AnyField:
    """The owner's field that a through table points at."""
    target: AnyField = field.remote_field.through._meta.get_field(field.m2m_field_name()).target_field
    return target


def _show(columns: Sequence[Column], row: Row, connection: BaseDatabaseWrapper, draft: Draft) -> dict[str, Any]:
    shown = {}
    for column in columns:
        try:
            shown[column.name] = column.shown(row, connection)
        except Exception as error:
            draft.error = draft.error or error
    return shown
