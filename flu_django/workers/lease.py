"""One worker at a time. A row and a conditional UPDATE need no session, so they work behind any pooler."""

import contextlib
import hashlib
import logging
import threading
import time
from collections.abc import Collection, Iterable
from datetime import timedelta

from django.db import IntegrityError
from django.db.models import BooleanField, ExpressionWrapper, Q, QuerySet

from flu_django.db.outages import RetriedStep
from flu_django.db.tables import own_rows
from flu_django.models.clock import UtcNow
from flu_django.models.workers import LeaseRecord
from flu_django.workers.priority import STANDBY_SLOWDOWN, Precedence
from flu_django.workers.registry import DEAD_AFTER_SECONDS, HEARTBEAT_SECONDS, Worker

logger = logging.getLogger("flu_django")

LEASE_SECONDS = DEAD_AFTER_SECONDS
# The holder stops trusting its lease this long before anybody else can take it.
_MARGIN_SECONDS = 1.0
_NEVER = float("-inf")


def digest_of(role: str, name: str = "") -> str:
    """The key of a lease's row. That on an outbox needs no name, since it is kept in the outbox's own database."""
    return hashlib.sha256(f"{role}:{name}".encode()).hexdigest()


class Leases:
    """The right to work on each of `names`, which `worker` serves. However many they are, one query renews them all.

    With `database`, it is the lease on that database's outbox and is kept there, whatever alias others know it by.
    Otherwise they are kept beside the registry. `interval` is the work loop's base interval. No method raises over
    the database.
    """

    def __init__(
        self, worker: Worker, names: Collection[str], *, database: str | None = None, interval: float = 0.1
    ) -> None:
        self._worker = worker
        self._database = database
        self._digests = {name: digest_of(worker.role, "" if database else name) for name in names}
        self._standby_interval = STANDBY_SLOWDOWN * interval
        self._precedence = Precedence(worker)
        # A name is listed from the moment an UPDATE is sent: one whose answer was lost may have taken the lease.
        self._trusted_until: dict[str, float] = {}
        self._renew_at = self._seek_at = _NEVER
        self._lock = threading.Lock()
        subject = repr(*names) if len(names) == 1 else f"{len(names)} queues"
        self._trouble = RetriedStep(f"The {worker.role}'s lease on {subject}")
        worker.leases = self

    def holds(self, name: str) -> bool:
        """Whether no other worker can have it just now. It costs no query, and any thread may ask."""
        return time.monotonic() < self._trusted_until.get(name, _NEVER)

    @property
    def lacking(self) -> list[str]:
        return [name for name in self._digests if not self.holds(name)]

    @property
    def unreachable(self) -> bool:
        return self._trouble.error is not None

    def claim(self, names: Collection[str] | None = None) -> set[str]:
        """Take or renew these leases, or all, and say on which to take new work.

        Call it on every turn, outside any transaction: it paces its own queries. A name that is left out while it is
        held has a preferred worker waiting: finish what is in flight, then `release` it. Until then it is renewed.
        """
        names = self._digests if names is None else names
        with self._lock:  # A renewal that overtook the last `release` would keep the standby waiting.
            now, held = time.monotonic(), set(filter(self.holds, names))
            renewing, seeking = held and now >= self._renew_at, len(held) < len(names) and now >= self._seek_at
            if (renewing or seeking) and not self._worker.has_left:
                with self._trouble:
                    if renewing:
                        self._renew_at = now + self._standby_interval
                        self._take(held)
                        self._renew_at = now + HEARTBEAT_SECONDS
                    if seeking:
                        self._seek_at = now + self._standby_interval
                        self._take(self._ours_to_take({*names} - held))
        yielded = self._precedence.outranked() if any(map(self.holds, names)) else ()
        return {name for name in names if name not in yielded and self.holds(name)}  # The look-up may have taken long.

    def release(self, names: Iterable[str] | None = None) -> None:
        """Let another worker have these, or all, at once. It costs no query unless this worker may hold one."""
        with self._lock:
            if ours := [name for name in (self._digests if names is None else names) if name in self._trusted_until]:
                for name in ours:
                    if self.holds(name):
                        logger.info("The %s gives up %r.", self._worker.role, name)
                    del self._trusted_until[name]
                self._seek_at = _NEVER
                with self._trouble:
                    self._rows(ours).filter(holder=self._worker.id).update(holder="", expires_at=UtcNow())

    def _rows(self, names: Iterable[str]) -> QuerySet[LeaseRecord]:
        return own_rows(LeaseRecord, self._database).filter(digest__in=[self._digests[name] for name in names])

    def _available(self) -> Q:
        return Q(holder=self._worker.id) | Q(expires_at__lte=UtcNow())

    def _ours_to_take(self, names: set[str]) -> set[str]:
        available = dict(self._rows(names).values_list("digest", ExpressionWrapper(self._available(), BooleanField())))
        if not (free := {name for name in names if available.get(self._digests[name], True)}):
            return free
        self._precedence.reset()  # Nobody works, so the worker that outranked this one may be gone.
        free -= self._precedence.outranked()
        for digest in {self._digests[name] for name in free} - available.keys():
            # One by one, and not get_or_create(): a worker that froze in a transaction would lock the others out.
            with contextlib.suppress(IntegrityError):
                own_rows(LeaseRecord, self._database).create(digest=digest, holder="", expires_at=UtcNow())
        return free

    def _take(self, names: set[str]) -> None:
        if not names:
            return
        asked_at, rows, worker = time.monotonic(), self._rows(names), self._worker
        for name in names:
            self._trusted_until.setdefault(name, _NEVER)
        until = UtcNow() + timedelta(seconds=LEASE_SECONDS)
        won_all = rows.filter(self._available()).update(holder=worker.id, expires_at=until) == len(names)
        won = set() if won_all else set(rows.filter(holder=worker.id).values_list("digest", flat=True))
        for name in sorted(names):
            if won_all or self._digests[name] in won:
                if self._trusted_until[name] <= asked_at:
                    logger.info("The %s is now active on %r.", worker.role, name)
                self._trusted_until[name] = asked_at + LEASE_SECONDS - _MARGIN_SECONDS
            else:
                del self._trusted_until[name]
