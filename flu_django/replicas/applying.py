"""Applies a batch of events to replicas, in the handler's transaction."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from operator import attrgetter
from typing import Any, NamedTuple

from django.db import DataError, connections

from flu_django import signals
from flu_django.capture.changes import Values
from flu_django.capture.meta import AnyField, Key, pk_of, takes_time
from flu_django.capture.orm.rows import Reader
from flu_django.capture.orm.tables import table_of
from flu_django.db.errors import first_line
from flu_django.events.event import Event, key_of_event
from flu_django.models.failures import stored_key
from flu_django.replicas import bookkeeping
from flu_django.replicas.deltas import translator_of
from flu_django.replicas.mapping import Replica
from flu_django.replicas.merging import Delta, MergedRow
from flu_django.replicas.values import MisfitError
from flu_django.replicas.writing import Writer


class Change(NamedTuple):
    key: Key
    delta: Delta
    # The `key` of the row's events.
    event_key: str


def apply_events(replicas: Iterable[Replica], events: Sequence[Event]) -> None:
    by_source = {(each.emitter, each.entity): each for each in replicas}
    changes: dict[Replica, list[Change]] = defaultdict(list)
    for event in events:
        replica = by_source[event.emitter, event.name.partition(" ")[2]]
        changes[replica].append(Change(*translator_of(replica).read(event), key_of_event(event)))
    # Every worker takes the locks in one order. Receivers come last, so that they see the whole batch.
    changed = {each: apply_changes(each, changes[each]) for each in sorted(changes, key=attrgetter("name"))}
    for replica, keys in changed.items():
        announce(replica, keys)


def apply_changes(replica: Replica, changes: Sequence[Change]) -> list[Key]:
    """Returns the keys of the rows that were written."""
    bookkeeping.lock(replica.name, replica.using, max(change.delta.sequence or 0 for change in changes))
    event_keys = {change.key: change.event_key for change in changes}
    records = bookkeeping.load(replica, map(translator_of(replica).keys.text, event_keys))
    reader = Reader(table_of(replica.model, connections[replica.using]))
    present = set(map(reader.key, reader.find(replica.key_fields, event_keys)))
    rows = {
        key: MergedRow(record.sequences, record.held, in_table=key in present)
        for key, record in zip(event_keys, records, strict=True)
    }
    for change in changes:
        rows[change.key].merge(change.delta)
    try:
        written = _write(replica, rows)
    except DataError as error:  # Such as a limit that only the column has.
        raise MisfitError(f"A value for {replica.label} does not fit its column ({first_line(error)}).") from None
    unmentioned = dict.fromkeys(translator_of(replica).converters, 0)
    for (key, row), record in zip(rows.items(), records, strict=True):
        row.sequences.fields = unmentioned | row.sequences.fields
        record.sequences, record.held = row.sequences, {} if row.exists else row.values
        record.kept_since = record.kept_since if row.is_kept else None
        record.exists, record.key = row.exists, stored_key(event_keys[key])
    bookkeeping.save(replica.name, replica.using, records)
    return written


def announce(replica: Replica, keys: Sequence[Key]) -> None:
    if keys:
        pks = [pk_of(replica.model, key) for key in keys]
        signals.replica_changed.send(replica.model, pks=pks, using=replica.using)


def _write(replica: Replica, rows: Mapping[Key, MergedRow]) -> list[Key]:
    """Deletes go first and inserts last, so that a unique value is free by the time another row takes it."""
    writer = Writer(replica)
    values = {key: _convert(replica, row) for key, row in rows.items()}  # Also of what is held, which must fit later.
    writer.delete([key for key, row in rows.items() if row.was_in_table and not row.is_kept])
    writer.update({key: values[key] for key, row in rows.items() if row.is_kept})
    writer.insert({key: values[key] for key, row in rows.items() if row.exists and not row.is_kept})
    for name, relation in replica.relations.items():
        targets = translator_of(replica).targets[name]
        writer.drop_links(relation, [key[0] for key, row in rows.items() if row.drops_links])
        pairs = {
            (key[0], targets.from_text(target)[0]): is_linked
            for key, row in rows.items()
            for (field, target), is_linked in row.links.items()
            if row.exists and field == name
        }
        writer.set_links(relation, pairs)
    return [
        key
        for key, row in rows.items()
        if (values[key] or row.links or row.drops_links if row.is_kept else row.exists or row.was_in_table)
    ]


def _convert(replica: Replica, row: MergedRow) -> Values:
    converters = translator_of(replica).converters
    values = {name: converters[name](value) for name, value in row.values.items() if name in converters}
    outdated = row.take_outdated()
    if outdated or (row.exists and not row.is_kept and len(values) < len(converters)):
        for field in replica.columns:
            if field.attname in outdated and _is_plain(default := field.get_default(), field):
                values[field.attname] = default
            elif not (row.is_kept or field.attname in values or _fills_itself(field)):
                raise MisfitError(
                    f"The event has no value for {replica.label}.{field.name}, or a masked one, and the field has no "
                    "default. Give it one, or name the source's field for it in the replica's fields."
                )
    return values


def _is_plain(default: Any, field: AnyField) -> bool:
    return not hasattr(default, "resolve_expression") and (default is not None or field.null)


def _fills_itself(field: AnyField) -> bool:
    return bool(field.null or takes_time(field, on_insert=True) or field.get_default() is not None)
