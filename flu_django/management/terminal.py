"""Reading numbers from a command line, laying out tables, and being interrupted."""

import contextlib
import signal
import threading
from argparse import ArgumentTypeError
from collections.abc import Iterator, Sequence

from flu_django.operations.readable import printable


def positive_count(text: str) -> int:
    if not (text := text.strip()).isdecimal() or not 0 < int(text) < 2**63:
        raise ArgumentTypeError(f"{text!r} is not a whole number above 0.")
    return int(text)


def table(header: Sequence[str], rows: Sequence[Sequence[object]]) -> str:
    lines = [[title.upper() for title in header], *([printable(str(cell)) or "-" for cell in row] for row in rows)]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    return "\n".join("  ".join(map(str.ljust, line, widths)).rstrip() for line in lines)


@contextlib.contextmanager
def interruptible() -> Iterator[None]:
    """Have each way of stopping a command raise KeyboardInterrupt, so that it can clean up."""
    with contextlib.ExitStack() as stack:
        if threading.current_thread() is threading.main_thread():
            for number in (signal.SIGINT, signal.SIGTERM, getattr(signal, "SIGHUP", signal.SIGTERM)):
                if number == signal.SIGINT or signal.getsignal(number) != signal.SIG_IGN:  # As under nohup.
                    stack.callback(signal.signal, number, signal.signal(number, signal.default_int_handler))
        yield
