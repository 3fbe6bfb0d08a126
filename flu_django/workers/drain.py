"""Runs a process's work loops, and shuts them all down against one deadline."""

import contextlib
import logging
import os
import signal
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from queue import Empty, SimpleQueue
from types import FrameType
from typing import Protocol, TypeVar

from django.db import connections

from flu_django.threads import start_thread
from flu_django.workers.registry import Worker

logger = logging.getLogger("flu_django")

Subject = TypeVar("Subject")

# The end of the deadline is kept for closing connections and giving up leases.
_RELEASE_SECONDS, _MAX_RELEASE_SHARE = 1.0, 0.25


class WorkLoop(Protocol):
    """Each method is called once, on a daemon thread of its own, so one that hangs stretches no deadline.

    A loop's own threads must be daemons too: Python waits at exit for any other, and for a ThreadPoolExecutor's.
    """

    # Several loops may share one.
    worker: Worker

    def run(self) -> None:
        """Work. After `stop`, finish what is in flight, and return."""

    def stop(self) -> None:
        """Take no more work. Usually this sets an event that `run` looks at."""

    def stranded(self) -> Mapping[str, int]:
        """How many events are still in flight, by queue or outbox. Not asked of a loop that has raised."""

    def release(self) -> None:
        """Close its connections. Always called, perhaps while `run` is still stuck."""


@dataclass
class Report:
    # When the whole shutdown must be over, on the monotonic clock.
    deadline: float
    failure: BaseException | None = None
    stranded: Counter[str] = field(default_factory=Counter)


def serve(loops: Sequence[WorkLoop], timeout: float, *, second_signal_exits: bool = True) -> Report:
    """Run the loops until SIGTERM or SIGINT, until a failure, or until all have returned. Then drain them."""
    return Supervisor(loops, second_signal_exits=second_signal_exits).serve(timeout)


class Supervisor:
    """It hears signals only if it serves on the main thread. On another, `stop` takes their place."""

    def __init__(self, loops: Sequence[WorkLoop], *, second_signal_exits: bool = True) -> None:
        self._loops = loops
        self._second_signal_exits = second_signal_exits
        self._failures: list[tuple[object, BaseException]] = []
        # Not an Event, whose lock a signal handler could find held by the very thread that it interrupted.
        self._news: SimpleQueue[None] = SimpleQueue()
        self._ended: list[WorkLoop] = []
        self._signalled = self._is_stopped = False

    def stop(self) -> None:
        """Have `serve` drain the loops. It returns at once."""
        self._is_stopped = True
        self._news.put(None)

    def serve(self, timeout: float) -> Report:
        with self._handling_signals():
            running = self._start(self._run, self._loops)
            while not (self._is_stopped or self._failure or len(self._ended) == len(self._loops)):
                with contextlib.suppress(Empty):
                    self._news.get(timeout=0.25)  # A signal that lands on another thread does not end this wait.
            if self._signalled:
                logger.info("Stopping within %g s. A second signal exits at once.", timeout)
            return self._drain(running, timeout)

    @property
    def _failure(self) -> BaseException | None:
        errors = [*(error for _, error in self._failures), *(loop.worker.failure for loop in self._loops)]
        return next((error for error in errors if error is not None), None)

    def _run(self, loop: WorkLoop) -> None:
        loop.run()
        self._ended.append(loop)

    def _drain(self, running: list[threading.Thread], timeout: float) -> Report:
        deadline = time.monotonic() + timeout
        reserve = min(_RELEASE_SECONDS, timeout * _MAX_RELEASE_SHARE)
        _join(self._start(lambda loop: loop.stop(), self._loops), deadline - reserve)
        _join(
            [thread for loop, thread in zip(self._loops, running, strict=True) if self._is_sound(loop)],
            deadline - reserve,
        )

        held: list[Mapping[str, int]] = []
        sound = filter(self._is_sound, self._loops)
        _join(self._start(lambda loop: held.append(dict(loop.stranded())), sound), deadline - reserve * 0.75)
        _join(self._start(lambda loop: loop.release(), self._loops), deadline - reserve * 0.5)
        _join(self._start(Worker.leave, {loop.worker for loop in self._loops}), deadline)
        return Report(deadline, self._failure, sum(map(Counter, held), Counter()))

    def _is_sound(self, loop: WorkLoop) -> bool:
        return all(failed is not loop for failed, _ in self._failures)

    def _start(self, step: Callable[[Subject], object], subjects: Iterable[Subject]) -> list[threading.Thread]:
        def take_step(subject: Subject) -> None:
            try:
                step(subject)
            except BaseException as error:
                self._failures.append((subject, error))
            finally:
                self._news.put(None)
                connections.close_all()

        threads = []
        for subject in subjects:
            try:
                threads.append(start_thread("flu-loop", take_step, subject))
            except RuntimeError:
                if step == self._run:
                    raise
                take_step(subject)  # Python 3.12.0 to 3.12.2 start no thread at exit.
        return threads

    @contextlib.contextmanager
    def _handling_signals(self) -> Iterator[None]:
        numbers = (signal.SIGTERM, signal.SIGINT) if threading.current_thread() is threading.main_thread() else ()
        previous = {number: signal.signal(number, self._on_signal) for number in numbers}
        try:
            yield
        finally:
            for number, handler in previous.items():
                signal.signal(number, handler)

    def _on_signal(self, number: int, frame: FrameType | None) -> None:
        if self._signalled and self._second_signal_exits:
            os._exit(128 + number)
        self._signalled = True
        self.stop()


def _join(threads: Iterable[threading.Thread], deadline: float) -> None:
    for thread in threads:
        thread.join(min(max(0.0, deadline - time.monotonic()), threading.TIMEOUT_MAX))
