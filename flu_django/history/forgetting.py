"""Erases the events of some keys from every table of this project that keeps events."""

import contextlib
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Collection
from functools import partial, reduce
from operator import or_

from django.db import transaction
from django.db.models import Q

from flu_django.capture.build.lookup import with_former_keys
from flu_django.conf import get_settings
from flu_django.consumers.queue.progress import Progress
from flu_django.db.tables import chunks, own_rows, own_rows_of
from flu_django.delivery import backlog, batches
from flu_django.delivery.overtaking import events_in
from flu_django.delivery.recording.recorder import PATIENCE_SECONDS
from flu_django.delivery.table import OutboxTable
from flu_django.events.event import STATUSES, key_of_event
from flu_django.events.printing import spellings
from flu_django.events.values import clean_text
from flu_django.history.related import Pointers
from flu_django.history.remains import Remains
from flu_django.models import AbandonedEvent, OutboxEvent, ParkedEvent, RecordedEvent
from flu_django.models.clock import UtcNow
from flu_django.models.deferred import DeferredEvent
from flu_django.models.replicas import ReplicaRow
from flu_django.models.workers import LeaseRecord
from flu_django.operations import deferred, failures
from flu_django.operations.failures import exactly
from flu_django.operations.selections import Rows, Selection, Step, Steps
from flu_django.replicas.mapping import replicas

# An event moves from a table to one further down, so in this order none slips past.
TABLES = {
    OutboxEvent: "outbox",
    AbandonedEvent: "abandoned",
    DeferredEvent: "deferred",
    ParkedEvent: "parked",
    RecordedEvent: "history",
}
_KEYS_TOGETHER = 100
_NO_ERROR = "Its error was erased by `flu forget`."


class Erasure:
    """`note` hears how many events each step has read or erased."""

    def __init__(self, keys: Collection[str], emitter: str | None, note: Callable[[int], None]) -> None:
        # Without a broker, the table of deferred events holds all that waits in a queue.
        self._names = TABLES | ({DeferredEvent: "queues"} if get_settings().in_database else {})
        # By the name of their table.
        self.erased = Counter(dict.fromkeys(sorted(self._names.values(), key=lambda name: name != "history"), 0))
        # The rows that stay without the person's data, and the deferred ones that a handler was running for.
        self.kept: set[tuple[str, str, int]] = set()
        self.in_hand: set[int] = set()
        # The keys of the overtaken updates that were erased, though nothing tells whether they had yet to anonymize.
        self.in_doubt: set[str] = set()
        # The fields that `add_related` could not follow, each with the reason.
        self.not_followed: dict[str, str] = {}
        self._emitter = emitter
        self._note = note
        self._met_outbox = False
        self._outboxes = backlog.migrated_outboxes()
        for database in self._outboxes:
            batches.build_all(OutboxTable(database))
        tables: list[Rows] = [own_rows(OutboxEvent, database) for database in self._outboxes]
        parked = own_rows_of(ParkedEvent.with_retried).exclude(retried_at__isnull=False, body=b"")
        tables += [own_rows(AbandonedEvent), own_rows_of(DeferredEvent.with_queued), parked, own_rows(RecordedEvent)]
        self._tables = [self._of_emitter(table) for table in tables]
        # By database, what replicas hold back until a row's create comes. Their tombstones stay.
        self._held = [self._held_in(using) for using in sorted({each.using for each in replicas.values()})]
        self.levels = [{clean_text(self._meant_by(key)) for key in keys}]
        # An earlier version parked the events of flu-rails with no key.
        self._keyless = defaultdict(list)
        for row, event in events_in(
            self._of_emitter(parked).filter(key="").exclude(event_id=""), lambda count: note(0)
        ):
            self._keyless[key_of_event(event)].append(row.pk)

    def add_related(self) -> None:
        with contextlib.closing(Pointers(self._emitter)) as pointers:
            for table in self._tables:
                pointers.read(table, self._note)
            self.levels = pointers.levels(self.levels[0])
            self.not_followed = pointers.not_followed

    def erase(self, *, dry_run: bool) -> None:
        self._erase_all(dry_run=dry_run)
        if self._met_outbox and not dry_run and any(map(_has_leases, self._outboxes)):
            # A sender may have read those rows just before, and be about to record or abandon them.
            time.sleep(get_settings().timeout + PATIENCE_SECONDS)
            self._erase_all(dry_run=False)

    def _erase_all(self, *, dry_run: bool) -> None:
        """The most distant keys go first. If this is cut short, the next run can still find those that are left."""
        self.in_hand.clear()
        for some in chunks((key for level in reversed(self.levels) for key in sorted(level)), _KEYS_TOGETHER):
            keys = [each for key in some for each in with_former_keys(key)]
            remains = self._find_remains(keys)
            for table in self._tables:
                self._erase(table, self._select(table, keys), remains, dry_run=dry_run)
            for rows in (self._select(table, keys) for table in self._held):
                self.erased["replicas"] += rows.count() if dry_run else rows.update(held="")

    def _find_remains(self, keys: list[str]) -> Remains:
        remains, (*waiting, history) = Remains(self._outboxes), self._tables
        selected = [rows for table in waiting if (rows := self._select(table, keys)).exists()]
        for rows in [*selected, self._select(history, keys)] if selected else ():
            for _, event in events_in(rows):
                remains.note(event)
        return remains

    def _erase(self, table: Rows, rows: Rows, remains: Remains, *, dry_run: bool) -> None:
        if not (selection := Selection.of(rows, table)):
            return
        name, bodies = self._names[table.model], {}
        self._met_outbox |= table.model is OutboxEvent
        for row, event in events_in(rows) if table.model is not RecordedEvent else ():
            is_sent = isinstance(row, OutboxEvent) and row.state != OutboxEvent.State.WAITING
            if is_sent or not (body := remains.of(event, bytes(row.body))):
                continue
            if getattr(row, "overtaken_by", "") and not remains.is_certain(event):
                self.in_doubt.add(key_of_event(event))
            else:
                bodies[row.pk] = body
        for step in [Step(len(selection), selection.numbers)] if dry_run else _change(selection, bodies):
            self.kept |= {(name, table.db, number) for number in step.done if number in bodies}
            self.in_hand |= {row.pk for row in step.kept}
            self.erased[name] += sum(number not in bodies for number in step.done)
            self._note(len(step.done))

    def _meant_by(self, typed: str) -> str:
        """Spaces around it are a slip, and an escape stands for its character, unless there is a key that has them."""
        if len(texts := spellings(typed)) == 1:
            return typed.strip()
        found = (text for text in texts for table in self._tables if table.filter(exactly("key", text)).exists())
        return next(found, typed.strip())

    def _of_emitter(self, rows: Rows) -> Rows:
        if self._emitter is None:
            return rows
        if rows.model is RecordedEvent:
            return rows.filter(exactly("emitter", self._emitter))
        starts = [f"{status}.{clean_text(self._emitter)}." for status in STATUSES]
        return rows.filter(reduce(or_, (Q(routing_key__startswith=start) for start in starts)))

    def _held_in(self, database: str) -> Rows:
        rows: Rows = own_rows(ReplicaRow, database).filter(kept_since__isnull=False).exclude(held="")
        return rows if self._emitter is None else rows.filter(replica__startswith=f"{clean_text(self._emitter)}.")

    def _select(self, table: Rows, keys: list[str]) -> Rows:
        keyless = (
            [number for key in keys for number in self._keyless.get(key, ())] if table.model is ParkedEvent else []
        )
        return table.filter(Q(*(exactly("key", key) for key in keys), pk__in=keyless, _connector=Q.OR))


