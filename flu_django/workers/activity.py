"""How many events are published and handled, minute by minute. Each process counts in memory, and adds that up."""

import logging
import threading
import time
from dataclasses import dataclass
from typing import Literal, NamedTuple, get_args

from django.db import connections
from django.db.models import F
from django.db.models.functions import Greatest

from flu_django import conf
from flu_django.db.errors import first_line
from flu_django.db.inserts import insert_new
from flu_django.db.tables import own_rows
from flu_django.forks import PerProcess
from flu_django.models.workers import ActivityCount

logger = logging.getLogger("flu_django")

Kind = Literal["published", "handled"]

KEPT_MINUTES = 24 * 60


class _Count(NamedTuple):
    events: int
    last_at: float


class _Process:
    def __init__(self) -> None:
        self.lock = threading.RLock()
        self.unsaved: dict[tuple[str, int], _Count] = {}


_process = PerProcess(_Process)


@dataclass(frozen=True)
class Activity:
    # Events in each of the KEPT_MINUTES minutes that end with `minute`, oldest first.
    by_minute: list[int]
    minute: int
    # Seconds since the last event. None if there has been none.
    last_age: float | None

    @property
    def past_hour(self) -> int:
        return sum(self.by_minute[-60:])

    @property
    def past_day(self) -> int:
        return sum(self.by_minute)


def note(kind: Kind, events: int) -> None:
    if not events:
        return
    process, now = _process.get(), time.time()
    with process.lock:
        unsaved, slot = process.unsaved, (kind, int(now // 60))
        unsaved[slot] = _Count(events + unsaved.get(slot, (0,))[0], now)
        if len(unsaved) > 2 * KEPT_MINUTES:  # Under memory:// nothing may ever save them.
            del unsaved[next(iter(unsaved))]


def has_unsaved() -> bool:
    return bool(_process.get().unsaved)


def discard() -> None:
    _process.get().unsaved = {}


def save() -> None:
    """It never raises: counts that cannot be saved are dropped, since nothing but a chart depends on them."""
    process = _process.get()
    with process.lock:
        counts, process.unsaved = process.unsaved, {}
    try:
        for (kind, minute), count in counts.items():
            _add(kind, minute, count)
    except Exception as error:  # A project may have no database, and a test may forbid its use.
        logger.debug("Counts for the overview were dropped: %s", first_line(error))


def read() -> dict[str, Activity]:
    """By kind. What this process has not saved yet counts too."""
    stored = own_rows(ActivityCount).values_list("kind", "minute", "events", "last_at")
    counts = [*stored, *((*slot, *count) for slot, count in list(_process.get().unsaved.items()))]
    now = time.time()
    return {kind: _sum_up([count[1:] for count in counts if count[0] == kind], now) for kind in get_args(Kind)}


def _sum_up(counts: list[tuple[int, int, float]], now: float) -> Activity:
    by_minute, this_minute = [0] * KEPT_MINUTES, int(now // 60)
    for minute, events, _ in counts:
        if (ago := max(0, this_minute - minute)) < KEPT_MINUTES:
            by_minute[-1 - ago] += events
    return Activity(by_minute, this_minute, min((max(0.0, now - last_at) for _, _, last_at in counts), default=None))


def _add(kind: str, minute: int, count: _Count) -> None:
    rows = own_rows(ActivityCount).filter(kind=kind)
    sums = {"events": F("events") + count.events, "last_at": Greatest("last_at", count.last_at)}
    if rows.filter(minute=minute).update(**sums):
        return
    if insert_new(connections[rows.db], ActivityCount, ("kind", "minute", *_Count._fields), [(kind, minute, *count)]):
        # Only a newer row removes old ones, so the time of the last event is known however long ago that was.
        rows.filter(minute__lte=minute - KEPT_MINUTES)._raw_delete(rows.db)
    else:
        rows.filter(minute=minute).update(**sums)


conf.on_change(discard)
