"""How long a process that ends waits for its events. None is at risk, since the next process sends what is left."""

import logging
import math
import time

from flu_django.conf import Settings
from flu_django.delivery import origins
from flu_django.delivery.lease import SenderLease
from flu_django.delivery.sender import Sender

logger = logging.getLogger("flu_django")

# Counting reads the whole outbox, so it is not done for each batch of a backlog.
_COUNT_SECONDS = 0.5
# For a turn that began just before the time was up, and for the goodbyes.
_LAST_TURN_SECONDS = 1.0


class Exit:
    """It waits until TIMEOUT passes with none of the process's own events leaving the outbox.

    Two things prolong that, up to SHUTDOWN_TIMEOUT: the confirms of older events that this process sends, and the
    lease of a dead process, which must run out first.
    """

    def __init__(self, sender: Sender, lease: SenderLease, settings: Settings, *, patient: bool) -> None:
        self._sender = sender
        self._lease = lease
        self._settings = settings
        self._is_patient = patient
        self._origin = origins.of_process(settings)
        self._started = self._moved_at = self._prolonged_at = time.monotonic()
        self._count_at = -math.inf
        self._left: int | None = None
        self._has_given_up = False

    @property
    def hangs_at(self) -> float:
        """A thread that has not ended by then is stuck."""
        return self._gives_up_at + _LAST_TURN_SECONDS

    @property
    def _gives_up_at(self) -> float:
        settings, prolonged_at = self._settings, max(self._prolonged_at, self._sender.publisher.answered_at)
        latest = self._started + settings.shutdown_timeout
        return max(self._moved_at + settings.timeout, min(prolonged_at + settings.timeout, latest))

    def count(self) -> None:
        if (now := time.monotonic()) >= self._count_at or not self._sender.has_more:
            left = self._sender.table.rows().filter(origin__startswith=self._origin).count()
            if self._left is not None and left < self._left:
                self._moved_at = now
            self._left, self._count_at = left, now + _COUNT_SECONDS
        if self._is_patient and self._lease.is_neglected:
            self._prolonged_at = now

    def is_over(self, *, has_failed: bool) -> bool:
        now, sender = time.monotonic(), self._sender
        sends_for_others = self._lease.is_held and sender.has_more and now < self._started + self._settings.timeout
        if self._left == 0 and not (sends_for_others and not sender.outage):
            return True
        if now >= self._gives_up_at or (not self._is_patient and (sender.outage or has_failed)):
            self.give_up()
        return self._has_given_up

    def expect_none(self) -> None:
        self._left = 0

    def give_up(self) -> None:
        if not self._has_given_up and self._left != 0:
            logger.warning(
                "This process ends with events in the outbox of %r. The next process that runs finishes with them.",
                self._sender.table.database,
            )
        self._has_given_up = True
