"""One worker at a time. A row and a conditional UPDATE need no session, so they work behind any pooler."""

import contextlib
import hashlib
import logging
import threading
import time
from datetime import timedelta

from django.db import IntegrityError
from django.db.models import Q, QuerySet

from flu_django.db.tables import own_rows
from flu_django.db.trouble import Trouble
from flu_django.models.clock import UtcNow
from flu_django.models.workers import LeaseRecord
from flu_django.workers.priority import STANDBY_SLOWDOWN, Precedence
from flu_django.workers.registry import DEAD_AFTER_SECONDS, HEARTBEAT_SECONDS, Worker

logger = logging.getLogger("flu_django")

LEASE_SECONDS = DEAD_AFTER_SECONDS
# The holder stops trusting its lease this long before anybody else can take it.
_MARGIN_SECONDS = 1.0


class Lease:
    """The right to work on `name`, one of the things that `worker` serves. No method raises over the database.

    With `database`, it is the lease on that database's outbox and is kept there, whatever alias others know it by.
    Otherwise it is kept beside the registry. `interval` is the work loop's base interval.
    """

    def __init__(self, worker: Worker, name: str, *, database: str | None = None, interval: float = 0.1) -> None:
        self.name = name
        self._worker = worker
        self._database = database
        self._digest = hashlib.sha256(f"{worker.role}:{'' if database else name}".encode()).hexdigest()
        self._standby_interval = STANDBY_SLOWDOWN * interval
        self._precedence = Precedence(worker, name)
        self._trusted_until = self._next_query_at = float("-inf")
        # True from the moment an UPDATE is sent: one whose answer was lost may have taken the lease.
        self._may_hold = False
        self._lock = threading.Lock()
        self._trouble = Trouble(f"The {worker.role}'s lease on {name!r}")
        worker.leases.append(self)

    @property
    def held(self) -> bool:
        """Whether no other worker can have it just now. It costs no query, and any thread may ask."""
        return time.monotonic() < self._trusted_until

    @property
    def unreachable(self) -> bool:
        return self._trouble.error is not None

    def claim(self) -> bool:
        """Take or renew the lease, and say whether to take new work. Call it on every turn: it paces its own queries.

        False while `held` means that a preferred worker waits: finish what is in flight, then `release`.
        Until then, each call goes on renewing. Call it outside any transaction.
        """
        with self._lock:  # A renewal that overtook the last `release` would keep the standby waiting.
            if time.monotonic() >= self._next_query_at and not self._worker.has_left:
                with self._trouble.survived():
                    self._next_query_at = time.monotonic() + self._standby_interval
                    if self.held or self._is_ours_to_take():
                        self._take()
        return self.held and not self._precedence.outranked() and self.held  # The look-up may have taken long.

    def release(self) -> None:
        """Let another worker have it at once. It costs no query unless this worker may hold it."""
        with self._lock:
            if self._may_hold:
                if self.held:
                    logger.info("The %s gives up %r.", self._worker.role, self.name)
                self._may_hold = False
                self._trusted_until = self._next_query_at = float("-inf")
                with self._trouble.survived():
                    self._row().filter(holder=self._worker.id).update(holder="", expires_at=UtcNow())

    def _row(self) -> QuerySet[LeaseRecord]:
        return own_rows(LeaseRecord, self._database).filter(digest=self._digest)

    def _is_ours_to_take(self) -> bool:
        if self._row().filter(expires_at__gt=UtcNow()).exclude(holder=self._worker.id).exists():
            return False
        self._precedence.reset()  # Nobody works, so the worker that outranked this one may be gone.
        if self._precedence.outranked():
            return False
        if not self._row().exists():
            # Not get_or_create(): a worker that froze in its transaction would lock the others out.
            with contextlib.suppress(IntegrityError):
                self._row().create(digest=self._digest, holder="", expires_at=UtcNow())
        return True

    def _take(self) -> None:
        asked_at, was_held, self._may_hold = time.monotonic(), self.held, True
        available = self._row().filter(Q(holder=self._worker.id) | Q(expires_at__lte=UtcNow()))
        if available.update(holder=self._worker.id, expires_at=UtcNow() + timedelta(seconds=LEASE_SECONDS)):
            self._trusted_until = asked_at + LEASE_SECONDS - _MARGIN_SECONDS
            self._next_query_at = asked_at + HEARTBEAT_SECONDS
            if not was_held:
                logger.info("The %s is now active on %r.", self._worker.role, self.name)
        else:
            self._may_hold, self._trusted_until = False, float("-inf")
