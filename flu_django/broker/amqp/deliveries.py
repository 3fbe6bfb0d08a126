"""Reads delivered messages from their frames.

py-amqp raises over a routing key that is not UTF-8 and over a property that it cannot parse. Such a message would end
each connection that it is delivered on. Of the properties, only the package's own headers are needed.
"""

import contextlib
import struct
from collections.abc import Callable
from typing import Any

from amqp import spec
from amqp.serialization import decode_properties_basic

from flu_django.broker.amqp.frames import BODY_FRAME, HEADER_FRAME, METHOD_FRAME
from flu_django.broker.protocol import Delivery, own_headers
from flu_django.events.message import HEADER_PREFIX

_DELIVER = struct.pack(">HH", *spec.Basic.Deliver)
_OWN_HEADER = HEADER_PREFIX.encode()
# A header frame holds the class, a weight and the body's size, and then the properties.
_SIZE_AT, _PROPERTIES_AT = 4, 12


class DeliveryReader:
    """Takes the deliveries out of a connection's frames, and leaves the rest to py-amqp. One channel may consume."""

    def __init__(self, amqp: Any, receive: Callable[[Delivery], object]) -> None:
        self._amqp = amqp
        self._receive = receive
        self._handle_other, amqp.on_inbound_frame = amqp.on_inbound_frame, self._handle
        # The message that is being read: its method's arguments, its headers, and its body so far.
        self._arguments = b""
        self._headers: dict[str, str] = {}
        self._pieces: list[bytes] = []
        self._missing = 0

    def _handle(self, frame: tuple[int, int, bytes]) -> Any:
        """Says whether the frame completes something, as py-amqp's own handler does."""
        kind, _, payload = frame
        if kind == METHOD_FRAME and payload.startswith(_DELIVER):
            self._arguments = payload
            return False
        if kind == HEADER_FRAME and self._arguments:
            self._missing, self._headers = int.from_bytes(payload[_SIZE_AT:_PROPERTIES_AT]), _read_headers(payload)
        elif kind == BODY_FRAME and self._arguments:
            self._pieces.append(payload)
            self._missing -= len(payload)
        else:
            return self._handle_other(frame)
        self._amqp.bytes_recv += 1  # It counts as a heartbeat.
        if self._missing:
            return False
        tag, redelivered, routing_key = _read_arguments(self._arguments)
        self._receive(Delivery(tag, routing_key, b"".join(self._pieces), redelivered, self._headers))
        self._arguments, self._pieces = b"", []
        return True


def _read_arguments(payload: bytes) -> tuple[int, bool, str]:
    """They are the consumer's tag, the delivery's tag, a flag, the exchange and the routing key."""
    tag_at = len(_DELIVER) + 1 + payload[len(_DELIVER)]
    tag, flags, exchange_length = struct.unpack_from(">QBB", payload, tag_at)
    routing_key = payload[tag_at + 10 + exchange_length + 1 :]
    return tag, bool(flags & 1), routing_key.decode(errors="replace")


def _read_headers(payload: bytes) -> dict[str, str]:
    if _OWN_HEADER in payload:
        with contextlib.suppress(Exception):  # Then the package did not send it.
            return own_headers(decode_properties_basic(payload, _PROPERTIES_AT)[0].get("application_headers"))
    return {}
