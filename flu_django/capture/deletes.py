"""`delete()` and its cascades. Rows are locked as Django comes to them, so in Django's own order."""

from collections.abc import Callable, Sequence
from contextvars import ContextVar
from functools import partial
from typing import Any

from django.db import connections, transaction
from django.db.backends.base.base import BaseDatabaseWrapper
from django.db.models import CASCADE, Model
from django.db.models.deletion import Collector
from django.db.models.sql import DeleteQuery, UpdateQuery

from flu_django.capture.draft import Draft
from flu_django.capture.entities import Entity
from flu_django.capture.links import Links
from flu_django.capture.registry import watchers_of
from flu_django.capture.rows import Reader, Row, Rows, chunks, pk_fields, pk_tuple
from flu_django.capture.watching import Watch
from flu_django.delivery.dispatch import dispatch
from flu_django.events.message import Message

_running: ContextVar["_Deletion | None"] = ContextVar("flu_deletion", default=None)


def has_signal_listeners(original: Callable[..., bool], collector: Collector, model: type[Model]) -> bool:
    """Rules out the fast delete of a watched model, which would not say which rows it removes."""
    return original(collector, model) or bool(watchers_of(model))


def delete(original: Callable[..., Any], collector: Collector) -> Any:
    if not any(map(watchers_of, collector.data)):
        return original(collector)
    with transaction.atomic(collector.using, savepoint=False):
        token = _running.set(_Deletion(collector))
        try:
            return original(collector)
        finally:
            _running.reset(token)


def update_batch(original: Callable[..., None], query: UpdateQuery, pks: Any, values: Any, using: str) -> None:
    """SET_DEFAULT and SET(function), which bypass `QuerySet.update()`."""
    model: Any = query.model
    watch = Watch(model, [watcher for watcher in watchers_of(model) if watcher.notices(values)], connections[using])
    keys = [pk_tuple(model, pk) for pk in sorted(pks)]
    watch.lock(keys)
    original(query, pks, values, using)
    after = watch.read(keys)
    # On MySQL, Django also clears a cascading key just before it deletes the row. That is no change of its own.
    if (deletion := _running.get()) and all(
        model._meta.get_field(name).remote_field.on_delete is CASCADE for name in values
    ):
        for watcher, before, rows in zip(watch.watchers, watch.before, after, strict=True):
            if isinstance(watcher, Entity):
                deletion.uncleared[watcher] = before | deletion.uncleared.get(watcher, {})
                rows.update(before)
    watch.report(after)


def delete_batch(original: Callable[..., int], query: DeleteQuery, pks: Sequence[Any], using: str) -> int:
    model = query.model
    assert model
    if (deletion := _running.get()) is None or deletion.connection.alias != using:
        return original(query, pks, using)
    keys = [pk_tuple(model, pk) for pk in reversed(pks)]  # Django deletes from the highest key down.
    doomed, locked = deletion.lock(model, keys)
    links = Watch(model, _links(model), deletion.connection)
    links.lock(keys)
    if links.watchers:
        locked = links.watchers[0].reader(deletion.connection), links.before[0]
    if locked and len(locked[1]) < len(pks):
        # A row that was gone has no lock. If it is inserted again just now, it must not be deleted unseen.
        reader, rows = locked
        present = [reader.key(row, deletion.connection) for row in rows.values()]
        pks = present if model._meta.is_composite_pk else [key[0] for key in present]
    count = original(query, pks, using)
    for watcher, rows in zip(_links(model), links.before, strict=True):
        dispatch(
            deletion.connection, watcher.report(deletion.connection, rows, {}, drafts=deletion.of_links.get(watcher))
        )
    deletion.report(doomed)
    return count


class _Deletion:
    """One call of `delete()`, with all that it cascades to."""

    def __init__(self, collector: Collector) -> None:
        self.connection: BaseDatabaseWrapper = connections[collector.using]
        self.uncleared: dict[Entity, Rows] = {}
        # A multi-table row is collected once for each of its tables, and reported once, as its most derived model.
        self._reported: set[str] = set()
        self._drafts: dict[tuple[Entity, str], Draft | None] = {}
        self._children: list[Entity] = []
        self.of_links = {
            links: links.draft_ahead(self.connection, instances)
            for model, instances in collector.data.items()
            for links in _links(model)
            if links.owner.options.needs_instance
        }
        asked = set()
        for model in sorted(collector.data, key=lambda model: -len(model._meta.all_parents)):
            if not (entity := _own_entity(model)):
                continue
            if entity.reader(self.connection).model._meta.parents:
                self._children.append(entity)
            if entity.options.needs_instance:  # Now, while the rows that the functions may read are all there.
                for instance in collector.data[model]:
                    if (key := entity.key_of(instance)) not in asked:
                        asked.add(key)
                        self._drafts[entity, key] = entity.draft("destroy", partial(_same, instance))

    def lock(
        self, model: type[Model], keys: list[tuple[Any, ...]]
    ) -> tuple[list[tuple[Entity, Row]], tuple[Reader, Rows] | None]:
        """The rows that go with these, and that were not reported under another of their tables.

        Also all that the table itself holds for these keys, where that was read without a join.
        """
        table = model._meta.concrete_model or model
        entities = [child for child in self._children if issubclass(child.model, table)]
        if (own := _own_entity(model)) and own not in entities:
            entities.append(own)
        doomed, locked = [], None
        for entity in entities:
            uncleared, reader = self.uncleared.get(entity, {}), entity.reader(self.connection)
            rows = reader.read(self.connection, keys, pk_fields(model))
            if entity is own and not table._meta.parents:
                locked = reader, rows
            for identity, row in rows.items():
                if self._children:
                    if (key := entity.key_of_row(self.connection, row)) in self._reported:
                        continue
                    self._reported.add(key)
                doomed.append((entity, uncleared.get(identity, row)))
        return doomed, locked

    def report(self, doomed: list[tuple[Entity, Row]]) -> None:
        for chunk in chunks(doomed):
            dispatch(self.connection, [message for entity, row in chunk if (message := self._event(entity, row))])

    def _event(self, entity: Entity, row: Row) -> Message | None:
        if self._drafts and (asked := (entity, entity.key_of_row(self.connection, row))) in self._drafts:
            draft = self._drafts.pop(asked)
            return entity.event(self.connection, "destroy", row, draft=draft) if draft else None
        return entity.event(self.connection, "destroy", row)


def _links(model: type[Model]) -> list[Links]:
    return [each for each in watchers_of(model) if isinstance(each, Links)]


def _own_entity(model: type[Model]) -> Entity | None:
    return next((each for each in watchers_of(model) if isinstance(each, Entity) and each.model is model), None)


def _same(instance: Model) -> Model:
    return instance
