"""What is remembered of each key of a replica: one short row, in the replica's own database."""

import json
import time
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

import orjson
from django.db import connections, transaction
from django.db.models import F
from django.db.models.functions import Greatest

from flu_django.broker.publisher import in_windows
from flu_django.conf import get_settings
from flu_django.db.inserts import insert_new, insert_or_update
from flu_django.db.tables import chunks, own_rows, own_rows_of, rows_with_keys
from flu_django.models.consumers import digest
from flu_django.models.deferred import DeferredEvent
from flu_django.models.failures import ParkedEvent
from flu_django.models.replicas import ReplicaLock, ReplicaRow
from flu_django.replicas.mapping import Replica
from flu_django.replicas.merging import Sequences

PRUNED_TOGETHER = 500

_COLUMNS = ("digest", "replica", "key", "sequences", "held", "kept_since")
# How `Sequences` is spelled in a row, of which there are as many as in the replica.
_LETTERS = {"created": "c", "destroyed": "d", "fields": "f", "links": "l", "link_floor": "lf", "next_floor": "nf"}
_ABSENT = "a"


@dataclass(slots=True)
class Record:
    digest: str
    sequences: Sequences = field(default_factory=Sequences)
    # The values that came before the row's create.
    held: dict[str, Any] = field(default_factory=dict)
    # Whether the replica's table has the row.
    exists: bool = False
    # That of its events.
    key: str = ""
    kept_since: float | None = None
    is_stored: bool = False


def lock(name: str, using: str, sequence: int = 0) -> None:
    """Until the transaction ends, nobody else changes this replica. `sequence` is the highest that is to be applied."""
    row = own_rows(ReplicaLock, using).filter(pk=digest(name))
    while not row.update(highest_sequence=Greatest(F("highest_sequence"), sequence)):
        insert_new(connections[using], ReplicaLock, ("digest", "highest_sequence"), [(digest(name), 0)])


def highest_sequence(replica: Replica) -> int:
    row = own_rows(ReplicaLock, replica.using).filter(pk=digest(replica.name)).first()
    return row.highest_sequence if row else 0


def load(replica: Replica, texts: Iterable[str]) -> list[Record]:
    """A record for each of these keys, in their order."""
    name, fields = replica.name, [each.attname for each in replica.columns]
    digests = [_as_uuid(digest(name, text)) for text in texts]
    rows = rows_with_keys(connections[replica.using], ReplicaRow, _COLUMNS, digests)
    stored = {record.digest: record for record in (_from_row(row, fields) for row in rows)}
    return [stored.get(each) or Record(each) for each in digests]


def save(name: str, using: str, records: Iterable[Record]) -> None:
    rows, empty, now = [], [], time.time()
    for record in records:
        if record.sequences.highest:
            rows.append(_to_row(name, record, now))
        elif record.is_stored:
            empty.append(record.digest)
    for window in in_windows((row, len(row[3]) + len(row[4])) for row in rows):
        insert_or_update(connections[using], ReplicaRow, _COLUMNS, window)
    for chunk in chunks(empty):
        own_rows(ReplicaRow, using).filter(pk__in=chunk)._raw_delete(using)


def prune(using: str) -> bool:
    """Forget one batch of the tombstones, held values and stamps of links that have expired. Says if more may wait."""
    horizon = time.time() - get_settings().tombstone_days * 86400
    expired = own_rows(ReplicaRow, using).filter(kept_since__lt=horizon)
    if (name := expired.values_list("replica", flat=True).order_by("kept_since").first()) is None:
        return False
    with transaction.atomic(using):
        lock(name, using)
        records = [_from_row(row, ()) for row in expired.filter(replica=name).values_list(*_COLUMNS)[:PRUNED_TOGETHER]]
        awaited = _keys_of_waiting_events({record.key for record in records})
        for record in records:
            record.kept_since = None
            if record.key in awaited:
                continue
            if record.exists:
                record.sequences.raise_floor(record.sequences.next_floor)
            else:
                record.sequences = Sequences()
        save(name, using, records)
    return True


def _keys_of_waiting_events(keys: Collection[str]) -> set[str]:
    """However late such an event is retried, it must find what came after it."""
    tables = [own_rows(ParkedEvent), own_rows_of(DeferredEvent.with_queued)]
    return {key for table in tables for key in table.filter(key__in=keys).values_list("key", flat=True).distinct()}


def _as_uuid(digits: str) -> str:
    """With a version and a variant, since MariaDB refuses some UUIDs that have neither."""
    return f"{digits[:12]}4{digits[13:16]}8{digits[17:]}"


def _from_row(row: tuple[Any, ...], fields: Iterable[str]) -> Record:
    row_digest, _, key, stored, held, kept_since = row
    # Not orjson for the values, since it would round an integer past 64 bits.
    parts, values = orjson.loads(stored), json.loads(held or "{}")
    parts["l"] = values.get("links") or parts.get("l", {})
    sequences = Sequences(**{name: parts[letter] for name, letter in _LETTERS.items() if letter in parts})
    sequences.fields = dict.fromkeys(fields, sequences.created) | sequences.fields
    digits = str(row_digest).replace("-", "")  # Each driver has its own form for a UUID.
    return Record(digits, sequences, values.get("values", {}), _ABSENT not in parts, key, kept_since, True)


def _to_row(name: str, record: Record, now: float) -> tuple[Any, ...]:
    sequences, held = record.sequences, ""
    if not (record.exists and record.kept_since and sequences.links):
        # A busy row's time is not put off with each change, or the stamps of its links would never expire.
        record.kept_since = now if sequences.links or not record.exists else None
        sequences.next_floor = sequences.highest_of_links if sequences.links else 0
    parts: dict[str, Any] = {letter: getattr(sequences, part) for part, letter in _LETTERS.items()}
    parts["f"] = _exceptions(sequences.fields, sequences.created)
    if not record.exists:
        parts[_ABSENT] = 1
        if (links := parts.pop("l")) or record.held:  # Apart, so that `flu forget` can erase them.
            held = json.dumps({"values": record.held, "links": links})
    stored = orjson.dumps({letter: part for letter, part in parts.items() if part}).decode()
    return record.digest, name, record.key if record.kept_since else "", stored, held, record.kept_since


def _exceptions(fields: Mapping[str, int], usual: int) -> dict[str, int]:
    """Most fields of most rows are as their create left them, which goes without saying."""
    return {name: sequence for name, sequence in fields.items() if sequence != usual}
