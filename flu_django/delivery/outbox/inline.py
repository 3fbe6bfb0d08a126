"""Under memory:// the broker lives in the process that commits, so that process is its own relay."""

import contextlib
import logging
import threading
from collections import deque
from functools import cache, partial

from django.db import connections

from flu_django.broker.publisher import windows
from flu_django.conf import get_settings, on_change
from flu_django.db.transactions import Release, in_transaction
from flu_django.delivery.outbox.forwarding import Forwarder
from flu_django.delivery.outbox.history import OutboxHistory
from flu_django.events.message import Message
from flu_django.forks import PerProcess

logger = logging.getLogger("flu_django")


class _Process:
    def __init__(self) -> None:
        # One thread relays at a time, as a lease has one relay work at a time.
        self.lock = threading.RLock()
        self.commits: deque[tuple[str, list[Message]]] = deque()
        # By database. Each remembers trouble with the history, so that not every commit waits to find that out.
        self.histories: dict[str, OutboxHistory] = {}


_process = PerProcess(_Process)
on_change(lambda: _process.get().histories.clear())


@cache  # One for each database, so that a transaction's events are released together.
def relay_for(database: str) -> Release:
    return partial(_relay, database)


def _relay(database: str, messages: list[Message]) -> None:
    process = _process.get()
    with process.lock:
        commits = process.commits
        commits.append((database, messages))
        if len(commits) > 1:
            return  # From a failure callback: the call that runs it comes to these next.
        try:
            while commits:
                _forward(*commits[0])
                commits.popleft()
        except Exception:  # The write has committed, so it must not seem to have failed.
            logger.exception("Relaying the outbox of %r failed; its events go with the next ones.", database)
        finally:
            commits.clear()


def _forward(database: str, messages: list[Message]) -> None:
    forwarder = Forwarder(database, get_settings())
    if forwarder.history:
        forwarder.history = _process.get().histories.setdefault(database, forwarder.history)
    with contextlib.closing(forwarder.publisher):
        if not in_transaction(connections[database]):
            while forwarder.forward_next() and not forwarder.outage:
                pass
            if forwarder.history:
                forwarder.history.catch_up()
            return
        # `captureOnCommitCallbacks` only pretends to commit, and only what was written inside it.
        for window in windows(messages):
            rows = forwarder.table.rows().filter(event_id__in=[message.id for message in window])
            while (ids := list(rows.values_list("id", flat=True))) and forwarder.forward(ids):
                pass