def _has_leases(database: str) -> bool:
    """A relay's is beside the registry of workers, and any other sender's beside its outbox."""
    return any(own_rows(LeaseRecord, each).filter(expires_at__gt=UtcNow()).exists() for each in (None, database))


def _change(selection: Selection, bodies: dict[int, bytes]) -> Steps:
    """Give the rows these bodies, and delete the others."""
    table = selection.table
    if table.model is DeferredEvent:
        yield from deferred.change(selection, partial(_change_deferred, bodies))
        return
    for number, body in bodies.items():
        more = {"size": len(body), "is_recorded": True} if table.model is OutboxEvent else {"error": _NO_ERROR}
        yield Step(1, [number] if table.filter(pk=number).update(body=body, **more) else [])
    numbers = [number for number in selection.numbers if number not in bodies]
    if table.model is ParkedEvent:  # A retry that is in its queue is dropped in its turn, if its row has no body.
        for part in chunks(numbers):
            retried = list(table.filter(pk__in=part, retried_at__isnull=False).values_list("pk", flat=True))
            table.filter(pk__in=retried).update(body=b"", error=_NO_ERROR)
            yield Step(0, retried)
    with transaction.atomic(table.db):  # A row must not lose the events that lead to it before its own.
        steps = list(failures.purge(Selection(table, numbers)))
    yield from steps


def _change_deferred(bodies: dict[int, bytes], row: DeferredEvent) -> None:
    if row.pk not in bodies:
        row.delete()
        return
    progress = Progress.load(row.progress)
    for task in progress.tasks.values():
        task.error = task.error and _NO_ERROR
    row.body, row.error, row.progress = bodies[row.pk], row.error and _NO_ERROR, row.progress and progress.dump()
    row.save(update_fields=["body", "error", "progress"])
