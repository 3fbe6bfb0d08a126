"""Runs a sender in `flu relay`, for every row of one database's outbox."""

import logging
import math
import threading
import time
from collections.abc import Mapping, Sequence
from typing import Any

from django.db import DEFAULT_DB_ALIAS, connections
from django.db.models import Min, QuerySet

from flu_django.advice import command
from flu_django.conf import get_settings
from flu_django.db.errors import first_line
from flu_django.db.outages import RetriedStep
from flu_django.db.tables import has_table, require_tables
from flu_django.delivery import lease
from flu_django.delivery.backlog import outbox_databases
from flu_django.delivery.sender import MAX_REST_SECONDS, POLL_SECONDS, Sender
from flu_django.exceptions import ConfigurationError, FluError, OutageError
from flu_django.models.outbox import HighestSequence, OutboxEvent
from flu_django.models.workers import LeaseRecord
from flu_django.workers.lease import LEASE_SECONDS, Leases
from flu_django.workers.priority import STANDBY_SLOWDOWN
from flu_django.workers.registry import Worker

logger = logging.getLogger("flu_django")

TABLE_CHECK_SECONDS = 30.0
# How long a single drain waits on a lease that it cannot get: longer than a dead relay keeps one.
PATIENCE_SECONDS = LEASE_SECONDS + 5


class Relay:
    """A `workers.drain.WorkLoop`. Unless `required`, its database may turn out to have no outbox."""

    def __init__(self, database: str, priority: int = 0, *, required: bool = True) -> None:
        self.database = database
        self.worker = Worker("relay", [database], priority)
        self._required = required
        self._lease = Leases(self.worker, [database], database=database, interval=POLL_SECONDS)
        self._sender = Sender(database, get_settings(), takes_all=not get_settings().in_memory)
        self._trouble = RetriedStep(f"Relaying the outbox of {database!r}")
        self._stopping = threading.Event()
        self._running = threading.Lock()
        self._has_outbox = False
        # Whether the application's processes have stood back since this relay took its lease.
        self._is_alone = False

    def run(self) -> None:
        with self._running:
            try:
                self._work()
            finally:
                self.worker.leave()  # Now: a standby need not wait while a hung broker is told goodbye.

    def stop(self) -> None:
        self._stopping.set()

    def stranded(self) -> Mapping[str, int]:
        return {self.database: self._sender.in_flight}

    def release(self) -> None:
        with self._running:  # A connection belongs to one thread at a time.
            self._sender.stand_down()

    def _work(self) -> None:
        while not self._stopping.is_set():
            self._stopping.wait(self._take_turn())

    def _take_turn(self) -> float:
        """Returns how long to rest."""
        # The probe must pass also while the database is down or has no outbox, when no heartbeat is written.
        self.worker.alive_at = time.monotonic()
        with self._trouble:
            return self._relay_or_stand_by() if self._find_outbox() else TABLE_CHECK_SECONDS
        return MAX_REST_SECONDS

    def _find_outbox(self) -> bool:
        if not self._has_outbox and (self._required or has_table(OutboxEvent, self.database)):
            require_tables(OutboxEvent, HighestSequence, LeaseRecord, using=self.database)
            self._has_outbox = True
            logger.info("Relaying the outbox of %r with priority %d.", self.database, self.worker.priority)
        return self._has_outbox

    def _relay_or_stand_by(self) -> float:
        if not self._holds_lease():
            self._sender.forget()
            self._is_alone = False
        if not (active := self._lease.claim()):
            self._lease.release()
            self._sender.stand_down()
        self.worker.beat(self._report)
        self._is_alone = bool(active) and (self._is_alone or not lease.is_any_held(self.database))
        if not self._is_alone or self._stopping.is_set():
            return STANDBY_SLOWDOWN * POLL_SECONDS
        return self._sender.take_turn(may_go_on=self._holds_lease)

    def _holds_lease(self) -> bool:
        return self._lease.holds(self.database)

    def _report(self) -> dict[str, Any]:
        outage, error = self._sender.outage, self._trouble.error
        return {"outage": outage and str(outage), "error": error and first_line(error)}


class SingleDrain(Relay):
    """Returns once the events that waited at its start are confirmed or abandoned, and raises if they cannot be."""

    def _work(self) -> None:
        if not self._find_outbox():
            return
        table = self._sender.table
        rows = table.ours().filter(id__lte=table.last_id())
        waiting = rows.exclude(state=OutboxEvent.State.SETTLED)
        stuck_at, stuck_since = None, 0.0
        rest = 0.0
        while (oldest := waiting.aggregate(oldest=Min("id"))["oldest"]) is not None:
            if self._stopping.wait(rest):
                raise FluError(f"Stopped before the outbox of {self.database!r} was drained.")
            if oldest != stuck_at or self._holds_lease():
                stuck_at, stuck_since = oldest, time.monotonic()
            elif time.monotonic() > stuck_since + PATIENCE_SECONDS:
                raise FluError(
                    f"The outbox of {self.database!r} has not moved in {PATIENCE_SECONDS:g} s, and its lease cannot be "
                    f"had. {command('status')} shows what the active relay reports."
                )
            rest = self._relay_or_stand_by()
            if outage := self._sender.outage:
                raise OutageError(f"{outage} Events stay in the outbox of {self.database!r}.")
            if self._sender.cannot_store:
                raise FluError(f"Abandoned events cannot be stored, so they stay in the outbox of {self.database!r}.")
        self._await_history(rows)

    def _await_history(self, rows: QuerySet[OutboxEvent]) -> None:
        """For as long as it takes some within TIMEOUT. The next sender records what is left."""
        left, give_up_at = math.inf, math.inf
        while (count := rows.count()) and not self._sender.history_trouble:
            if count < left:
                left, give_up_at = count, time.monotonic() + get_settings().timeout
            if time.monotonic() > give_up_at or self._stopping.wait(self._relay_or_stand_by()):
                return


def make_relays(databases: Sequence[str] = (), priority: int = 0, *, once: bool = False) -> list[Relay]:
    """One for each of these databases, or else for each that may have an outbox."""
    for alias in databases:
        if alias not in connections:
            raise ConfigurationError(f"There is no database {alias!r}. Choose from: {', '.join(connections)}.")
    if not (aliases := list(dict.fromkeys(databases)) or outbox_databases()):
        raise ConfigurationError(
            "A database router keeps the outbox out of every database. Let allow_migrate() admit the app 'flu_django'."
        )
    all_required = bool(databases) or len(aliases) == 1
    kind = SingleDrain if once else Relay
    return [kind(alias, priority, required=all_required or alias == DEFAULT_DB_ALIAS) for alias in aliases]
