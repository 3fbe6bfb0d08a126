"""How many events are published and handled, minute by minute. Each process counts in memory, and adds that up."""

import contextlib
import logging
import threading
import time
from dataclasses import dataclass
from typing import Literal, NamedTuple, get_args

from django.db import connections, router
from django.db.models import F
from django.db.models.functions import Greatest

from flu_django import conf
from flu_django.db import unpooled
from flu_django.db.errors import first_line
from flu_django.db.inserts import insert_new
from flu_django.db.sqlite import is_private
from flu_django.db.tables import own_rows
from flu_django.forks import PerProcess, forks_unsafely
from flu_django.models.workers import ActivityCount
from flu_django.threads import start_thread

logger = logging.getLogger("flu_django")

Kind = Literal["published", "handled"]

KEPT_MINUTES = 24 * 60
SAVE_SECONDS = 5.0

_EXIT_SECONDS = 1.0
# A fork waits for as long as the thread waits for SQLite's lock, and under gevent everything does.
_SQLITE_SECONDS = 0.1


class _Count(NamedTuple):
    events: int
    last_at: float


class _Process:
    def __init__(self) -> None:
        self.lock = threading.RLock()
        self.unsaved: dict[tuple[str, int], _Count] = {}
        self.saver: threading.Thread | None = None
        self.saved_at = float("-inf")
        self.is_ending = threading.Event()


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
    if events:
        _merge(_process.get(), (kind, int((now := time.time()) // 60)), _Count(events, now))


def save_soon() -> None:
    """On a thread of its own, since nothing may wait for a table that only a chart depends on."""
    process = _process.get()
    with process.lock:
        if process.saver or not process.unsaved or forks_unsafely():
            return
        if not is_private(connections[alias := router.db_for_write(ActivityCount)]):
            arguments = [process, alias, unpooled.database_name(alias), process.is_ending]
            with contextlib.suppress(RuntimeError):  # Python 3.12 starts none at exit.
                process.saver = start_thread("flu-counts", _keep_saving, *arguments)


def finish() -> None:
    """Give a thread that is about to save counts a moment for that."""
    process = _process.get()
    with process.lock:
        saver, is_ending, process.is_ending = process.saver, process.is_ending, threading.Event()
    is_ending.set()
    if saver:
        saver.join(_EXIT_SECONDS)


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


def _merge(process: _Process, slot: tuple[str, int], count: _Count) -> None:
    with process.lock:
        events, last_at = process.unsaved.get(slot, (0, 0.0))
        process.unsaved[slot] = _Count(events + count.events, max(last_at, count.last_at))
        if len(process.unsaved) > 2 * KEPT_MINUTES:  # Under memory:// nothing may ever save them.
            del process.unsaved[next(iter(process.unsaved))]


def _keep_saving(process: _Process, alias: str, database: object, is_ending: threading.Event) -> None:
    """It ends once nothing is left, or after a failure. The next `save_soon` then tries again."""
    while True:
        is_last = is_ending.wait(process.saved_at + SAVE_SECONDS - time.monotonic())
        with process.lock:
            counts, process.unsaved, process.saved_at = process.unsaved, {}, time.monotonic()
        try:
            with unpooled.connected(alias, sqlite_timeout=_SQLITE_SECONDS), contextlib.closing(connections[alias]):
                for slot in list(counts) if unpooled.database_name(alias) == database else ():
                    _add(alias, *slot, counts[slot])
                    del counts[slot]
        except Exception as error:  # A project may have no database, and a test may forbid its use.
            logger.debug("The overview's counts could not be saved: %s", first_line(error))
            for slot, count in counts.items():
                _merge(process, slot, count)
        with process.lock:
            if counts or is_last or not process.unsaved:
                process.saver = None
                return


def _add(alias: str, kind: str, minute: int, count: _Count) -> None:
    rows = own_rows(ActivityCount, alias).filter(kind=kind)
    sums = {"events": F("events") + count.events, "last_at": Greatest("last_at", count.last_at)}
    if rows.filter(minute=minute).update(**sums):
        return
    if insert_new(connections[rows.db], ActivityCount, ("kind", "minute", *_Count._fields), [(kind, minute, *count)]):
        # Only a newer row removes old ones, so the time of the last event is known however long ago that was.
        rows.filter(minute__lte=minute - KEPT_MINUTES)._raw_delete(rows.db)
    else:
        rows.filter(minute=minute).update(**sums)


def _start_afresh() -> None:
    finish()
    _process.get().unsaved, _process.get().saved_at = {}, float("-inf")


conf.on_change(_start_afresh)
