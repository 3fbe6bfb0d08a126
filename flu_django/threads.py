"""Starts the package's threads."""

import signal
import threading
from collections.abc import Callable

from flu_django.forks import find_uwsgi


def start_thread(name: str, work: Callable[..., object], *arguments: object) -> threading.Thread:
    """It is a daemon. Raises RuntimeError if no thread can be started, as while Python 3.12 exits."""
    thread = threading.Thread(target=work, args=arguments, name=name, daemon=True)
    if not find_uwsgi():
        thread.start()
        return thread
    # uWSGI runs the whole exit on whichever thread gets one of these signals, and on any but the main one it hangs.
    # A new thread inherits the mask, so it cannot get one even at its start.
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGHUP, signal.SIGINT, signal.SIGTERM})
    try:
        thread.start()
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)
    return thread
