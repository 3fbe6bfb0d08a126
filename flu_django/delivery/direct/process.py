"""The process's sender: made on first use, stopped at exit, forgotten in a forked child."""

import atexit
import multiprocessing.util
import threading

from flu_django import conf, signals
from flu_django.broker.publisher import Publisher
from flu_django.delivery.abandonment import Abandoned, abandon
from flu_django.delivery.direct.sender import Sender
from flu_django.events.message import Message
from flu_django.events.scopes import Tally, active_scope
from flu_django.forks import PerProcess, forks_unsafely


class _Process:
    def __init__(self) -> None:
        self.lock = threading.RLock()
        self.sender: Sender | None = None
        # Those that have been retired, and that some thread still waits for.
        self.stopping: set[Sender] = set()
        self.inline_publisher: Publisher | None = None
        self.exiting = self.knows_its_exit = False


# A child leaves its parent's events to the parent, and its socket too: closing that would end it there as well.
_process = PerProcess(_Process)


def send(messages: list[Message]) -> None:
    """Deliver committed events."""
    settings, process = conf.get_settings(), _process.get()
    if not process.knows_its_exit:
        process.knows_its_exit = True
        if multiprocessing.parent_process():  # Such a child skips atexit.
            multiprocessing.util.Finalize(None, shut_down, exitpriority=0)
    if settings.inline:
        messages = _send_inline(process, messages, settings)
    if messages:
        (process.sender or _start(process, settings)).submit(messages, scope_tally())
    # No thread may be left behind by an exit handler that runs after ours, or where workers are forked.
    if process.exiting or forks_unsafely():
        _retire(patient=False)


def running_sender() -> Sender | None:
    return _process.get().sender


def scope_tally() -> Tally | None:
    """That of the scope whose end will wait for the caller's events, if there is one."""
    scope = active_scope.get()
    return scope.tally if scope and not (scope.tally.closed or scope.tally.is_inherited) else None


def shut_down() -> None:
    """An orderly exit: wait TIMEOUT for the broker, then abandon the rest."""
    process = _process.get()
    process.exiting = True
    _retire(patient=True)
    # A failure callback that has published meanwhile waits on a thread that the exit will cut off.
    _retire()
    for sender in list(process.stopping):
        sender.stop(patient=False)


def _send_inline(process: _Process, messages: list[Message], settings: conf.Settings) -> list[Message]:
    """Publish on the caller's thread. Returns what that could not settle."""
    sound = [message for message in messages if not message.fault]
    with process.lock:
        process.inline_publisher = process.inline_publisher or Publisher(settings)
        confirmed = process.inline_publisher.publish(sound).confirmed
    signals.notify(signals.events_confirmed, messages=confirmed)
    abandon([Abandoned(message, message.fault) for message in messages if message.fault], settings)
    return sound[len(confirmed) :]


def _start(process: _Process, settings: conf.Settings) -> Sender:
    with process.lock:
        if process.sender is None:
            process.sender = Sender(settings)
            signals.notify(signals.sender_started)
        return process.sender


def _retire(*, patient: bool = False) -> None:
    process = _process.get()
    with process.lock:
        sender, process.sender, process.inline_publisher = process.sender, None, None
        if sender:
            process.stopping.add(sender)
    try:
        if sender:
            sender.stop(patient=patient)
    finally:
        process.stopping -= {sender}
        signals.notify(signals.delivery_stopped)


atexit.register(shut_down)
conf.on_change(_retire)
