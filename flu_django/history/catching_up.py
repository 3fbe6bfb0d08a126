"""Lets code that has committed find its events in the history at once, whatever the sender and the broker are doing."""

import logging
import math
import time
from collections.abc import Iterable
from concurrent.futures import wait

from django.db import Error, connections, router

from flu_django.conf import get_settings
from flu_django.db.errors import first_line
from flu_django.db.raw import unlogged
from flu_django.db.sqlite import is_private
from flu_django.db.transactions import in_test_case, in_transaction
from flu_django.delivery import process
from flu_django.delivery.backlog import outbox_databases
from flu_django.delivery.errands import Runner
from flu_django.delivery.recording import recorder
from flu_django.delivery.table import OutboxTable
from flu_django.forks import forks_unsafely
from flu_django.models import history
from flu_django.models.history import RecordedEvent

logger = logging.getLogger("flu_django")


def connect() -> None:
    history.before_reading.append(_record_own_events)


def record_all() -> None:
    """For a page or a command that shows the history. It waits TIMEOUT at most, and never raises."""
    _record(outbox_databases(), time.monotonic() + get_settings().timeout)


def _record_own_events() -> None:
    """It costs no query unless this process has committed since it last read the history."""
    if not history.is_recording.get() and (commits := process.unrecorded_commits()):
        _record(commits, math.inf)
        process.note_recorded(commits)


def _record(databases: Iterable[str], deadline: float) -> None:
    for database in databases if get_settings().keeps_history else ():
        try:
            if (runner := _runner_for(database)) and _may_have_unrecorded(database):
                _await_catching_up(database, runner, deadline)
        except Error as error:  # The sender reports lasting trouble.
            logger.debug("The history may lack events of database %r: %s", database, first_line(error))


def _runner_for(database: str) -> Runner | None:
    """Another thread if possible. The reader's transaction would keep the rows locked, and may be rolled back."""
    connection = connections[database]
    if in_test_case(connection):
        return None
    if connection.vendor == "sqlite" and in_transaction(connection):  # It holds the one lock that a writer needs.
        return Runner(None) if router.db_for_write(RecordedEvent) == database else None
    return Runner(None) if is_private(connection) or forks_unsafely() else recorder.runner.get()


def _may_have_unrecorded(database: str) -> bool:
    if in_transaction(connection := connections[database]):  # It may see an older state, and must not be spoiled.
        return True
    with unlogged(connection):
        return OutboxTable(database).rows().filter(is_recorded=False).exists()


def _await_catching_up(database: str, runner: Runner, deadline: float) -> None:
    """For as long as each batch takes less than TIMEOUT."""
    catching_up, timeout = recorder.CatchUp(database, runner), get_settings().timeout
    while True:
        run = recorder.submit(runner, database, catching_up.run)
        while not run.done():
            if (left := min(catching_up.moved_at + timeout, deadline) - time.monotonic()) <= 0:
                return
            wait([run], left)
        if run.exception() or not run.result():
            return
