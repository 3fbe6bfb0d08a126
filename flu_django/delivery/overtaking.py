"""Marks the abandoned and parked events that a later one of their key has passed, so that no retry undoes that one."""

import itertools
import math
import time
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator
from dataclasses import replace
from typing import Any

from django.db.models import Manager, QuerySet
from django.db.models.functions import Length

from flu_django.broker.publisher import WINDOW_EVENTS, in_windows
from flu_django.db.tables import chunks, own_rows_of
from flu_django.delivery.sequences import offset_of
from flu_django.events import wire
from flu_django.events.event import Event, key_of_event
from flu_django.events.message import Message
from flu_django.models.failures import stored_key
from flu_django.models.outbox import OutboxEvent

_FRESH_SECONDS = 1.0
_MAX_KEYS = 900


def is_later(event: Event, other: Event) -> bool:
    """Whether both are of one key, and the first is the newer. Emitters, such as tenants, may share keys."""
    if not key_of_event(event) or (event.emitter, key_of_event(event)) != (other.emitter, key_of_event(other)):
        return False
    if event.sequence is None or other.sequence is None:
        return event.timestamp > other.timestamp
    return event.sequence > other.sequence


def events_in(rows: QuerySet[Any], note: Callable[[int], object] = int) -> Iterator[tuple[Any, Event]]:
    """Each with its row, and few at a time in memory. `note` hears how many rows each step has read."""
    offset = offset_of(rows.db) if rows.model is OutboxEvent else None
    heads = rest = rows.order_by("pk").values_list("pk", Length("body"))
    while page := list(rest[:WINDOW_EVENTS]):
        for numbers in in_windows(page):
            for row in rows.filter(pk__in=numbers).order_by("pk"):
                if event := wire.decode_or_none(bytes(row.body)):
                    is_unsent = offset is not None and event.sequence is None
                    yield row, replace(event, sequence=row.pk + offset) if is_unsent else event
        note(len(page))
        rest = heads.filter(pk__gt=page[-1][0])


class FailedKeys:
    """The keys in one table of failed events. While those are few, an event of any other key costs no query."""

    def __init__(self, manager: "Manager[Any]") -> None:
        self._manager = manager
        self._versions = itertools.count()
        self._version = next(self._versions)
        # In one value, since threads share it: its version, until when it holds, and the keys unless they are many.
        self._known: tuple[int, float, set[str] | None] = self._version, -math.inf, None

    def expire(self) -> None:
        """The table may have gained a row."""
        self._version = next(self._versions)

    def are_none(self) -> bool:
        return (known := self._few_keys()) is not None and not known

    def among(self, keys: Collection[str]) -> set[str]:
        """Given as rows store them."""
        if (known := self._few_keys()) is not None:
            return known.intersection(keys)
        return {key for part in chunks(keys) for key in self._keys().filter(key__in=part)}

    def mark(
        self, passing: Iterable[Event], counts: Callable[[Any, Event, Event], bool] = lambda *_: True, **only: str
    ) -> None:
        """`counts(row, its event, a later one)` can spare a row, and `only` filters them."""
        by_key, passed = defaultdict(list), defaultdict(list)
        for event in passing:
            by_key[stored_key(key_of_event(event))].append(event)
        if not (keys := self.among(by_key.keys() - {""})):
            return
        rows = own_rows_of(self._manager).filter(overtaken_by="", **only)
        for part in chunks(keys):
            for row, old in events_in(rows.filter(key__in=part).defer("error")):
                if new := next((new for new in by_key[row.key] if is_later(new, old) and counts(row, old, new)), None):
                    passed[new.id].append(row.pk)
        for event_id, numbers in passed.items():
            for part in chunks(numbers):
                rows.filter(pk__in=part).update(overtaken_by=event_id)

    def _few_keys(self) -> set[str] | None:
        version, until, known = self._known
        if version != self._version or time.monotonic() >= until:
            version, found = self._version, list(self._keys().filter(key__gt="")[: _MAX_KEYS + 1])
            known = set(found) if len(found) <= _MAX_KEYS else None
            self._known = version, time.monotonic() + _FRESH_SECONDS, known
        return known

    def _keys(self) -> QuerySet[Any, str]:
        return own_rows_of(self._manager).values_list("key", flat=True)


def mark_abandoned(keys: FailedKeys, passing: Collection[Message]) -> None:
    """Only those messages are decoded whose keys have an abandoned event."""
    if found := keys.among({message.key for message in passing if message.key}):
        keys.mark(filter(None, (wire.decode_or_none(message.body) for message in passing if message.key in found)))


def mark_left_behind(batch: Collection[Message], confirmed: Collection[Message]) -> list[Message]:
    """Those of a batch that are faulty or were refused, in case they end up abandoned. Returns those with a mark."""
    if len(confirmed) == len(batch):
        return []
    left = set(batch).difference(confirmed)
    keys, passing = {message.key for message in left} - {None}, defaultdict(list)
    for message in confirmed:
        if message.key in keys and (event := wire.decode_or_none(message.body)):
            passing[message.key].append(event)
    for message in left:
        if (later := passing.get(message.key)) and (old := wire.decode_or_none(message.body)):
            message.overtaken_by = next((new.id for new in later if is_later(new, old)), message.overtaken_by)
    return [message for message in left if message.overtaken_by]
