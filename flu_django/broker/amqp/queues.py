"""Declaring and reading a durable queue."""

import contextlib
import itertools
import selectors
from collections.abc import Collection, Iterable, Iterator, Sequence
from typing import Any

from amqp import spec
from amqp.exceptions import NotFound, PreconditionFailed

from flu_django.broker.amqp import frames
from flu_django.broker.amqp.exchanges import declare_exchange
from flu_django.broker.connections import KombuBroker, body_of
from flu_django.broker.protocol import Delivery
from flu_django.broker.queues import KombuQueue
from flu_django.conf import QueueOptions
from flu_django.exceptions import ConfigurationError

# RabbitMQ 4 drops a message after 20 deliveries unless told otherwise. Without any limit, RabbitMQ 3 puts a message
# that is given back at the end of a quorum queue. Only 4 takes -1.
_DELIVERY_LIMIT = 2**31 - 1


class AmqpQueue(KombuQueue):
    def __init__(self, broker: KombuBroker, name: str) -> None:
        self._tags = map("flu-{}".format, itertools.count(1))
        self._tag = ""
        self._arrived: list[Delivery] = []
        # How many of the messages that wait for a retry came to earlier consumers, and so use none of this prefetch.
        self._idle_before = 0
        super().__init__(broker, name)
        frames.ignore_properties(self._amqp)
        self._selector.register(self._amqp.sock, selectors.EVENT_READ)

    def declare(self, patterns: Iterable[str]) -> None:
        exchange = self._settings.exchange
        with _explained(f"Exchange {exchange!r}", "Change FLU['EXCHANGE_DURABLE'], or choose another FLU['EXCHANGE']."):
            declare_exchange(self._amqp, self._settings)
        with _explained(
            f"Queue {self.name!r}",
            f"If 'type' or 'ordered' in FLU['QUEUES'][{self.name!r}] has changed, change it back. Otherwise subscribe "
            "under a new name, or empty the queue, delete it and run `flu declare`.",
        ):
            self._channel.queue_declare(self.name, durable=True, auto_delete=False, arguments=_arguments(self._options))
        for pattern in patterns:
            self._channel.queue_bind(self.name, exchange, pattern)

    def exists(self) -> bool:
        try:
            self.depth()
        except NotFound:
            return False
        return True

    def unbind(self, exchange: str, pattern: str) -> None:
        self._channel.queue_unbind(self.name, exchange, pattern)

    def consume(self, priority: int, *, idle: int = 0) -> None:
        self._idle_before = min(self._idle_before, idle)
        if self.consuming and 2 * (idle - self._idle_before) < self._options.prefetch:
            return
        self.cancel()  # Prefetch is counted by consumer, so a new one starts from nothing.
        self._tag, self._idle_before = next(self._tags), idle
        arguments = None if self._options.ordered else {"x-priority": priority}
        self._channel.callbacks[self._tag] = self._on_message  # A message can overtake the broker's answer.
        self._channel.basic_consume(self.name, self._tag, callback=self._on_message, arguments=arguments)
        self.consuming = True

    def cancel(self) -> None:
        if self.consuming:
            self.consuming = False
            self._channel.basic_cancel(self._tag)
            self._channel.callbacks[self._tag] = self._on_message  # For those in transit.

    def receive(self, timeout: float) -> list[Delivery]:
        frames.read_arrived(self._amqp)
        if not self._arrived and self._selector.select(timeout):
            frames.read_arrived(self._amqp)
        self._amqp.heartbeat_tick()
        arrived, self._arrived = self._arrived, []
        return arrived

    def ack(self, deliveries: Collection[Delivery]) -> None:
        tags = [delivery.receipt for delivery in deliveries]
        for tag in tags:
            del self._unacked[tag]
        oldest_open = next(iter(self._unacked), float("inf"))
        if leading := [tag for tag in tags if tag < oldest_open]:
            self._channel.basic_ack(max(leading), multiple=True)
        for tag in tags:
            if tag > oldest_open:
                self._channel.basic_ack(tag)

    def give_back(self, deliveries: Sequence[Delivery]) -> None:
        for delivery in deliveries:
            del self._unacked[delivery.receipt]
            self._channel.basic_reject(delivery.receipt, requeue=True)

    def start_over(self) -> None:
        """Closing the channel returns them in one step, which alone keeps their order on a quorum queue."""
        if self.consuming or self._unacked:
            self._channel.close()
            self.consuming = False
            self._unacked.clear()
            self._open_channel()

    def _open_channel(self) -> None:
        self._amqp = self.connection.connection  # Apart from kombu's wrapper, whose methods reconnect unasked.
        self._channel = self._amqp.channel()
        # Or py-amqp logs a warning for each message that is in transit as the channel closes.
        self._channel._ALLOWED_METHODS_WHEN_CLOSING = {spec.Channel.Close, spec.Channel.CloseOk, spec.Basic.Deliver}
        self._channel.basic_qos(0, self._options.prefetch, False)
        self._arrived.clear()

    def _on_message(self, message: Any) -> None:
        info = message.delivery_info
        self._unacked[info["delivery_tag"]] = None
        self._arrived.append(Delivery(info["delivery_tag"], info["routing_key"], body_of(message), info["redelivered"]))


def _arguments(options: QueueOptions) -> dict[str, Any]:
    arguments: dict[str, Any] = {"x-queue-type": options.type}
    if options.type == "quorum":
        arguments["x-delivery-limit"] = _DELIVERY_LIMIT
    if options.ordered:
        # A frozen worker loses its lease but keeps its prefetched events, which its successor must not pass.
        arguments["x-single-active-consumer"] = True
    return arguments


@contextlib.contextmanager
def _explained(subject: str, way_out: str) -> Iterator[None]:
    try:
        yield
    except PreconditionFailed as error:
        raise ConfigurationError(f"{subject} exists with other arguments ({error.reply_text}). {way_out}") from None
