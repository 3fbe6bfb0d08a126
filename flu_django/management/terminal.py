"""Reading numbers from a command line, laying out tables, showing progress, and being interrupted."""

import contextlib
import math
import os
import signal
import sys
import threading
import time
from argparse import ArgumentTypeError
from collections.abc import Iterator, Sequence

from django.core.management.base import OutputWrapper
from tqdm import tqdm

from flu_django.conf.rules import NAME
from flu_django.events.printing import printable

PROGRESS_SECONDS = 5.0


def positive_count(text: str) -> int:
    if not (text := text.strip()).isdecimal() or not 0 < int(text) < 2**63:
        raise ArgumentTypeError(f"{text!r} is not a whole number above 0.")
    return int(text)


def positive_rate(text: str) -> float:
    with contextlib.suppress(ValueError):
        if 0 < (rate := float(text)) < math.inf:
            return rate
    raise ArgumentTypeError("give a number above 0")


def queue_name(text: str) -> str:
    if not NAME.accepts(text):
        raise ArgumentTypeError(f"give {NAME.wanted}")
    return text.strip()


def table(header: Sequence[str], rows: Sequence[Sequence[object]]) -> str:
    lines = [[title.upper() for title in header], *([printable(str(cell)) or "-" for cell in row] for row in rows)]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    return "\n".join("  ".join(map(str.ljust, line, widths)).rstrip() for line in lines)


class Progress:
    """A bar on a terminal. Anywhere else, such as in a job's log, a line every few seconds."""

    def __init__(self, stream: OutputWrapper, verb: str, total: int | None = None, unit: str = "events") -> None:
        self.done = 0
        self._stream = stream
        self._verb = verb
        self._total = total
        self._unit = unit
        self._bar = tqdm(total=total, desc=verb, unit=f" {unit}", disable=None, leave=False)
        self._line_at = time.monotonic() + PROGRESS_SECONDS

    def advance(self, count: int, note: str = "") -> None:
        self.done += count
        self._bar.set_postfix_str(note, refresh=not count and bool(note))
        self._bar.update(count)
        if self._bar.disable and time.monotonic() >= self._line_at:
            self._line_at = time.monotonic() + PROGRESS_SECONDS
            of_total = "" if self._total is None else f" of {self._total:,}"
            line = f"{self._verb} {self.done:,}{of_total} {self._unit} so far. {note}"
            self._stream.write(line.strip(), style_func=str)

    def close(self) -> None:
        self._bar.close()


@contextlib.contextmanager
def interruptible() -> Iterator[None]:
    """Have each way of stopping a command raise KeyboardInterrupt, so that it can clean up."""
    with contextlib.ExitStack() as stack:
        if threading.current_thread() is threading.main_thread():
            for number in (signal.SIGINT, signal.SIGTERM, getattr(signal, "SIGHUP", signal.SIGTERM)):
                if number == signal.SIGINT or signal.getsignal(number) != signal.SIG_IGN:  # As under nohup.
                    stack.callback(signal.signal, number, signal.signal(number, signal.default_int_handler))
        yield


@contextlib.contextmanager
def until_pipe_closes() -> Iterator[None]:
    """End quietly once nobody reads standard output, as after `| head`."""
    try:
        yield
    except BrokenPipeError:  # Python would fail again, flushing at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
