"""A temporary queue. It is exclusive, so the broker removes it with the connection."""

from typing import Any

from flu_django.broker.amqp import frames
from flu_django.broker.amqp.exchanges import declare_exchange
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
        frames.ignore_properties(amqp)
        channel.basic_qos(0, _PREFETCH, False)
        channel.basic_consume(self.queue, callback=self._arrived.append, consumer_tag=self.queue)

    def _take(self) -> Any:
        message = super()._take()
        self._channel.basic_ack(message.delivery_tag)
        return message
