"""A temporary queue. It is exclusive, so the broker removes it with the connection."""

from flu_django.broker.amqp.deliveries import DeliveryReader
from flu_django.broker.amqp.routes import declare_exchange
from flu_django.broker.protocol import Delivery, Sighting
from flu_django.broker.taps import KombuTap

# A reader that falls further behind loses the oldest, so that it cannot fill the broker's memory.
_LIMITS = {"x-max-length": 10_000, "x-max-length-bytes": 64 * 1024 * 1024}
_PREFETCH = 100


class AmqpTap(KombuTap):
    def _subscribe(self) -> None:
        amqp, channel = self.connection.connection, self._channel
        declare_exchange(amqp, self._settings)
        channel.queue_declare(self.queue, exclusive=True, auto_delete=False, arguments=_LIMITS)
        if self._pattern is not None:
            channel.queue_bind(self.queue, self._settings.exchange, self._pattern)
        DeliveryReader(amqp, self._arrived.append)
        channel.basic_qos(0, _PREFETCH, False)
        channel.basic_consume(self.queue, consumer_tag=self.queue)

    def _sighting(self, message: Delivery) -> Sighting:
        self._channel.basic_ack(message.receipt)
        return Sighting(message.routing_key, message.body)
