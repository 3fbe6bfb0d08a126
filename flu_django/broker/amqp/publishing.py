"""Publishing with confirms."""

import contextlib
import math
import re
import time
from collections.abc import Sequence
from typing import Any

from amqp.exceptions import ChannelError, NotFound

from flu_django.broker.amqp import frames
from flu_django.broker.amqp.routes import declare_for_publishing
from flu_django.broker.connections import KombuBroker, KombuLink
from flu_django.broker.protocol import EXCHANGE, BatchRefusedError, BlockedError, ExchangeMissingError, Routes, Settle
from flu_django.events.message import Message
from flu_django.exceptions import RefusedError

# The broker starts on the first events of a batch while the rest are being encoded.
_EVENTS_PER_WRITE = 100
# In RabbitMQ 3.10, a channel whose first event finds a quorum queue's leader dead nacks all until that node is back,
# whoever is elected. So a channel is replaced after a nack: before the retry, but not for each batch at a full queue.
_NACKED_CHANNEL_SECONDS = 0.25


class AmqpPublishLink(KombuLink):
    """Pipelines a batch in a few writes, and then collects its confirms."""

    declares_cheaply = False

    def __init__(self, broker: KombuBroker, timeout: float) -> None:
        self._settings = broker.settings
        self._timeout = timeout
        self._blocked = self._has_lost_exchange = False
        self._channel: Any = None
        self._channel_expires_at = math.inf
        self._last_tag = 0
        self._unconfirmed: dict[int, Message] = {}
        self._returned: set[str] = set()
        self._settle: Settle = lambda message, refusal: None
        self.connection = broker.connect(
            timeout,
            on_blocked=lambda reason: setattr(self, "_blocked", True),
            on_unblocked=lambda: setattr(self, "_blocked", False),
        )
        # Kept apart from kombu's wrapper, whose methods reconnect unasked.
        self._amqp = self.connection.connection

    def declare(self, routes: Routes | None) -> set[str]:
        self.tick()
        self._raise_if_blocked()  # It would not answer.
        missing = declare_for_publishing(self._amqp, self._settings, routes)
        has_lost_exchange, self._has_lost_exchange = self._has_lost_exchange, False
        return missing | {EXCHANGE} if has_lost_exchange else missing  # Somebody else may have made it again.

    def send(self, messages: Sequence[Message], settle: Settle) -> None:
        self.tick()
        self._raise_if_blocked()
        if time.monotonic() >= self._channel_expires_at:
            self._close_channel()
        if self._channel is None:
            self._open_channel()
        self._settle = settle
        self._unconfirmed = dict(enumerate(messages, self._last_tag + 1))
        self._last_tag += len(messages)
        channel_id, frame_max = self._channel.channel_id, self._amqp.frame_max
        for start in range(0, len(messages), _EVENTS_PER_WRITE):
            part = messages[start : start + _EVENTS_PER_WRITE]
            encoded = [frames.publish_frames(message, channel_id, frame_max, self._settings) for message in part]
            self._amqp.transport.write(b"".join(encoded))
        self._amqp.bytes_sent += 1

    def await_settled(self) -> None:
        try:
            self._await_confirms()
        except ChannelError as error:
            self._close_channel()  # py-amqp reopens it by itself, but not in confirm mode.
            if re.search(f"(access to|internal) exchange '{re.escape(self._settings.exchange)}'", str(error)):
                raise  # Nothing may be published there, so no event is to blame.
            self._has_lost_exchange |= isinstance(error, NotFound)
            closed = ExchangeMissingError if isinstance(error, NotFound) else BatchRefusedError
            raise closed(f"The broker closed the channel: {error}") from None
        finally:
            self._unconfirmed = {}
            self._returned.clear()

    def tick(self) -> None:
        """Read what the broker has sent meanwhile, and keep the heartbeat."""
        frames.read_arrived(self._amqp)
        self._amqp.heartbeat_tick()

    def _open_channel(self) -> None:
        channel = self._amqp.channel()
        channel.confirm_select()
        channel.events["basic_ack"].add(lambda tag, multiple: self._on_confirm(tag, multiple, nacked=False))
        channel.events["basic_nack"].add(lambda tag, multiple: self._on_confirm(tag, multiple, nacked=True))
        channel.events["basic_return"].add(lambda error, exchange, key, sent: self._returned.add(sent.message_id))
        self._channel, self._last_tag = channel, 0

    def _close_channel(self) -> None:
        channel, self._channel, self._channel_expires_at = self._channel, None, math.inf
        channel.close()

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
                self._channel_expires_at = min(self._channel_expires_at, time.monotonic() + _NACKED_CHANNEL_SECONDS)
                self._settle(message, RefusedError("The broker nacked the event: a queue is full, or has failed."))
            elif message.id in self._returned:
                self._settle(message, RefusedError("The broker returned the event: no queue takes it (NO_ROUTE)."))
            else:
                self._settle(message, None)
