"""Which of the application's processes sends one destination's rows. It stands back while a relay has its own lease."""

import contextlib
import logging
import math
import time
import uuid
from datetime import timedelta
from functools import lru_cache
from typing import Any

from django.db import IntegrityError, connections
from django.db.models import Q, QuerySet

from flu_django.db.errors import first_line
from flu_django.db.raw import raw_query, unlogged
from flu_django.db.tables import own_rows
from flu_django.models.clock import UtcNow
from flu_django.models.workers import LeaseRecord
from flu_django.workers.lease import digest_of

logger = logging.getLogger("flu_django")

# Shorter than a worker's, since scripts and web workers are killed as a matter of course.
LEASE_SECONDS = 5.0
_RENEW_SECONDS = 1.0
# The holder stops trusting its lease this long before anybody else can take it.
_MARGIN_SECONDS = 0.5

_PREFIX = "sender:"


def is_any_held(database: str) -> bool:
    """By a process of the application, whatever its destination."""
    return _living(database).filter(digest__startswith=_PREFIX).exists()


class SenderLease:
    """Any thread may use it, on its own connection and outside a transaction."""

    def __init__(self, database: str, destination: str) -> None:
        self._database = database
        self._digest = _PREFIX + destination
        self._holder = uuid.uuid4().hex
        self._trusted_until = self._renew_at = -math.inf
        self._may_hold = self._is_new = self._is_ended = False
        # As of the last look: whether another process has it, and whether that one has missed a renewal.
        self.is_taken = self.is_neglected = False

    @property
    def is_held(self) -> bool:
        """It costs no query."""
        return time.monotonic() < self._trusted_until

    def look(self) -> bool:
        """Whether a relay or another process has undertaken to send."""
        found = raw_query(connections[self._database], *_look_sql(self._database, self._digest))
        others = [is_fresh for holder, is_fresh in found if holder != self._holder]
        self.is_taken, self.is_neglected = bool(others), not all(others)
        return self.is_taken

    def take(self) -> bool:
        asked_at, was_held, rows = time.monotonic(), self.is_held, self._row()
        if self._is_ended:
            return False
        self._may_hold = True  # An update whose answer is lost may have taken it.
        claim = {"holder": self._holder, "expires_at": UtcNow() + timedelta(seconds=LEASE_SECONDS)}
        if not (is_won := bool(rows.filter(Q(holder=self._holder) | Q(expires_at__lte=UtcNow())).update(**claim))):
            with contextlib.suppress(IntegrityError):
                is_won = not rows.exists() and bool(rows.create(digest=self._digest, **claim))
        # Asked afterwards, as a relay does after taking its own. So at least one of the two sees the other.
        if not is_won or self.look():
            self.release()
            return False
        self._is_new |= not was_held
        self._trusted_until, self._renew_at = asked_at + LEASE_SECONDS - _MARGIN_SECONDS, asked_at + _RENEW_SECONDS
        return True

    def keep(self) -> bool:
        """Renew it if that is due, and say whether it is still held."""
        return self.is_held and (time.monotonic() < self._renew_at or self.take())

    def take_is_new(self) -> bool:
        """Whether another sender may have been at work since the last call."""
        is_new, self._is_new = self._is_new, False
        return is_new

    def release(self, *, for_good: bool = False) -> None:
        """It never raises: a lease that cannot be given up runs out."""
        may_hold, self._may_hold, self._trusted_until = self._may_hold, False, -math.inf
        self._is_ended |= for_good
        if may_hold:
            try:
                with unlogged(connections[self._database]):
                    self._row().filter(holder=self._holder).update(holder="", expires_at=UtcNow())
            except Exception as error:
                logger.debug("The lease on the outbox of %r was not given up: %s", self._database, first_line(error))

    def _row(self) -> QuerySet[LeaseRecord]:
        return own_rows(LeaseRecord, self._database).filter(digest=self._digest)


def _living(database: str) -> QuerySet[LeaseRecord]:
    return own_rows(LeaseRecord, database).filter(expires_at__gt=UtcNow())


@lru_cache(maxsize=64)  # Commits ask this, and the ORM takes longer to write it than the database to answer.
def _look_sql(database: str, digest: str) -> Any:
    is_fresh = Q(expires_at__gt=UtcNow() + timedelta(seconds=LEASE_SECONDS - 2 * _RENEW_SECONDS))
    leases = _living(database).filter(digest__in=[digest, digest_of("relay")]).annotate(is_fresh=is_fresh)
    return leases.values_list("holder", "is_fresh").query.get_compiler(database).as_sql()
