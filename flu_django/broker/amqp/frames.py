"""Reads and writes AMQP's frames where py-amqp would be slow, or would hang."""

import struct
from functools import lru_cache
from typing import Any

from amqp.serialization import dumps

from flu_django.conf import Settings
from flu_django.events.message import Message

# A frame's type, channel and size come before its payload, and an end mark after it.
_FRAME_START, _FRAME_OVERHEAD = struct.Struct(">BHI"), 8
METHOD_FRAME, HEADER_FRAME, BODY_FRAME, _FRAME_END = 1, 2, 3, b"\xce"
_BASIC_CLASS, _PUBLISH_METHOD = 60, 40
# Which properties follow: content-type, content-encoding, delivery-mode and message-id; and headers.
_USUAL_FLAGS, _HEADERS_FLAG = 0xD080, 0x2000
_CONTENT, _PERSISTENT = b"\x10application/json" + b"\x05utf-8", b"\x02"
_READ_BYTES = 16 * 1024


def publish_frames(message: Message, channel: int, frame_max: int, settings: Settings) -> bytes:
    """The frames of basic.publish. py-amqp would read and write the socket once for each message."""
    body = message.body
    if message.queue:
        method = _publish_frame(channel, "", message.queue, True)
    else:
        method = _publish_frame(channel, settings.exchange, message.routing_key, settings.mandatory)
    table = dumps("F", [message.headers]) if message.headers else b""
    flags = _USUAL_FLAGS | _HEADERS_FLAG if table else _USUAL_FLAGS
    header = struct.pack(">HHQH", _BASIC_CLASS, 0, len(body), flags)
    properties = _CONTENT + table + _PERSISTENT + _short_string(message.id)
    frames = [method, _frame(HEADER_FRAME, channel, header + properties)]
    step = frame_max - _FRAME_OVERHEAD
    frames += [_frame(BODY_FRAME, channel, body[start : start + step]) for start in range(0, len(body), step)]
    return b"".join(frames)


@lru_cache(maxsize=2048)
def _publish_frame(channel: int, exchange: str, routing_key: str, mandatory: bool) -> bytes:
    method = struct.pack(">HHH", _BASIC_CLASS, _PUBLISH_METHOD, 0)
    arguments = _short_string(exchange) + _short_string(routing_key) + bytes([mandatory])
    return _frame(METHOD_FRAME, channel, method + arguments)


def _frame(kind: int, channel: int, payload: bytes) -> bytes:
    return _FRAME_START.pack(kind, channel, len(payload)) + payload + _FRAME_END


def _short_string(text: str) -> bytes:
    encoded = text.encode()
    return bytes([len(encoded)]) + encoded


def read_arrived(amqp: Any) -> None:
    """Handle every frame that has arrived whole, and wait for none.

    Asked not to wait, py-amqp spins for ever on half a frame. It also calls recv() three times for each. So its
    buffer is filled, and cut into frames, here.
    """
    transport = amqp.transport
    while True:
        while frame := _take_frame(transport):
            amqp.on_inbound_frame(frame)
        try:
            with transport.having_timeout(0) as sock:
                chunk = sock.recv(max(_READ_BYTES, len(transport._read_buffer)))
        except TimeoutError:
            return
        if not chunk:
            raise ConnectionResetError("the broker closed the connection")
        transport._read_buffer += chunk


def _take_frame(transport: Any) -> tuple[int, int, bytes] | None:
    """Its type, channel and payload. The buffer is cut at once, since handling a frame may read from it too."""
    if len(buffer := transport._read_buffer) < _FRAME_OVERHEAD:
        return None
    kind, channel, size = _FRAME_START.unpack_from(buffer)
    if len(buffer) < (end := size + _FRAME_OVERHEAD):
        return None
    if buffer[end - 1 : end] != _FRAME_END:
        raise ConnectionError("the broker sent a malformed frame")
    transport._read_buffer = buffer[end:]
    return kind, channel, buffer[_FRAME_START.size : end - 1]
