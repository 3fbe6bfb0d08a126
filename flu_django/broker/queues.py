"""What reading a durable queue through kombu has in common, whatever the family."""

import contextlib
import selectors
import socket
from typing import Any

from flu_django.broker.connections import KombuBroker, KombuLink

# Declaring a quorum queue takes an election, and no request waits for a consumer.
_MIN_TIMEOUT_SECONDS = 5.0


class KombuQueue(KombuLink):
    def __init__(self, broker: KombuBroker, name: str) -> None:
        self.name = name
        self.consuming = False
        self.window = 0
        self._broker = broker
        self._settings = broker.settings
        self._options = broker.settings.queue(name)
        self._selector = selectors.DefaultSelector()
        # In the order of their delivery.
        self._unacked: dict[Any, Any] = {}
        with self.guarded():
            self.connection = broker.connect(max(broker.settings.timeout, _MIN_TIMEOUT_SECONDS))
            try:
                self._open_channel()
            except BaseException:
                self.drop()
                raise

    def guarded(self) -> contextlib.AbstractContextManager[None]:
        return self._broker.guarded()

    def depth(self) -> int:
        return int(self._read_counts().message_count)

    def wake_on(self, wakeup: socket.socket) -> None:
        self._selector.register(wakeup, selectors.EVENT_READ)

    def close(self) -> None:
        self._selector.close()
        super().close()

    def drop(self) -> None:
        self._selector.close()
        super().drop()

    def _read_counts(self) -> Any:
        return self._channel.queue_declare(self.name, passive=True, auto_delete=False)

    def _open_channel(self) -> None:
        self._channel: Any = self.connection.channel()
