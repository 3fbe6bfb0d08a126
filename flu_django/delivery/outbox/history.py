"""The relay's part in the history: a confirmed event is recorded, or set aside for that, before its row is deleted."""

import contextlib
import logging
import time
from collections.abc import Iterator

from django.db import DatabaseError, connections
from django.db.models.functions import Length

from flu_django.broker.publisher import WINDOW_EVENTS, in_windows
from flu_django.db.inserts import insert_bodies
from flu_django.db.tables import own_rows
from flu_django.delivery.recording import process, table
from flu_django.delivery.recording.recorder import Batch
from flu_django.events.message import Message
from flu_django.models.failures import stored_key
from flu_django.models.history import UnrecordedEvent

logger = logging.getLogger("flu_django")

# The longest that the relay waits for the history.
PATIENCE_SECONDS = 0.5
# After such a wait in vain, events are set aside without a try for this long.
REST_SECONDS = 5.0
# Another relay may have set events aside.
_LOOK_SECONDS = 60.0
_COLUMNS = ("event_id", "key", "routing_key", "body")


class OutboxHistory:
    """Each step may be repeated, since the history holds an id once. So no transaction is needed, and none is held."""

    def __init__(self, database: str) -> None:
        self._database = database
        self._rest_until = self._look_at = float("-inf")
        self._is_in_trouble = False
        # What the recorder was last given of new events, and of those that were set aside, with their row numbers.
        self._offered: Batch | None = None
        self._catching_up: tuple[Batch, list[int]] | None = None

    def keep(self, messages: list[Message]) -> None:
        """Raises only if the outbox's own database is down."""
        if not (messages := table.worth_keeping(messages)) or self._record(messages):
            return
        self._look_at = min(self._look_at, time.monotonic() + PATIENCE_SECONDS)
        rows = [(message.id, stored_key(message.key), message.routing_key, message.body) for message in messages]
        with self._unless_table_is_closed():
            insert_bodies(connections[self._database], UnrecordedEvent, _COLUMNS, rows)
            return
        process.recorder().add(messages)

    def look_again(self) -> None:
        self._look_at, self._catching_up = float("-inf"), None

    def catch_up(self, patience: float = 0.0) -> bool:
        """Take a step towards recording those that were set aside. Says whether that removed any."""
        if self._catching_up is None and time.monotonic() < self._look_at:
            return False
        rows = own_rows(UnrecordedEvent, self._database).order_by("id")
        if self._catching_up is None:
            self._look_at = time.monotonic() + _LOOK_SECONDS
            with self._unless_table_is_closed():
                if ids := next(in_windows(rows.values_list("id", Length("body"))[:WINDOW_EVENTS]), None):
                    bodies = dict(rows.filter(id__in=ids).values_list("id", "body"))
                    self._catching_up = process.offer(list(map(bytes, bodies.values()))), list(bodies)
        if self._catching_up is None or not _is_settled(batch := self._catching_up[0], patience):
            return False
        ids, self._catching_up = self._catching_up[1], None
        self._look_at = time.monotonic() + (0 if batch.is_stored else REST_SECONDS)
        with self._unless_table_is_closed():
            return batch.is_stored and rows.filter(id__in=ids)._raw_delete(self._database) > 0
        return False

    def _record(self, messages: list[Message]) -> bool:
        if time.monotonic() < self._rest_until or (self._offered and not self._offered.is_settled):
            return False
        batch = self._offered = process.offer([message.body for message in messages])
        if not (is_stored := _is_settled(batch, PATIENCE_SECONDS) and batch.is_stored):
            self._rest_until = time.monotonic() + REST_SECONDS
            if not self._is_in_trouble:
                why = "has failed" if batch.is_settled else "is slow, or locked"
                logger.warning("The history's table %s. Events are delivered, and set aside until it takes them.", why)
        self._is_in_trouble = not is_stored
        return is_stored

    @contextlib.contextmanager
    def _unless_table_is_closed(self) -> Iterator[None]:
        """It may not be migrated yet, or not granted to this role, and that must not stop the relay."""
        try:
            yield
        except DatabaseError:
            if (connection := connections[self._database]).connection is None or not connection.is_usable():
                raise


def _is_settled(batch: Batch, patience: float) -> bool:
    if patience and not batch.is_settled:
        process.recorder().wait(batch, patience)
    return batch.is_settled
