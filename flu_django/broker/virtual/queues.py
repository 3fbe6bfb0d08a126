"""Declaring and polling a durable queue."""

import contextlib
from collections.abc import Collection, Iterable, Sequence
from typing import Any

from amqp.exceptions import ChannelError

from flu_django.broker.connections import body_of
from flu_django.broker.protocol import Delivery, own_headers
from flu_django.broker.queues import KombuQueue
from flu_django.broker.virtual.routes import declare_routes, read_bindings
from flu_django.exceptions import ConfigurationError

_POLL_SECONDS = 0.02


class VirtualQueue(KombuQueue):
    """Takes no more than it can start, since memory and a folder give a message back to the end of its queue."""

    def declare(self, patterns: Iterable[str]) -> set[str]:
        return declare_routes(self._channel, self._settings, {self.name: list(patterns)})

    def exists(self) -> bool:
        """On Redis and on disk, an empty queue leaves no trace but its bindings."""
        if self._broker.url.startswith("memory:"):
            return bool(self._channel._has_queue(self.name))
        return any(queue == self.name for _, queue in read_bindings(self._channel, self._settings)) or self.depth() > 0

    def unbind(self, exchange: str, pattern: str) -> None:
        raise ConfigurationError("Only RabbitMQ can remove a binding. Elsewhere, subscribe under a new queue's name.")

    def has_emptied(self) -> bool:
        return False  # What other consumers hold cannot be seen.

    def peek(self, prefetch: int) -> bytes | None:
        return None  # It would go back to the end of its queue.

    def consume(self, priority: int, prefetch: int, batch: int) -> None:
        self.consuming, self.window = True, self._options.concurrency * batch

    def depth(self) -> int:
        try:
            return super().depth()
        except ChannelError:  # Nobody has declared it.
            return 0

    def cancel(self) -> None:
        self.consuming = False

    def receive(self, timeout: float) -> list[Delivery]:
        if not (arrived := self._take(self.window - len(self._unacked) if self.consuming else 0)):
            self._selector.select(min(timeout, _POLL_SECONDS))
        return arrived

    def ack(self, deliveries: Collection[Delivery]) -> None:
        for delivery in deliveries:
            self._unacked.pop(delivery.receipt).ack()

    def give_back(self, deliveries: Sequence[Delivery]) -> None:
        self._put_back([delivery.receipt for delivery in deliveries])

    def start_over(self) -> None:
        self.cancel()
        self._put_back(list(self._unacked))

    def close(self) -> None:
        with contextlib.suppress(Exception):
            self.start_over()
        super().close()

    def _take(self, count: int) -> list[Delivery]:
        arrived: list[Delivery] = []
        while len(arrived) < count and (message := self._channel.basic_get(self.name)) is not None:
            self._unacked[message.delivery_tag] = message
            arrived.append(delivery_of(message, message.delivery_tag))
        return arrived

    def _put_back(self, receipts: Iterable[str]) -> None:
        for receipt in receipts:
            message = self._unacked.pop(receipt)
            # kombu would route it again, to every queue that is bound.
            copy = self._channel.prepare_message(body_of(message), headers=message.headers)
            self._channel.basic_publish(copy, "", self.name)
            message.ack()


def delivery_of(message: Any, receipt: object, redelivered: bool = False) -> Delivery:
    info = message.delivery_info
    redelivered = redelivered or bool(info.get("redelivered"))
    return Delivery(receipt, info.get("routing_key", ""), body_of(message), redelivered, own_headers(message.headers))
