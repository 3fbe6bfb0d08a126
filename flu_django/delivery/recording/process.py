"""The process's one recorder. It hears from direct delivery, which is imported before there are models."""

import contextlib
import logging
import threading

from django.db import DatabaseError, connections, router, transaction

from flu_django import signals
from flu_django.conf import get_settings
from flu_django.db.errors import first_line
from flu_django.db.own_transaction import reserve_sqlite, tolerates_other_writers
from flu_django.delivery.recording import table
from flu_django.delivery.recording.recorder import Batch, Recorder
from flu_django.events.message import Message
from flu_django.forks import PerProcess
from flu_django.models.history import RecordedEvent
from flu_django.workers import activity

logger = logging.getLogger("flu_django")


class _Process:
    def __init__(self) -> None:
        self.lock = threading.RLock()
        self.recorder: Recorder | None = None


_process = PerProcess(_Process)


def connect() -> None:
    signals.events_confirmed.connect(_note_confirmed)
    signals.flushed.connect(_flush)
    signals.delivery_stopped.connect(_retire)


def recorder() -> Recorder:
    process = _process.get()
    with process.lock:
        process.recorder = process.recorder or Recorder()
        return process.recorder


def offer(bodies: list[bytes]) -> Batch:
    """Try once to record events of which the caller keeps a copy. The batch says what has come of that so far."""
    if not _must_write_in_place():
        return recorder().offer(bodies)
    batch = Batch([], 0, 0.0, is_copy=True, is_settled=True)
    with contextlib.suppress(DatabaseError):
        _write_in_place(bodies)
        batch.is_stored = True
    return batch


def _note_confirmed(messages: list[Message], **kwargs: object) -> None:
    """It neither raises nor waits for the history, unless that must be written in place."""
    settings = get_settings()
    activity.note("published", len(messages))
    kept = table.worth_keeping(messages) if settings.keeps_history else []
    try:
        if kept and _must_write_in_place():
            _write_in_place([message.body for message in kept])
        elif kept or (messages and not settings.inline):
            recorder().add(kept)
    except Exception as error:
        if kept:
            logger.error("%d events are missing from the history. %s", len(kept), first_line(error))


def _must_write_in_place() -> bool:
    """Under memory://, where another thread's write would outlive a TestCase, or fail a transaction on SQLite."""
    if not get_settings().inline:
        return False
    connection = connections[router.db_for_write(RecordedEvent)]
    is_in_test_case = any(block._from_testcase for block in connection.atomic_blocks)  # type: ignore[attr-defined]
    return is_in_test_case or not tolerates_other_writers(connection)


def _write_in_place(bodies: list[bytes]) -> None:
    with transaction.atomic(using := router.db_for_write(RecordedEvent)):
        reserve_sqlite(connections[using])
        table.store(bodies)


def _flush(timeout: float, **kwargs: object) -> None:
    if running := _process.get().recorder:
        running.flush(timeout)


def _retire(**kwargs: object) -> None:
    process = _process.get()
    with process.lock:
        running, process.recorder = process.recorder, None
    if running:
        running.stop()
