"""Events that were written before the project had a broker, and are still in an outbox.

A process that is set to the broker sends none of them. So its consumers have them put in the queue table, as they
were meant to be, and defer what they find there ahead of all that the broker delivers.
"""

import logging
import time
from dataclasses import replace

from django.db import connections

from flu_django.conf import DATABASE_URL, get_settings
from flu_django.db.tables import has_table
from flu_django.delivery import origins, process
from flu_django.delivery.errands import Errand, Runner
from flu_django.delivery.table import OutboxTable
from flu_django.models.outbox import OutboxEvent

logger = logging.getLogger("flu_django")

_LOOK_SECONDS = 10.0
# The longest that a new worker waits while they do not move. A killed sender's lease must run out first.
_PATIENCE_SECONDS = 30.0


class Leftovers:
    """Of one database. No method waits for it."""

    def __init__(self, database: str) -> None:
        self._database = database
        self._settings = replace(get_settings(), broker_url=DATABASE_URL)
        # Under outbox delivery a relay takes all rows.
        self._is_needed = self._is_awaited = get_settings().has_server and process.application_sends(get_settings())
        self._sending = Errand(f"Looking in {database!r} for events that were written for the database broker")
        self._runner = Runner("flu-leftovers")
        self._look_at = float("-inf")
        self._moved_at: float | None = None
        # The first row that waits, and the outbox's last row when this worker first found one. Both are 0 until then.
        self._first_id = self._last_id = 0

    def poll(self) -> None:
        if self._is_needed and (now := time.monotonic()) >= self._look_at:
            self._sending.is_due, self._look_at = True, now + _LOOK_SECONDS
        self._sending.poll(lambda: self._runner.submit(self._send))

    def are_awaited(self) -> bool:
        """Whether a later event from the broker could still pass one of those that were there at the start.

        A database that is down holds the queues up only if it is known to have some.
        """
        self.poll()
        now, error = time.monotonic(), self._sending.trouble.error
        if self._sending.is_done or (error and not self._last_id):
            self._is_awaited = False
        elif error or self._moved_at is None:
            self._moved_at = now
        elif self._is_awaited and now > self._moved_at + _PATIENCE_SECONDS:
            self._is_awaited = False
            logger.warning(
                "The outbox of %r has not moved in %g s. Events that were written there before the project had a "
                "broker may be handled out of order.",
                self._database,
                _PATIENCE_SECONDS,
            )
        return self._is_awaited

    def _send(self) -> bool:
        """Says whether some of those are left."""
        if not has_table(OutboxEvent, self._database):
            return False
        table = OutboxTable(self._database, origins.destination_of(self._settings))
        if table.oldest_age() is None:
            return False
        # Also for rows that have been sent, and wait only for the history or the failure callback.
        process.sweep_for(self._settings, connections[self._database])
        if (first := table.waiting().order_by("id").values_list("id", flat=True).first()) is None:
            return False
        if first != self._first_id:
            self._first_id, self._moved_at = first, time.monotonic()
        self._last_id = self._last_id or table.last_id()
        return bool(first <= self._last_id)
