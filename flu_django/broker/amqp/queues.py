"""Declaring and reading a durable queue."""

import contextlib
import itertools
import selectors
from collections.abc import Collection, Iterable, Iterator, Sequence
from typing import Any

from amqp.exceptions import NotFound, PreconditionFailed

from flu_django.advice import command
from flu_django.broker.amqp import frames
from flu_django.broker.amqp.deliveries import DeliveryReader
from flu_django.broker.amqp.routes import declare_mark, declare_queue, find_missing, keep_exchange
from flu_django.broker.connections import KombuBroker
from flu_django.broker.protocol import EXCHANGE, Delivery
from flu_django.broker.queues import KombuQueue
from flu_django.exceptions import ConfigurationError

_PEEK_SECONDS = 1.0


class AmqpQueue(KombuQueue):
    def __init__(self, broker: KombuBroker, name: str) -> None:
        self._tags = map("flu-{}".format, itertools.count(1))
        self._tag = ""
        self._arrived: list[Delivery] = []
        super().__init__(broker, name)
        DeliveryReader(self._amqp, self._on_delivery)
        self._selector.register(self._amqp.sock, selectors.EVENT_READ)

    def declare(self, patterns: Iterable[str]) -> set[str]:
        exchange, missing = self._settings.exchange, find_missing(self._amqp, self._settings, [self.name])
        with _explained(f"Exchange {exchange!r}", "Change FLU['EXCHANGE_DURABLE'], or choose another FLU['EXCHANGE']."):
            keep_exchange(self._amqp, self._settings, is_missing=EXCHANGE in missing)
        with _explained(
            f"Queue {self.name!r}",
            f"If 'type' or 'ordered' in FLU['QUEUES'][{self.name!r}] has changed, change it back. Otherwise subscribe "
            f"under a new name, or empty the queue, delete it and run {command('declare')}.",
        ):
            declare_queue(self._channel, self.name, self._options)
        for pattern in patterns:
            self._channel.queue_bind(self.name, exchange, pattern)
        return missing | declare_mark(self._amqp, self._settings)

    def exists(self) -> bool:
        try:
            self.depth()
        except NotFound:
            return False
        return True

    def unbind(self, exchange: str, pattern: str) -> None:
        self._channel.queue_unbind(self.name, exchange, pattern)

    def has_emptied(self) -> bool:
        # A quorum queue whose leader is slow to answer reports no message and no consumer, not even this one.
        counts = self._read_counts()
        return (counts.message_count, counts.consumer_count) == (0, 1) and not self._unacked

    def peek(self, prefetch: int) -> bytes | None:
        """basic.get is refused on a quorum queue with a single active consumer.

        It takes as many messages as `consume` would. A quorum queue puts a message that is given back behind those
        that were given back earlier, so one that was taken alone would lose its place.
        """
        self._subscribe(prefetch, None)
        with contextlib.suppress(TimeoutError):
            if not self._arrived:
                self._amqp.drain_events(_PEEK_SECONDS)
        body = self._arrived[0].body if self._arrived else None
        self.start_over()
        return body

    def consume(self, priority: int, prefetch: int, batch: int) -> None:
        if not self.consuming:
            self._subscribe(prefetch, None if self._options.ordered else {"x-priority": priority})

    def cancel(self) -> None:
        if self.consuming:
            self.consuming = False
            self._channel.basic_cancel(self._tag)

    def receive(self, timeout: float) -> list[Delivery]:
        frames.read_arrived(self._amqp)
        if heartbeat := self._amqp.heartbeat:
            timeout = min(timeout, heartbeat / 4)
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

    def _subscribe(self, prefetch: int, arguments: dict[str, Any] | None) -> None:
        self.window, self._tag = prefetch, next(self._tags)
        self._channel.basic_qos(0, self.window, False)
        self._channel.basic_consume(self.name, self._tag, arguments=arguments)
        self.consuming = True

    def _open_channel(self) -> None:
        self._amqp = self.connection.connection  # Apart from kombu's wrapper, whose methods reconnect unasked.
        self._channel = self._amqp.channel()
        self._arrived.clear()

    def _on_delivery(self, delivery: Delivery) -> None:
        self._unacked[delivery.receipt] = None
        self._arrived.append(delivery)


@contextlib.contextmanager
def _explained(subject: str, way_out: str) -> Iterator[None]:
    try:
        yield
    except PreconditionFailed as error:
        raise ConfigurationError(f"{subject} exists with other arguments ({error.reply_text}). {way_out}") from None
