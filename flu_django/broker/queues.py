"""One open connection that a durable queue is declared and read on, for each family of transport."""

import contextlib
import itertools
import selectors
import socket
from collections.abc import Collection, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from amqp import spec
from amqp.exceptions import ChannelError, NotFound, PreconditionFailed

from flu_django.broker import connections
from flu_django.conf import QueueOptions, Settings
from flu_django.exceptions import ConfigurationError

# RabbitMQ 4 drops a message after 20 deliveries unless told otherwise. Without any limit, RabbitMQ 3 puts a message
# that is given back at the end of a quorum queue. Only 4 takes -1.
_DELIVERY_LIMIT = 2**31 - 1
# Declaring a quorum queue takes an election, and no request waits for a consumer.
_MIN_TIMEOUT_SECONDS = 5.0
_POLL_SECONDS = 0.02


class Delivery(NamedTuple):
    # What `ack` and `give_back` need.
    receipt: Any
    routing_key: str
    body: bytes
    redelivered: bool


def _arguments(options: QueueOptions) -> dict[str, Any]:
    arguments: dict[str, Any] = {"x-queue-type": options.type}
    if options.type == "quorum":
        arguments["x-delivery-limit"] = _DELIVERY_LIMIT
    if options.ordered:
        # A frozen worker loses its lease but keeps its prefetched events, which its successor must not pass.
        arguments["x-single-active-consumer"] = True
    return arguments


class QueueLink:
    """Belongs to one thread. Use it inside `guarded`, and drop it after an OutageError."""

    def __init__(self, url: str, settings: Settings, name: str) -> None:
        self.name = name
        self.consuming = False
        self._url = url
        self._settings = settings
        self._options = settings.queue(name)
        self._selector = selectors.DefaultSelector()
        # In the order of their delivery.
        self._unacked: dict[Any, Any] = {}
        with self.guarded():
            self._connection = connections.connect(url, settings, max(settings.timeout, _MIN_TIMEOUT_SECONDS))
            try:
                self._open_channel()
            except BaseException:
                self.drop()
                raise

    def guarded(self) -> contextlib.AbstractContextManager[None]:
        return connections.as_outage(self._url, self._settings)

    def declare(self, patterns: Iterable[str]) -> None:
        exchange = self._settings.exchange
        with _explained(f"Exchange {exchange!r}", "Change FLU['EXCHANGE_DURABLE'], or choose another FLU['EXCHANGE']."):
            connections.declare_exchange(self._channel, self._settings)
        with _explained(
            f"Queue {self.name!r}",
            f"If 'type' or 'ordered' in FLU['QUEUES'][{self.name!r}] has changed, change it back. Otherwise subscribe "
            "under a new name, or empty the queue, delete it and run `flu declare`.",
        ):
            self._channel.queue_declare(self.name, durable=True, auto_delete=False, arguments=_arguments(self._options))
        for pattern in patterns:
            self._channel.queue_bind(self.name, exchange, pattern)

    def depth(self) -> int:
        """How many messages no consumer has been given."""
        return int(self._channel.queue_declare(self.name, passive=True, auto_delete=False).message_count)

    def exists(self) -> bool:
        """If not, the link is of no more use."""
        try:
            self.depth()
        except NotFound:
            return False
        return True

    def wake_on(self, bell: socket.socket) -> None:
        """Have `receive` return early while this socket is readable."""
        self._selector.register(bell, selectors.EVENT_READ)

    def start_over(self) -> None:
        """Stop consuming, and give back all that is not acked, in one step and so in order."""
        if self.consuming or self._unacked:
            self._channel.close()
            self.consuming = False
            self._unacked.clear()
            self._open_channel()

    def close(self) -> None:
        self._selector.close()
        connections.close(self._connection)

    def drop(self) -> None:
        self._selector.close()
        connections.drop(self._connection)

    def unbind(self, exchange: str, pattern: str) -> None:
        raise NotImplementedError

    def consume(self, priority: int, *, idle: int = 0) -> None:
        """Start consuming, or go on. `idle` messages wait for a retry, and must not use up the prefetch."""
        raise NotImplementedError

    def cancel(self) -> None:
        """Stop consuming. What was delivered can still be acked."""
        raise NotImplementedError

    def receive(self, timeout: float) -> list[Delivery]:
        raise NotImplementedError

    def ack(self, deliveries: Collection[Delivery]) -> None:
        raise NotImplementedError

    def give_back(self, deliveries: Sequence[Delivery]) -> None:
        raise NotImplementedError

    def _open_channel(self) -> None:
        self._channel: Any = self._connection.channel()


