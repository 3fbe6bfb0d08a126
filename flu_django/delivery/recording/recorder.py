"""A sender's part in the history: a row leaves the outbox only once its event is recorded.

The history holds an id once, so each step may be repeated by anybody. No transaction is needed, and none is held.
"""

import contextlib
import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import Future, wait
from functools import partial

from django.db import connections, router, transaction

from flu_django.conf import Settings
from flu_django.db import unpooled
from flu_django.db.errors import first_line
from flu_django.db.transactions import in_transaction
from flu_django.delivery import batches
from flu_django.delivery.errands import RETRY_SECONDS, Errand, Runner
from flu_django.delivery.recording import history
from flu_django.delivery.rows import Row
from flu_django.delivery.table import OutboxTable, State
from flu_django.events.message import Message
from flu_django.forks import PerProcess
from flu_django.models.history import RecordedEvent, is_recording

# The longest that a sender waits for the history. After that, the rows that it has sent wait instead.
PATIENCE_SECONDS = 0.5

THREAD_NAME = "flu-history"
# One for the process, whatever the number of its databases, since it holds a connection.
runner = PerProcess(lambda: Runner(THREAD_NAME))


class Recorder:
    def __init__(self, table: OutboxTable, settings: Settings, *, has_thread: bool) -> None:
        self._table = table
        self._keeps_history = settings.keeps_history
        self._runner = runner.get() if has_thread and self._keeps_history else Runner(None)
        self._catching_up = Errand("Recording events in the history")
        # The write that was last begun, and the rows that the history is sure to have once that has succeeded.
        self._write: Future[bool] | None = None
        self._offered: set[int] = set()
        self._rest_until = 0.0

    @property
    def is_due(self) -> bool:
        """Whether the outbox may have rows that no batch will bring to the history."""
        return self._catching_up.is_due

    @is_due.setter
    def is_due(self, value: bool) -> None:
        self._catching_up.is_due = value

    @property
    def is_done(self) -> bool:
        return self._catching_up.is_done

    @property
    def trouble(self) -> str | None:
        return first_line(error) if (error := self._catching_up.trouble.error) else None

    def offer(self, rows: Mapping[Message, Row]) -> None:
        """Begin to record a batch, while the broker is at work on it."""
        if not (self._keeps_history and rows):
            return
        self._offered = set()
        if (self._write is None or self._write.done()) and time.monotonic() >= self._rest_until:
            self._offered = {row.id for row in rows.values()}
            self._write = submit(self._runner, self._table.database, partial(_record, rows))

    def finish(self, ids: Sequence[int]) -> None:
        """The broker's part is over for these rows. Delete them, or leave them for the history to catch up."""
        if not self._keeps_history or (self._offered.issuperset(ids) and self._has_written()):
            self._table.delete(ids)
        else:
            self._table.set_state(ids, State.SETTLED)
            self.is_due = True

    def poll(self) -> None:
        self._catching_up.poll(self._start_catching_up)

    def rest(self, timeout: float) -> None:
        self._runner.rest(timeout)

    def _start_catching_up(self) -> Future[bool]:
        database, runner = self._table.database, self._runner
        if not self._keeps_history:
            return runner.submit(self._table.delete_settled)
        return submit(runner, database, CatchUp(database, runner).run)

    def _has_written(self) -> bool:
        assert self._write
        if wait([self._write], PATIENCE_SECONDS).done and not self._write.exception():
            return True
        self._offered, self._rest_until = set(), time.monotonic() + RETRY_SECONDS
        return False


def submit(to: Runner, database: str, job: Callable[[], bool]) -> Future[bool]:
    def run() -> bool:
        token = is_recording.set(True)
        try:
            with _connections_for(database):
                return job()
        finally:
            is_recording.reset(token)

    return to.submit(run)


class CatchUp:
    """Records what the outbox holds at its start, whoever wrote it, and deletes the rows that waited only for that."""

    def __init__(self, database: str, runner: Runner) -> None:
        self.moved_at = time.monotonic()
        self._table = OutboxTable(database)
        self._runner = runner
        self._after = 0
        self._last: int | None = None

    def run(self) -> bool:
        """It returns True if it made way for another job before the end."""
        table = self._table
        self._last = self._last or table.last_id()
        while heads := table.unrecorded(self._after, self._last):
            batch = batches.read(table, ids := batches.choose(heads))
            _record(batch.rows)
            if recorded := [row.id for row in batch.rows.values()]:
                table.set_recorded(recorded)
            if recorded or not batch.has_more:  # Otherwise they must be looked for again.
                self._after, self.moved_at = max(recorded or ids), time.monotonic()
            if self._runner.has_queue:
                return True
        return False


def _record(rows: Mapping[Message, Row]) -> bool:
    unrecorded = history.worth_keeping(message for message, row in rows.items() if not row.is_recorded)
    connection = connections[router.db_for_write(RecordedEvent)]
    with transaction.atomic(connection.alias) if in_transaction(connection) else contextlib.nullcontext():
        history.store([message.body for message in unrecorded])
    return False


@contextlib.contextmanager
def _connections_for(database: str) -> Iterator[None]:
    """The history's own thread takes none from a pool. A job that its caller runs uses the caller's."""
    with contextlib.ExitStack() as stack:
        if threading.current_thread().name == THREAD_NAME:
            for alias in {database, router.db_for_write(RecordedEvent)}:
                stack.enter_context(unpooled.connected(alias))
        yield
