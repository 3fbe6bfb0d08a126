"""What a temporary queue on kombu has in common, whatever the family."""

import contextlib
import uuid
from collections import deque
from typing import Any, Self

from flu_django.broker.connections import KombuBroker, KombuLink, body_of
from flu_django.broker.protocol import TAP_PREFIX, Sighting
from flu_django.exceptions import OutageError


class KombuTap(KombuLink):
    def __init__(self, broker: KombuBroker, pattern: str | None) -> None:
        self.queue = TAP_PREFIX + uuid.uuid4().hex
        self._broker = broker
        self._settings = broker.settings
        self._pattern = pattern
        self._arrived: deque[Any] = deque()

    def __enter__(self) -> Self:
        with self._broker.guarded():
            self.connection = self._broker.connect(self._settings.timeout)
            try:
                self._channel = self.connection.channel()
                self._subscribe()
            except BaseException:
                self.drop()
                raise
        return self

    def __exit__(self, kind: object, error: object, traceback: object) -> None:
        if isinstance(error, OutageError):
            self.drop()
        else:
            self.close()

    def receive(self, timeout: float) -> Sighting | None:
        with self._broker.guarded():
            if not self._arrived:
                with contextlib.suppress(TimeoutError):
                    self.connection.drain_events(timeout=timeout)
                self.connection.heartbeat_check()
            return self._sighting(self._arrived.popleft()) if self._arrived else None

    def _sighting(self, message: Any) -> Sighting:
        return Sighting(message.delivery_info["routing_key"], body_of(message))

    def _subscribe(self) -> None:
        raise NotImplementedError