class _AmqpQueue(QueueLink):
    def __init__(self, url: str, settings: Settings, name: str) -> None:
        self._tags = map("flu-{}".format, itertools.count(1))
        self._tag = ""
        self._arrived: list[Delivery] = []
        # How many of the messages that wait for a retry came to earlier consumers.
        self._excused = 0
        super().__init__(url, settings, name)
        connections.ignore_properties(self._amqp)
        self._selector.register(self._amqp.sock, selectors.EVENT_READ)

    def unbind(self, exchange: str, pattern: str) -> None:
        self._channel.queue_unbind(self.name, exchange, pattern)

    def consume(self, priority: int, *, idle: int = 0) -> None:
        self._excused = min(self._excused, idle)
        if self.consuming and 2 * (idle - self._excused) < self._options.prefetch:
            return
        self.cancel()  # Prefetch is counted by consumer, so a new one starts from nothing.
        self._tag, self._excused = next(self._tags), idle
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
        connections.read_arrived(self._amqp)
        if not self._arrived and self._selector.select(timeout):
            connections.read_arrived(self._amqp)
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

    def _open_channel(self) -> None:
        self._amqp = self._connection.connection  # Apart from kombu's wrapper, whose methods reconnect unasked.
        self._channel = self._amqp.channel()
        # Or py-amqp logs a warning for each message that is in transit as the channel closes.
        self._channel._ALLOWED_METHODS_WHEN_CLOSING = {spec.Channel.Close, spec.Channel.CloseOk, spec.Basic.Deliver}
        self._channel.basic_qos(0, self._options.prefetch, False)
        self._arrived.clear()

    def _on_message(self, message: Any) -> None:
        info = message.delivery_info
        self._unacked[info["delivery_tag"]] = None
        self._arrived.append(
            Delivery(info["delivery_tag"], info["routing_key"], connections.body_of(message), info["redelivered"])
        )


class _VirtualQueue(QueueLink):
    """Takes no more than it can start, since these transports give a message back to the end of its queue."""

    _allowance = 0

    def unbind(self, exchange: str, pattern: str) -> None:
        raise ConfigurationError("Only RabbitMQ can remove a binding. Elsewhere, subscribe under a new queue's name.")

    def consume(self, priority: int, *, idle: int = 0) -> None:
        self.consuming, self._allowance = True, self._options.concurrency + idle

    def depth(self) -> int:
        self._channel.qos.restore_visible(interval=1)  # On Redis: what a killed consumer held.
        try:
            return super().depth()
        except ChannelError:  # Redis has no key for an empty list.
            return 0

    def cancel(self) -> None:
        self.consuming = False

    def receive(self, timeout: float) -> list[Delivery]:
        arrived = []
        while self.consuming and len(self._unacked) < self._allowance:
            if (message := self._channel.basic_get(self.name)) is None:
                break
            info = message.delivery_info
            self._unacked[message.delivery_tag] = message
            body, redelivered = connections.body_of(message), bool(info.get("redelivered"))
            arrived.append(Delivery(message.delivery_tag, info.get("routing_key", ""), body, redelivered))
        if not arrived:
            self._selector.select(min(timeout, _POLL_SECONDS))
        return arrived

    def ack(self, deliveries: Collection[Delivery]) -> None:
        for delivery in deliveries:
            self._unacked.pop(delivery.receipt).ack()

    def give_back(self, deliveries: Sequence[Delivery]) -> None:
        for delivery in deliveries:
            message = self._unacked.pop(delivery.receipt)
            # kombu would route it again, to every queue that is bound.
            self._channel.basic_publish(self._channel.prepare_message(delivery.body), "", self.name)
            message.ack()

    def start_over(self) -> None:
        self.cancel()
        self.give_back([Delivery(tag, "", connections.body_of(each), True) for tag, each in self._unacked.items()])

    def close(self) -> None:
        with contextlib.suppress(Exception):
            self.start_over()
        super().close()


@contextlib.contextmanager
def _explained(subject: str, way_out: str) -> Iterator[None]:
    try:
        yield
    except PreconditionFailed as error:
        raise ConfigurationError(f"{subject} exists with other arguments ({error.reply_text}). {way_out}") from None


def open_queue(urls: Sequence[str], settings: Settings, name: str) -> QueueLink:
    """Connect to the first URL that answers. Raises OutageError."""
    return connections.first_answering(
        urls, lambda url: (_AmqpQueue if connections.is_amqp(url) else _VirtualQueue)(url, settings, name)
    )
