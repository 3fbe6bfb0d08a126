"""A queue's link to the broker, through outages and from one URL to the next."""

import contextlib
import logging
import math
import socket
import threading
import time
from collections import deque
from typing import cast

from flu_django.broker.families import open_queue
from flu_django.broker.protocol import ConsumerLink
from flu_django.conf import get_settings
from flu_django.consumers.queue import bindings
from flu_django.delivery import routing
from flu_django.exceptions import OutageError

logger = logging.getLogger("flu_django")

_FIRST_RECONNECT_SECONDS, _RECONNECT_SECONDS = 0.1, 0.5


class BrokerConnection:
    """It belongs to the intake's thread. Others may `wake` it, read `outage`, and `write_notes`."""

    def __init__(self, queue: str, priority: int) -> None:
        self.link: ConsumerLink | None = None
        self.outage: OutageError | None = None
        # The housekeeper has recorded the bindings that the next connection makes.
        self.is_recorded = threading.Event()
        # What its declarations have found, for the housekeeper to write down.
        self._checks: deque[routing.Check] = deque(maxlen=100)
        self._check_at = self._noted_at = -math.inf
        self._queue = queue
        self._priority = priority
        self._urls = get_settings().broker_urls
        self._connect_at = float("-inf")
        self._wakeup_reader, self._wakeup_writer = socket.socketpair()
        self._wakeup_reader.setblocking(False)
        self._wakeup_writer.setblocking(False)

    def connect(self) -> ConsumerLink | None:
        """None while it is too early to try. Raises OutageError."""
        if time.monotonic() < self._connect_at or not self.is_recorded.is_set():
            return None
        with contextlib.ExitStack() as unfinished:
            link = cast(ConsumerLink, open_queue(self._urls, get_settings(), self._queue))
            unfinished.callback(link.drop)
            self._declare(link)
            link.wake_on(self._wakeup_reader)
            unfinished.pop_all()
        self.link, self.outage = link, None
        logger.info("Serving queue %r with priority %d.", self._queue, self._priority)
        return link

    def keep_bound(self, link: ConsumerLink) -> None:
        """A broker tells a consumer nothing when its exchange or its bindings are deleted. Raises OutageError."""
        if time.monotonic() >= self._check_at:
            self._declare(link)

    def _declare(self, link: ConsumerLink) -> None:
        check = bindings.declare(link)
        self._check_at = routing.next_check_at(check)
        if routing.is_worth_noting(check, self._noted_at):
            self._noted_at = check.started_at
            self._checks.append(check)

    def write_notes(self) -> None:
        """On a thread that may wait for the database."""
        if not self.is_recorded.is_set():
            bindings.record([self._queue], get_settings())
            self.is_recorded.set()
        while self._checks:
            routing.note(self._checks[0], get_settings())
            self._checks.popleft()

    def lose(self, outage: OutageError) -> None:
        if self.outage is None:
            logger.warning("%s Queue %r waits for the broker.", outage, self._queue)
        self._connect_at = time.monotonic() + (_RECONNECT_SECONDS if self.outage else _FIRST_RECONNECT_SECONDS)
        self.outage = outage
        self._urls.append(self._urls.pop(0))
        if link := self.link:
            self.link = None
            self.is_recorded.clear()  # They may have been pruned since.
            link.drop()

    def hang_up(self) -> None:
        if link := self.link:
            self.link = None
            link.close()

    def wake(self) -> None:
        """End the link's wait for deliveries."""
        with contextlib.suppress(OSError):  # A wake-up is pending already, or the feed is closed.
            self._wakeup_writer.send(b"!")

    def clear_wakeups(self) -> None:
        with contextlib.suppress(BlockingIOError):
            self._wakeup_reader.recv(4096)

    def close(self) -> None:
        self._wakeup_reader.close()
        self._wakeup_writer.close()
