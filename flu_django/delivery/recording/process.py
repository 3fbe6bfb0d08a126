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
from flu_django.forks import PerProcess, forks_unsafely
from flu_django.models.history import RecordedEvent
from flu_django.workers import activity

logger = logging.getLogger("flu_django")


class _Process:
    def __init__(self) -> None:
        self.lock = threading.RLock()
        self.recorder: Recorder | None = None


_process = PerProcess(_Process)


def connect() -> None:
    signals.sender_started.connect(_start)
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


def _start(**kwargs: object) -> None:
    if get_settings().keeps_history:
        recorder().start()


def _note_confirmed(messages: list[Message], **kwargs: object) -> None:
    """It neither raises nor waits for the history, unless that must be written in place."""
    settings = get_settings()
    activity.note("published", len(messages))
    if settings.keeps_history and (kept := table.worth_keeping(messages)):
        try:
            if _must_write_in_place():
                _write_in_place([message.body for message in kept])
            else:
                recorder().add(kept)
        except Exception as error:
            logger.error("%d events are missing from the history. %s", len(kept), first_line(error))
    if not settings.inline or (settings.keeps_history and not _must_write_in_place()):
        activity.save_soon()  # Otherwise memory:// starts no thread.


def _must_write_in_place() -> bool:
    """Under memory://, where a thread could outlive a TestCase, fail a transaction on SQLite, or hang uWSGI."""
    if not get_settings().inline:
        return False
    connection = connections[router.db_for_write(RecordedEvent)]
    is_in_test_case = any(block._from_testcase for block in connection.atomic_blocks)  # type: ignore[attr-defined]
    return is_in_test_case or not tolerates_other_writers(connection) or forks_unsafely()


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
    activity.finish()
