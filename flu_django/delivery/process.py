"""The process's part in sending: begun on first use, ended at exit, forgotten in a forked child.

It is imported as apps load, so it imports what needs models late.
"""

import atexit
import multiprocessing.util
import threading
import time
from collections.abc import Iterable
from contextvars import ContextVar
from typing import TYPE_CHECKING, Any

from django.db import connections
from django.db.backends.base.base import BaseDatabaseWrapper

from flu_django import conf
from flu_django.db.sqlite import is_private
from flu_django.db.transactions import in_test_case
from flu_django.delivery import origins
from flu_django.delivery.retries import SWEEP_SECONDS
from flu_django.events.message import Message
from flu_django.forks import PerProcess, forks_unsafely

if TYPE_CHECKING:
    from flu_django.delivery.background import BackgroundSender
    from flu_django.delivery.inline import InlineSender

# Set during `migrate`. The outbox may be out of date, so what triggers write then is left for the next process to send.
is_migrating = ContextVar("flu_migrating", default=False)


class _Process:
    def __init__(self) -> None:
        self.lock = threading.RLock()
        # Both by database.
        self.senders: dict[str, BackgroundSender] = {}
        self.inline_senders: dict[str, InlineSender] = {}
        # By database, when it last committed there. An entry goes once the history is sure to have those events.
        self.unrecorded: dict[str, float] = {}
        self.sweep_at = float("-inf")
        self.is_exiting = False
        if multiprocessing.parent_process():  # Such a child skips atexit.
            multiprocessing.util.Finalize(None, shut_down, exitpriority=0)


# A child leaves its parent's sockets alone: closing one would end it there as well.
_process = PerProcess(_Process)


def note_commit(connection: BaseDatabaseWrapper) -> None:
    """Have the events that were just committed sent. It never raises, and never waits for a real broker."""
    settings, process = conf.get_settings(), _process.get()
    process.unrecorded[connection.alias] = time.monotonic()
    if not application_sends(settings):
        return
    if _needs_no_thread(connection, settings):
        _inline_sender(process, connection.alias, settings).send_committed()
    elif (process.is_exiting and connection.alias not in process.senders) or forks_unsafely():
        _new_sender(connection.alias, settings, has_threads=False).run_here(connection)
    else:
        _sender(process, connection.alias, settings).note_commit(connection)
        sweep()


def note_possible_commit(connection: BaseDatabaseWrapper) -> None:
    """The same in a moment, for a connection that cannot be used just now."""
    if _may_start_threads(process := _process.get(), settings := conf.get_settings()):
        process.unrecorded[connection.alias] = time.monotonic()
        if not _needs_no_thread(connection, settings):
            _sender(process, connection.alias, settings).follow_up()


def send_uncommitted(connection: BaseDatabaseWrapper, messages: list[Message]) -> None:
    """Inside a TestCase, whose rows no other connection can see."""
    if application_sends(settings := conf.get_settings()):
        _inline_sender(_process.get(), connection.alias, settings).send_only(messages)


def sweep(**kwargs: Any) -> None:
    """Now and then, see to it that somebody sends what waits in any outbox. Call it whenever the process has worked."""
    process = _process.get()
    if (now := time.monotonic()) < process.sweep_at:
        return
    process.sweep_at = now + SWEEP_SECONDS
    if _may_start_threads(process, settings := conf.get_settings()):
        from flu_django.delivery.backlog import outbox_databases

        for connection in (connections[alias] for alias in outbox_databases()):
            if not (_needs_no_thread(connection, settings) or in_test_case(connection)):
                _sender(process, connection.alias, settings).sweep(connection)


def sweep_for(settings: conf.Settings, connection: BaseDatabaseWrapper) -> None:
    """The same for one outbox, and for the rows of another broker than this process's own."""
    senders, name = _process.get().senders, f"{connection.alias} for {origins.destination_of(settings)}"
    (senders.get(name) or senders.setdefault(name, _new_sender(connection.alias, settings))).sweep(connection)


def running_senders(databases: Iterable[str]) -> "list[BackgroundSender]":
    senders = _process.get().senders
    return [sender for database in list(databases) if (sender := senders.get(database))]


def unrecorded_commits() -> dict[str, float]:
    return dict(_process.get().unrecorded)


def note_recorded(commits: dict[str, float]) -> None:
    unrecorded = _process.get().unrecorded
    for database, committed_at in commits.items():
        # Put back if it is newer, since another thread may commit at any moment.
        if (latest := unrecorded.pop(database, committed_at)) != committed_at:
            unrecorded.setdefault(database, latest)


def shut_down(deadline: float = float("inf")) -> None:
    """An orderly exit. What the broker has not confirmed by then stays in the outbox, for the next process."""
    _process.get().is_exiting = True
    stop_sending(patient=True, deadline=deadline)


def stop_sending(*, patient: bool = False, deadline: float = float("inf")) -> None:
    """Until the next commit. If `patient`, it waits through an outage that is known already."""
    process = _process.get()
    senders = dict(process.senders)
    for sender in senders.values():
        sender.stop(patient=patient)
    for database, sender in senders.items():
        try:
            sender.join(deadline)  # Until then it takes what is committed, as by a failure callback.
        finally:
            process.senders.pop(database, None)
    with process.lock:
        inline_senders, process.inline_senders = process.inline_senders, {}
        process.unrecorded, process.sweep_at = {}, float("-inf")
    for inline_sender in inline_senders.values():
        inline_sender.close()


def application_sends(settings: conf.Settings) -> bool:
    """Otherwise that is left to `flu relay`, which could not reach a broker in this process's memory."""
    return settings.delivery == "direct" or settings.in_memory


def _may_start_threads(process: _Process, settings: conf.Settings) -> bool:
    return settings.enabled and application_sends(settings) and not (process.is_exiting or forks_unsafely())


def _needs_no_thread(connection: BaseDatabaseWrapper, settings: conf.Settings) -> bool:
    """A broker in memory answers at once, and only a history could hold the commit up. A test wants no thread."""
    return is_private(connection) or settings.is_sandboxed or (settings.in_memory and not settings.keeps_history)


def _sender(process: _Process, database: str, settings: conf.Settings) -> "BackgroundSender":
    return process.senders.get(database) or process.senders.setdefault(database, _new_sender(database, settings))


def _new_sender(database: str, settings: conf.Settings, *, has_threads: bool = True) -> "BackgroundSender":
    from flu_django.delivery.background import BackgroundSender

    return BackgroundSender(database, settings, has_threads=has_threads)


def _inline_sender(process: _Process, database: str, settings: conf.Settings) -> "InlineSender":
    from flu_django.delivery.inline import InlineSender

    senders = process.inline_senders
    return senders.get(database) or senders.setdefault(database, InlineSender(database, settings, process.lock))


atexit.register(shut_down)
conf.on_change(stop_sending)
