"""The relay's part in the history: a confirmed event is recorded, or set aside for that, before its row is deleted."""

import contextlib
import logging
import time
from collections.abc import Iterator

from django.db import DatabaseError, connections
from django.db.models.functions import Length

from flu_django.broker.publisher import WINDOW_EVENTS, in_windows
from flu_django.db.errors import first_line
from flu_django.db.inserts import insert_bodies
from flu_django.db.tables import own_rows
from flu_django.delivery.recording import process, table
from flu_django.events.message import Message
from flu_django.models.failures import stored_key
from flu_django.models.history import UnrecordedEvent

logger = logging.getLogger("flu_django")

# After trouble, events are set aside without a try for this long, so that batch after batch does not wait in vain.
REST_SECONDS = 5.0
# Another relay may have set events aside.
_LOOK_SECONDS = 60.0
_COLUMNS = ("event_id", "key", "routing_key", "body")


class OutboxHistory:
    """Each step may be repeated, since the history holds an id once. So no transaction is needed, and none is held."""

    def __init__(self, database: str) -> None:
        self._database = database
        self._rest_until = self._look_at = float("-inf")
        self._is_resting = False

    def keep(self, messages: list[Message]) -> None:
        """Raises only if the outbox's own database is down."""
        if not (messages := table.worth_keeping(messages)) or self._record([message.body for message in messages]):
            return
        self.look_again()
        rows = [(message.id, stored_key(message.key), message.routing_key, message.body) for message in messages]
        with self._unless_table_is_closed():
            insert_bodies(connections[self._database], UnrecordedEvent, _COLUMNS, rows)
            return
        process.recorder().add(messages)

    def look_again(self) -> None:
        self._look_at = float("-inf")

    def catch_up(self) -> bool:
        """Record one window of those that were set aside. Says whether there may be more."""
        if time.monotonic() < max(self._rest_until, self._look_at):
            return False
        rows = own_rows(UnrecordedEvent, self._database).order_by("id")
        with self._unless_table_is_closed():
            if ids := next(in_windows(rows.values_list("id", Length("body"))[:WINDOW_EVENTS]), None):
                bodies = dict(rows.filter(id__in=ids).values_list("id", "body"))
                if is_recorded := self._record(list(map(bytes, bodies.values()))):
                    rows.filter(id__in=bodies)._raw_delete(self._database)
                return is_recorded
        self._look_at = time.monotonic() + _LOOK_SECONDS
        return False

    @contextlib.contextmanager
    def _unless_table_is_closed(self) -> Iterator[None]:
        """It may not be migrated yet, or not granted to this role, and that must not stop the relay."""
        try:
            yield
        except DatabaseError:
            if (connection := connections[self._database]).connection is None or not connection.is_usable():
                raise

    def _record(self, bodies: list[bytes]) -> bool:
        if time.monotonic() < self._rest_until:
            return False
        if trouble := _find_trouble_recording(bodies):
            if not self._is_resting:
                logger.warning("Events are delivered, and set aside until the history takes them. %s", trouble)
            self._rest_until = time.monotonic() + REST_SECONDS
        self._is_resting = bool(trouble)
        return not trouble


def _find_trouble_recording(bodies: list[bytes]) -> str | None:
    if not process.must_write_in_place():
        recorder = process.recorder()
        return None if recorder.record(bodies) else recorder.trouble or "It is slow."
    try:
        process.write_in_place(bodies)
    except DatabaseError as error:
        return first_line(error)
    return None
