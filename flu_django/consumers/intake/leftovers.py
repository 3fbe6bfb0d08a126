"""Events that were written before the project had a broker, and are still in an outbox.

A process that is set to the broker sends none of them. So its consumers have them put in the queue table, as they
were meant to be, and defer what they find there ahead of all that the broker delivers.
"""

import time
from dataclasses import replace

from django.db import connections

from flu_django.conf import DATABASE_URL, get_settings
from flu_django.delivery import origins, process
from flu_django.delivery.backlog import migrated_outboxes
from flu_django.delivery.errands import Errand, Runner
from flu_django.delivery.table import OutboxTable

_LOOK_SECONDS = 10.0
# The longest that a new worker waits for them. A killed sender's lease must run out first.
_PATIENCE_SECONDS = 30.0


class Leftovers:
    def __init__(self) -> None:
        self._settings = replace(get_settings(), broker_url=DATABASE_URL)
        # Under outbox delivery a relay takes all rows.
        self._is_needed = get_settings().has_server and process.application_sends(get_settings())
        self._sending = Errand("Looking for events that were written for the database broker")
        self._runner = Runner("flu-leftovers")
        self._look_at = float("-inf")
        self._awaited_until = time.monotonic() + _PATIENCE_SECONDS
        # By database, the last row that was there when this worker first found some.
        self._last_ids: dict[str, int] = {}

    def poll(self) -> None:
        """It never waits for a database."""
        if self._is_needed and (now := time.monotonic()) >= self._look_at:
            self._sending.is_due, self._look_at = True, now + _LOOK_SECONDS
        self._sending.poll(lambda: self._runner.submit(self._send))

    def are_awaited(self) -> bool:
        """Whether a later event from the broker could still pass one of those that were there at the start."""
        self.poll()
        if self._sending.is_done or self._sending.trouble.error:
            self._awaited_until = float("-inf")
        return time.monotonic() < self._awaited_until

    def _send(self) -> bool:
        """Says whether some of those are left."""
        are_left = False
        for alias in migrated_outboxes():
            table = OutboxTable(alias, origins.destination_of(self._settings))
            if first := table.waiting().order_by("id").values_list("id", flat=True).first():
                process.sweep_for(self._settings, connections[alias])
                are_left |= first <= self._last_ids.setdefault(alias, table.last_id())
        return are_left
