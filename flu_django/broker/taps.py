"""A temporary queue, to watch messages without taking them from anybody."""

import contextlib
import uuid
from collections import deque
from typing import Any, NamedTuple, Self

from flu_django.broker import connections
from flu_django.conf import Settings
from flu_django.exceptions import OutageError

# A reader that falls further behind loses the oldest, so that it cannot fill the broker's memory.
_LIMITS = {"x-max-length": 10_000, "x-max-length-bytes": 64 * 1024 * 1024}
_PREFETCH = 100


class Sighting(NamedTuple):
    routing_key: str
    body: bytes


class Tap:
    """Receives what matches a topic pattern or, given none, only what is sent to its `queue`.

    Off AMQP it receives everything, because kombu's own patterns match differently: the caller must match again.
    """

    def __init__(self, url: str, settings: Settings, pattern: str | None) -> None:
        self.queue = f"flu.tap.{uuid.uuid4().hex}"
        self._url = url
        self._settings = settings
        self._pattern = pattern
        self._amqp = connections.is_amqp(url)
        self._arrived: deque[Any] = deque()

    def __enter__(self) -> Self:
        with connections.as_outage(self._url, self._settings):
            self._connection = connections.connect(self._url, self._settings, self._settings.timeout)
            try:
                self._subscribe()
            except BaseException:
                connections.drop(self._connection)
                raise
        return self

    def __exit__(self, kind: object, error: object, traceback: object) -> None:
        if not self._amqp:  # Only AMQP removes an exclusive queue by itself.
            with contextlib.suppress(Exception):
                self._channel.queue_delete(self.queue)
        (connections.drop if isinstance(error, OutageError) else connections.close)(self._connection)

    def receive(self, timeout: float) -> Sighting | None:
        """The next message, or None if there is none in time. Raises OutageError."""
        with connections.as_outage(self._url, self._settings):
            if not self._arrived:
                with contextlib.suppress(TimeoutError):
                    self._connection.drain_events(timeout=timeout)
                self._connection.heartbeat_check()
            if not self._arrived:
                return None
            message = self._arrived.popleft()
            if self._amqp:
                self._channel.basic_ack(message.delivery_tag)
        return Sighting(message.delivery_info["routing_key"], connections.body_of(message))

    def _subscribe(self) -> None:
        channel = self._channel = self._connection.channel()
        channel.queue_declare(self.queue, exclusive=True, auto_delete=False, arguments=_LIMITS)
        if self._pattern is not None:
            connections.declare_exchange(channel, self._settings)
            channel.queue_bind(self.queue, self._settings.exchange, self._pattern if self._amqp else "#")
        if self._amqp:
            connections.ignore_properties(self._connection.connection)
            channel.basic_qos(0, _PREFETCH, False)
        channel.basic_consume(self.queue, no_ack=not self._amqp, callback=self._arrived.append, consumer_tag=self.queue)
