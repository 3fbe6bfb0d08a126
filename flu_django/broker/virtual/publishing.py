"""Publishing without confirms: a publish that returns counts as one."""

from collections.abc import Sequence

import kombu

from flu_django.broker.connections import KombuBroker, KombuLink
from flu_django.broker.protocol import Routes, Settle
from flu_django.broker.virtual.routes import declare_routes
from flu_django.events.message import Message

_PERSISTENT = 2


class VirtualPublishLink(KombuLink):
    declares_cheaply = True

    def __init__(self, broker: KombuBroker, timeout: float) -> None:
        self._settings = broker.settings
        self.connection = broker.connect(timeout)
        self._producer = kombu.Producer(self.connection.channel(), auto_declare=False)

    def declare(self, routes: Routes | None) -> set[str]:
        return declare_routes(self._producer.channel, self._settings, routes or {})

    def send(self, messages: Sequence[Message], settle: Settle) -> None:
        for message in messages:
            self._producer.publish(
                message.body,
                exchange="" if message.queue else self._settings.exchange,
                routing_key=message.queue or message.routing_key,
                content_type="application/json",
                content_encoding="utf-8",
                delivery_mode=_PERSISTENT,
                headers=dict(message.headers),
                message_id=message.id,
            )
            settle(message, None)

    def await_settled(self) -> None:
        """Each was settled as it was sent."""

    def tick(self) -> None:
        """These transports have no heartbeat."""
