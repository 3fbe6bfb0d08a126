"""What the families that speak through kombu share: a connection that is tried once, and can always be let go."""

import codecs
import contextlib
import copy
from collections.abc import Iterator
from typing import Any

import kombu
from django.views.decorators.debug import sensitive_variables

from flu_django.broker.errors import as_outage
from flu_django.conf import Settings
from flu_django.forks import ForkLock

# Python locks a module while it imports it, and the first connection is made on a background thread.
_importing = ForkLock()


class KombuBroker:
    def __init__(self, url: str, settings: Settings) -> None:
        self.url = url
        self.settings = settings

    @sensitive_variables()
    def connect(self, timeout: float, **transport_options: Any) -> kombu.Connection:
        """Try once. `timeout` bounds every read and write."""
        # A copy, because kombu writes into them.
        options = {name: copy.copy(value) for name, value in self.settings.broker_options.items()}
        options["transport_options"] = transport_options | options.get("transport_options", {})
        options["transport_options"].pop("confirm_publish", None)  # It would wait for each message in turn.
        with _importing:
            connection = self._prepare({"connect_timeout": timeout, **options}, timeout)
            connection.get_transport_cls()
            codecs.lookup("idna")  # Sockets load it for their first host name.
        try:
            connection.ensure_connection(max_retries=0, reraise_as_library_errors=False)
        except BaseException:
            drop(connection)
            raise
        return connection

    def guarded(self) -> contextlib.AbstractContextManager[None]:
        return as_outage(self.url, self.settings)

    @contextlib.contextmanager
    def connected(self) -> Iterator[kombu.Connection]:
        """For one question. Raises OutageError."""
        with self.guarded():
            connection = self.connect(self.settings.timeout)
            try:
                yield connection
            finally:
                close(connection)

    def _prepare(self, options: dict[str, Any], timeout: float) -> kombu.Connection:
        """An unopened connection, with the family's own options wherever those given say nothing."""
        raise NotImplementedError


class KombuLink:
    connection: kombu.Connection

    def close(self) -> None:
        close(self.connection)

    def drop(self) -> None:
        drop(self.connection)


def close(connection: kombu.Connection) -> None:
    """Say goodbye to a broker that is believed to be listening."""
    with contextlib.suppress(Exception):
        connection.release()
    drop(connection)


def drop(connection: kombu.Connection) -> None:
    """Let go of a connection without waiting for the broker."""
    with contextlib.suppress(Exception):
        connection.collect()


def body_of(message: Any) -> bytes:
    return message.body.encode() if isinstance(message.body, str) else bytes(message.body)
