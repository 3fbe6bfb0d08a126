"""Runs a sender on the thread that commits: in a TestCase, and where the broker or the database is in its memory."""

import logging
import threading
from collections import deque

from django.db import connections

from flu_django.broker.publisher import windows
from flu_django.conf import Settings
from flu_django.db.raw import unlogged
from flu_django.delivery.sender import Sender
from flu_django.events.message import Message

logger = logging.getLogger("flu_django")


class InlineSender:
    """`lock` has one thread send at a time, as a lease does elsewhere."""

    def __init__(self, database: str, settings: Settings, lock: threading.RLock) -> None:
        self._database = database
        self._sender = Sender(database, settings, has_threads=False)
        self._lock = lock
        # None stands for all that has been committed.
        self._requests: deque[list[Message] | None] = deque()

    def send_committed(self) -> None:
        self._ask(None)

    def send_only(self, messages: list[Message]) -> None:
        self._ask(messages)

    def close(self) -> None:
        with self._lock:
            self._sender.stand_down()

    def _ask(self, messages: list[Message] | None) -> None:
        with self._lock:
            self._requests.append(messages)
            if len(self._requests) > 1:
                return  # From a failure callback: the call that runs it comes to these next.
            try:
                with unlogged(connections[self._database]):
                    while self._requests:
                        self._send(self._requests[0])
                        self._requests.popleft()
            except Exception:  # The write has committed, so it must not seem to have failed.
                logger.exception("Sending the outbox of %r failed; its events go with the next ones.", self._database)
                self._sender.forget()
            finally:
                self._requests.clear()

    def _send(self, messages: list[Message] | None) -> None:
        sender = self._sender
        if messages is None:
            while not sender.take_turn():
                pass
            return
        sender.forget()  # The last test's rows have been rolled back.
        for window in windows(messages):
            rows = sender.table.waiting().filter(event_id__in=[message.id for message in window])
            sender.send(list(rows.values_list("id", flat=True)))
        sender.run_errands()
