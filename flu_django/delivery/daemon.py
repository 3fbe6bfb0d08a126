"""A background thread that is started on first use, and replaced however it dies."""

import contextlib
import logging
import threading
import time
from collections.abc import Callable

from flu_django.delivery.retries import Backoff

logger = logging.getLogger("flu_django")


class Daemon:
    """`work` returns only when there will be no more, and can be called again after it has raised."""

    def __init__(self, name: str, work: Callable[[], None]) -> None:
        self._name = name
        self._work = work
        self._thread: threading.Thread | None = None
        self._has_ended = False

    def ensure_running(self) -> bool:
        """False if no thread can be started, as while Python exits. Callers hold a lock."""
        if self._has_ended or not ((thread := self._thread) and thread.is_alive()):
            self._has_ended = False
            thread = self._thread = threading.Thread(target=self._run, name=self._name, daemon=True)
            try:
                thread.start()
            except RuntimeError:
                self._thread = None
                return False
        return True

    def join(self, timeout: float) -> None:
        if (thread := self._thread) and thread is not threading.current_thread():
            thread.join(timeout)

    def _run(self) -> None:
        backoff = Backoff()
        try:
            while True:
                try:
                    return self._work()
                except BaseException:
                    with contextlib.suppress(Exception):  # Logging may be what failed.
                        logger.exception("Thread %s failed, and starts again.", self._name)
                backoff.note(failed=True)
                time.sleep(backoff.seconds)
        finally:
            self._has_ended = True  # A greenlet that has ended may still say that it is alive.
