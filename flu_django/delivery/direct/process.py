"""The process's sender: made on first use, stopped at exit, forgotten in a forked child."""

import atexit
import multiprocessing.util
import os
import threading

from flu_django import conf
from flu_django.broker.publisher import Publisher
from flu_django.delivery.abandonment import Abandoned, abandon
from flu_django.delivery.direct.sender import Sender
from flu_django.events.message import Message
from flu_django.events.scopes import Tally, active_scope


class _Process:
    def __init__(self) -> None:
        self.lock = threading.RLock()
        self.sender: Sender | None = None
        self.inline_publisher: Publisher | None = None
        self.exiting = False


_process = _Process()


def send(messages: list[Message]) -> None:
    """Deliver committed events."""
    settings = conf.get_settings()
    if settings.inline and not (messages := _send_inline(messages, settings)):
        return
    (_process.sender or _start(settings)).submit(messages, scope_tally())
    if _process.exiting:  # From an exit handler that runs after ours.
        _retire(patient=False)


def running_sender() -> Sender | None:
    return _process.sender


def scope_tally() -> Tally | None:
    scope = active_scope.get()
    return scope.tally if scope and not scope.tally.closed else None


def shut_down() -> None:
    """An orderly exit: wait TIMEOUT for the broker, then abandon the rest."""
    _process.exiting = True
    _retire(patient=True)


def _send_inline(messages: list[Message], settings: conf.Settings) -> list[Message]:
    """Publish on the caller's thread. Returns what that could not settle."""
    sound = [message for message in messages if not message.fault]
    with _process.lock:
        _process.inline_publisher = _process.inline_publisher or Publisher(settings)
        confirmed = _process.inline_publisher.publish(sound).confirmed
    abandon([Abandoned(message, message.fault) for message in messages if message.fault], settings)
    return sound[len(confirmed) :]


def _start(settings: conf.Settings) -> Sender:
    with _process.lock:
        if _process.sender is None:
            _process.sender = Sender(settings)
            if multiprocessing.parent_process():  # Such a child skips atexit.
                multiprocessing.util.Finalize(None, shut_down, exitpriority=0)
        return _process.sender


def _retire(*, patient: bool = False) -> None:
    with _process.lock:
        sender, _process.sender, _process.inline_publisher = _process.sender, None, None
    if sender:
        sender.stop(patient=patient)


def _forget_parent() -> None:
    """The parent delivers its own events. Its socket is only let go of: closing it properly would end it there too."""
    global _process
    _process = _Process()
    if scope := active_scope.get():
        scope.tally = Tally(closed=True)  # The child may never reach the scope's end, so its commits wait.


atexit.register(shut_down)
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget_parent)
conf.on_change(_retire)
