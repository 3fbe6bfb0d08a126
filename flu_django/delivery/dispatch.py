"""Where every new event enters delivery."""

from collections.abc import Callable

from django.db.backends.base.base import BaseDatabaseWrapper

from flu_django.conf import get_settings
from flu_django.db.transactions import after_commit
from flu_django.delivery.direct import process
from flu_django.delivery.outbox import storing
from flu_django.events.message import Message

# While there is one, events go to the last of these and nowhere else. The test kit adds them.
interceptors: list[Callable[[BaseDatabaseWrapper, list[Message]], None]] = []


def dispatch(connection: BaseDatabaseWrapper, messages: list[Message]) -> None:
    """Tie events to the fate of the connection's transaction."""
    if not messages:
        return
    if interceptors:
        interceptors[-1](connection, messages)
    elif get_settings().delivery == "outbox":
        storing.store(connection, messages)
    else:
        after_commit(connection, process.send, messages)
