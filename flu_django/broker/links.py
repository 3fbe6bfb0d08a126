"""One open connection that events are published on, for each family of transport."""

import contextlib
import struct
import time
from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Any

import kombu
from amqp.exceptions import ChannelError, NotFound

from flu_django.broker import connections
from flu_django.conf import Settings
from flu_django.events.message import Message
from flu_django.exceptions import OutageError, RefusedError

# Called with a message and None for a confirm, or the refusal.
Settle = Callable[[Message, RefusedError | None], None]

_PERSISTENT = 2
_METHOD_FRAME, _BODY_FRAME, _FRAME_END = 1, 3, b"\xce"
_BASIC_CLASS, _PUBLISH_METHOD = 60, 40
# The flags of content-type, content-encoding, delivery-mode and message-id, and the values of all but the last.
_PROPERTIES = b"\xd0\x80" + b"\x10application/json" + b"\x05utf-8" + bytes([_PERSISTENT])


class BlockedError(OutageError):
    """The broker has stopped reading, and will say on this connection when it reads again."""


class ChannelClosedError(RefusedError):
    """The broker closed the channel, and does not say over which message."""


class ExchangeMissingError(ChannelClosedError):
    """The exchange was deleted after the channel had declared it."""


class AmqpLink:
    """Pipelines a batch in one write, and then collects its confirms."""

    def __init__(self, url: str, settings: Settings, timeout: float) -> None:
        self._settings = settings
        self._timeout = timeout
        self._blocked = False
        self._channel: Any = None
        self._last_tag = 0
        self._unconfirmed: dict[int, Message] = {}
        self._returned: set[str] = set()
        self._settle: Settle = lambda message, refusal: None
        self.connection = connections.connect(
            url,
            settings,
            timeout,
            on_blocked=lambda reason: setattr(self, "_blocked", True),
            on_unblocked=lambda: setattr(self, "_blocked", False),
        )
        # Kept apart from kombu's wrapper, whose methods reconnect unasked.
        self._amqp = self.connection.connection

    def send(self, messages: Sequence[Message], settle: Settle) -> None:
        self.tick()
        self._raise_if_blocked()
        if self._channel is None:
            self._open_channel()
        self._settle = settle
        self._unconfirmed = dict(enumerate(messages, self._last_tag + 1))
        self._last_tag += len(messages)
        try:
            self._amqp.transport.write(b"".join(map(self._frames, messages)))
            self._amqp.bytes_sent += 1
            self._await_confirms()
        except ChannelError as error:
            # py-amqp reopens the channel by itself, but not in confirm mode.
            channel, self._channel = self._channel, None
            channel.close()
            closed = ExchangeMissingError if isinstance(error, NotFound) else ChannelClosedError
            raise closed(f"The broker closed the channel: {error}") from None
        finally:
            self._unconfirmed = {}
            self._returned.clear()

    def tick(self) -> None:
        """Read what the broker has sent meanwhile, and keep the heartbeat."""
        connections.read_arrived(self._amqp)
        self._amqp.heartbeat_tick()

    def _open_channel(self) -> None:
        channel = self._amqp.channel()
        connections.declare_exchange(channel, self._settings)
        channel.confirm_select()
        channel.events["basic_ack"].add(lambda tag, multiple: self._on_confirm(tag, multiple, nacked=False))
        channel.events["basic_nack"].add(lambda tag, multiple: self._on_confirm(tag, multiple, nacked=True))
        channel.events["basic_return"].add(lambda error, exchange, key, sent: self._returned.add(sent.message_id))
        self._channel, self._last_tag = channel, 0

    def _await_confirms(self) -> None:
        deadline, waiting = time.monotonic() + self._timeout, len(self._unconfirmed)
        while self._unconfirmed:
            self._raise_if_blocked()
            if len(self._unconfirmed) < waiting:
                deadline, waiting = time.monotonic() + self._timeout, len(self._unconfirmed)
            if (left := deadline - time.monotonic()) <= 0:
                raise TimeoutError(f"no confirm in {self._timeout:g} s")
            with contextlib.suppress(TimeoutError):
                self._amqp.blocking_read(left)

    def _raise_if_blocked(self) -> None:
        if self._blocked:
            raise BlockedError("The broker blocks publishers: it is short of memory or disk space.")

    def _on_confirm(self, tag: int, multiple: bool, *, nacked: bool) -> None:
        for settled in [open_tag for open_tag in self._unconfirmed if open_tag <= tag] if multiple else [tag]:
            if (message := self._unconfirmed.pop(settled, None)) is None:
                continue  # Of a batch that was given up while the broker was blocked.
            if nacked:
                self._settle(message, RefusedError("The broker nacked the event: a queue is full, or has failed."))
            elif message.id in self._returned:
                self._settle(message, RefusedError("The broker returned the event: no queue takes it (NO_ROUTE)."))
            else:
                self._settle(message, None)

    def _frames(self, message: Message) -> bytes:
        """The frames of basic.publish. py-amqp would read and write the socket once for each message."""
        channel, body = self._channel.channel_id, message.body
        if message.queue:
            method = _publish_frame(channel, "", message.queue, True)
        else:
            method = _publish_frame(channel, self._settings.exchange, message.routing_key, self._settings.mandatory)
        header = struct.pack(">HHQ", _BASIC_CLASS, 0, len(body)) + _PROPERTIES + _short_string(message.id)
        frames = [method, _frame(connections.HEADER_FRAME, channel, header)]
        step = self._amqp.frame_max - connections.FRAME_OVERHEAD
        frames += [_frame(_BODY_FRAME, channel, body[start : start + step]) for start in range(0, len(body), step)]
        return b"".join(frames)


@lru_cache(maxsize=2048)
def _publish_frame(channel: int, exchange: str, routing_key: str, mandatory: bool) -> bytes:
    method = struct.pack(">HHH", _BASIC_CLASS, _PUBLISH_METHOD, 0)
    arguments = _short_string(exchange) + _short_string(routing_key) + bytes([mandatory])
    return _frame(_METHOD_FRAME, channel, method + arguments)


def _frame(kind: int, channel: int, payload: bytes) -> bytes:
    return struct.pack(">BHI", kind, channel, len(payload)) + payload + _FRAME_END


def _short_string(text: str) -> bytes:
    encoded = text.encode()
    return bytes([len(encoded)]) + encoded


class VirtualLink:
    """Memory, filesystem, Redis and kombu's other transports: a publish that returns counts as confirmed."""

    def __init__(self, url: str, settings: Settings, timeout: float) -> None:
        self._settings = settings
        self._on_disk = url.startswith("filesystem:")
        self.connection = connections.connect(url, settings, timeout)
        self._producer = kombu.Producer(self.connection.channel(), auto_declare=False)

    def send(self, messages: Sequence[Message], settle: Settle) -> None:
        # A transport that was cleared since would lose topic messages in silence.
        connections.declare_exchange(self._producer.channel, self._settings)
        for message in messages:
            self._producer.publish(
                message.body,
                exchange="" if message.queue else self._settings.exchange,
                routing_key=message.queue or message.routing_key,
                content_type="application/json",
                content_encoding="utf-8",
                delivery_mode=_PERSISTENT,
                message_id=message.id,
            )
            settle(message, None)
            if self._on_disk:
                time.sleep(0.001)  # Its files are ordered by the millisecond in their names.

    def tick(self) -> None:
        """These transports have no heartbeat."""


Link = AmqpLink | VirtualLink


def open_link(url: str, settings: Settings, timeout: float) -> Link:
    family = AmqpLink if connections.is_amqp(url) else VirtualLink
    return family(url, settings, timeout)
