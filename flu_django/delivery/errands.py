"""Work that a sender must never wait for, such as a write to the history or the application's failure callback."""

import contextlib
import logging
import math
import threading
import time
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future

from flu_django.db.outages import RetriedStep, close_connections
from flu_django.delivery.retries import Backoff
from flu_django.threads import start_thread

logger = logging.getLogger("flu_django")

RETRY_SECONDS = 2.0
# An idle thread holds no connection.
_LINGER_SECONDS = 1.0


def start_turns(name: str, take_turn: Callable[[], bool]) -> threading.Thread | None:
    """None if no thread can be started, as while Python 3.12 exits."""
    try:
        return start_thread(name, _keep_running, take_turn)
    except RuntimeError:
        return None


def _keep_running(take_turn: Callable[[], bool]) -> None:
    """Until it returns False, however often it raises."""
    backoff = Backoff()
    while True:
        try:
            while take_turn():
                backoff.note(failed=False)
            return
        except BaseException:
            with contextlib.suppress(Exception):  # Logging may be what failed.
                logger.exception("Thread %s failed, and starts again.", threading.current_thread().name)
        backoff.note(failed=True)
        time.sleep(backoff.seconds)


class Runner:
    """Runs jobs in turn, on a thread that lives while there are any. Without a name, the caller runs them."""

    def __init__(self, name: str | None) -> None:
        self._name = name
        self._changed = threading.Condition()
        self._jobs: deque[tuple[Callable[[], bool], Future[bool]]] = deque()
        self._thread: threading.Thread | None = None

    @property
    def has_queue(self) -> bool:
        """Whether a long job should make way."""
        return bool(self._jobs)

    def submit(self, job: Callable[[], bool]) -> Future[bool]:
        future: Future[bool] = Future()
        with self._changed:
            if self._name and self._thread is None:
                self._thread = start_turns(self._name, self._take_turn)
            if self._thread:
                self._jobs.append((job, future))
                self._changed.notify()
                return future
        _run(job, future)
        return future

    def rest(self, timeout: float) -> None:
        """Have an idle thread close its connections now."""
        with self._changed:
            thread = self._thread
            self._changed.notify()
        if thread and thread is not threading.current_thread():
            thread.join(timeout)

    def _take_turn(self) -> bool:
        with self._changed:
            if not self._jobs:
                self._changed.wait(_LINGER_SECONDS)
            job = self._jobs.popleft() if self._jobs else None
        if job:
            _run(*job)
            return True
        close_connections()
        with self._changed:
            self._thread = self._thread if self._jobs else None
            return bool(self._jobs)


def _run(job: Callable[[], bool], future: Future[bool]) -> None:
    try:
        future.set_result(job())
    except BaseException as error:
        close_connections()
        future.set_exception(error)
        if isinstance(error, KeyboardInterrupt):
            raise


class Errand:
    """A job that is repeated until it says that nothing is left. `poll` never waits for it."""

    def __init__(self, step: str) -> None:
        self.is_due = False
        self.trouble = RetriedStep(step)
        self._future: Future[bool] | None = None
        self._rest_until = -math.inf

    @property
    def is_done(self) -> bool:
        return not (self.is_due or self._future)

    def poll(self, start: Callable[[], Future[bool]]) -> bool:
        """Says whether a run has ended since the last call."""
        has_ended = self._collect()
        if self.is_due and self._future is None and time.monotonic() >= self._rest_until:
            self.is_due = False
            self._future = start()
        return self._collect() or has_ended

    def _collect(self) -> bool:
        if not ((future := self._future) and future.done()):
            return False
        now, self._future = time.monotonic(), None
        self.trouble.note(error := future.exception())
        if error or future.result():
            self.is_due, self._rest_until = True, now + RETRY_SECONDS if error else now
        return True
