"""A temporary queue. Its reader keeps a lease on it, so that senders remove it if that process is killed."""

import contextlib
import time
import uuid
from collections import deque
from datetime import timedelta
from typing import Self

from django.db.models.expressions import Combinable

from flu_django.broker.database.links import DatabaseLink
from flu_django.broker.database.routes import remove_tap
from flu_django.broker.database.rows import QueuedRows
from flu_django.broker.protocol import TAP_PREFIX, Sighting
from flu_django.conf import Settings
from flu_django.db.tables import own_rows
from flu_django.exceptions import OutageError
from flu_django.models.clock import UtcNow
from flu_django.models.consumers import QueueBinding
from flu_django.models.workers import LeaseRecord

# One that is bound fills up while nobody reads it. One that only gets answers may have to wait long for its reader.
_BOUND_SECONDS, _UNBOUND_SECONDS = 30.0, 3600.0
_RENEW_SECONDS = 5.0
_POLL_SECONDS = 0.02
_READ_TOGETHER = 100


class DatabaseTap(DatabaseLink):
    def __init__(self, settings: Settings, pattern: str | None) -> None:
        super().__init__(settings)
        self._id = uuid.uuid4().hex
        self.queue = TAP_PREFIX + self._id
        self._pattern = pattern or ""
        self._rows = QueuedRows(self.queue)
        self._arrived: deque[Sighting] = deque()
        self._renew_at = time.monotonic() + _RENEW_SECONDS

    def __enter__(self) -> Self:
        with self.guarded():
            own_rows(LeaseRecord).create(digest=self.queue, holder=self._id, expires_at=self._lease_end())
            own_rows(QueueBinding).create(
                digest=self._id, exchange=self._settings.exchange, queue=self.queue, pattern=self._pattern
            )
        return self

    def __exit__(self, *exc_info: object) -> None:
        with contextlib.suppress(OutageError), self.guarded():
            remove_tap(self.queue)

    def receive(self, timeout: float) -> Sighting | None:
        deadline = time.monotonic() + timeout
        with self.guarded():
            while True:
                if time.monotonic() >= self._renew_at:
                    self._renew()
                if not self._arrived and (ids := list(self._rows.heads(_READ_TOGETHER))):
                    self._arrived += (Sighting(row.routing_key, row.body) for row in self._rows.read(ids))
                    self._rows.delete(ids)
                if self._arrived or time.monotonic() >= deadline:
                    return self._arrived.popleft() if self._arrived else None
                time.sleep(_POLL_SECONDS)

    def _renew(self) -> None:
        if not own_rows(LeaseRecord).filter(pk=self.queue).update(expires_at=self._lease_end()):
            raise OutageError("The temporary queue was removed, because nothing had read it for too long.")
        self._renew_at = time.monotonic() + _RENEW_SECONDS

    def _lease_end(self) -> Combinable:
        return UtcNow() + timedelta(seconds=_BOUND_SECONDS if self._pattern else _UNBOUND_SECONDS)
