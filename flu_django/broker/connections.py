"""Opens connections that cannot hang, retry unasked, or show their password."""

import contextlib
import copy
import socket
import ssl
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, TypeVar
from urllib.parse import unquote, urlsplit

import kombu
from django.views.decorators.debug import sensitive_variables

from flu_django.conf import Settings
from flu_django.exceptions import FluError, OutageError

Result = TypeVar("Result")

HEARTBEAT_SECONDS = 30
# A frame's type, channel and size come before its payload, and an end mark after it.
FRAME_OVERHEAD = 8
HEADER_FRAME = 2
_READ_BYTES = 16 * 1024
_FILESYSTEM = "filesystem://"


@sensitive_variables()
def connect(url: str, settings: Settings, timeout: float, **transport_options: Any) -> kombu.Connection:
    """Try once to connect to one URL. `timeout` bounds every read and write."""
    options = {name: copy.copy(value) for name, value in settings.broker_options.items()}  # kombu writes into them.
    given_transport_options = options.pop("transport_options", {})
    given_transport_options.pop("confirm_publish", None)  # It would wait per message; confirms are pipelined instead.
    parts = urlsplit(url)
    if url.startswith(_FILESYSTEM):
        transport_options |= _folders(Path(url.removeprefix(_FILESYSTEM)))
        url = _FILESYSTEM
    if parts.scheme in ("memory", "filesystem"):
        transport_options["polling_interval"] = 0.01
    elif parts.scheme.startswith("redis"):
        transport_options |= {"socket_timeout": timeout, "socket_connect_timeout": timeout}
        # Apart from Celery's, whose tasks must not be restored after our visibility timeout.
        transport_options |= {f"{name}_key": f"flu_{name}" for name in ("unacked", "unacked_index", "unacked_mutex")}
        if parts.scheme == "rediss" and "ssl_" not in parts.query:
            options["ssl"] = {"ssl_cert_reqs": "required", "ssl_check_hostname": True, **options.get("ssl", {})}
    else:
        options.setdefault("heartbeat", HEARTBEAT_SECONDS)
        transport_options |= _amqp_timeouts(timeout)
        transport_options["client_properties"] = {"connection_name": f"{settings.application_name} (flu_django)"}
        if parts.scheme == "amqps" or options.get("ssl"):
            options["ssl"] = _verifying(options.get("ssl"), parts.hostname)
    options.setdefault("connect_timeout", timeout)
    connection = kombu.Connection(url, transport_options=transport_options | given_transport_options, **options)
    try:
        connection.ensure_connection(max_retries=0, reraise_as_library_errors=False)
    except BaseException:
        drop(connection)
        raise
    return connection


def _folders(root: Path) -> dict[str, str]:
    messages, control = root / "messages", root / "control"
    for folder in (messages, control):
        folder.mkdir(parents=True, exist_ok=True)
    return {"data_folder_in": str(messages), "data_folder_out": str(messages), "control_folder": str(control)}


def _amqp_timeouts(timeout: float) -> dict[str, Any]:
    options: dict[str, Any] = {"read_timeout": timeout, "write_timeout": timeout}
    if hasattr(socket, "TCP_USER_TIMEOUT"):
        # py-amqp's own value, one second, fails a large write to a broker that is merely slow.
        options["socket_settings"] = {socket.TCP_USER_TIMEOUT: max(1000, int(timeout * 1000))}
    return options


def _verifying(given: object, host: str | None) -> dict[str, Any]:
    """py-amqp checks the host name only when it is told the name, and the chain only when it is told to."""
    options = {"cert_reqs": ssl.CERT_REQUIRED, **(given if isinstance(given, dict) else {})}
    if options["cert_reqs"] == ssl.CERT_NONE:
        return options
    return options | {"server_hostname": options.get("server_hostname") or host}


def is_amqp(url: str) -> bool:
    """False for kombu's virtual transports, which have no confirms, returns or heartbeats."""
    return url.lower().startswith(("amqp", "pyamqp"))


@sensitive_variables()
def first_answering(urls: Sequence[str], attempt: Callable[[str], Result]) -> Result:
    outages = []
    for url in urls:
        try:
            return attempt(url)
        except OutageError as outage:
            outages.append(str(outage))
    raise OutageError(" ".join(outages))


@contextlib.contextmanager
def as_outage(url: str, settings: Settings) -> Iterator[None]:
    """Whatever the library calls an error, the connection is of no more use."""
    try:
        yield
    except FluError:
        raise
    except Exception as error:
        raise OutageError(f"Cannot use {display_url(url)} ({describe(error, settings)}).") from None


def read_arrived(amqp: Any) -> None:
    """Handle every frame that has arrived whole, and wait for none.

    Asked not to wait, py-amqp spins for ever on half a frame. It also calls recv() three times for each. So its
    buffer is filled here, and it is asked only for what that holds.
    """
    transport = amqp.transport
    while True:
        while _holds_a_frame(transport._read_buffer):
            amqp.on_inbound_frame(transport.read_frame())
        try:
            with transport.having_timeout(0) as sock:
                chunk = sock.recv(max(_READ_BYTES, len(transport._read_buffer)))
        except TimeoutError:
            return
        if not chunk:
            raise ConnectionResetError("the broker closed the connection")
        transport._read_buffer += chunk


def ignore_properties(amqp: Any) -> None:
    """A reader needs none, and one that py-amqp cannot parse would end each connection that it is delivered on."""
    handle = amqp.on_inbound_frame

    def handle_bare(frame: tuple[int, int, bytes]) -> Any:
        kind, channel, payload = frame
        # A header frame holds the class, a weight and the body's size, and then flags for its properties.
        return handle((kind, channel, payload[:12] + b"\0\0") if kind == HEADER_FRAME else frame)

    amqp.on_inbound_frame = handle_bare


def _holds_a_frame(buffer: bytes) -> bool:
    return len(buffer) >= FRAME_OVERHEAD + int.from_bytes(buffer[3:7])


def body_of(message: Any) -> bytes:
    return message.body.encode() if isinstance(message.body, str) else bytes(message.body)


def declare_exchange(channel: Any, settings: Settings) -> None:
    channel.exchange_declare(settings.exchange, "topic", durable=settings.exchange_durable, auto_delete=False)


def close(connection: kombu.Connection) -> None:
    """Say goodbye to a broker that is believed to be listening."""
    with contextlib.suppress(Exception):
        connection.release()
    drop(connection)


def drop(connection: kombu.Connection) -> None:
    """Let go of a connection without waiting for the broker."""
    with contextlib.suppress(Exception):
        connection.collect()


def display_url(url: str) -> str:
    parts = urlsplit(url)
    if parts.password is None:
        return url.partition("?")[0]
    return f"{parts.scheme}://{parts.username}:**@{parts.netloc.rpartition('@')[2]}{parts.path}"


@sensitive_variables()
def describe(error: BaseException, settings: Settings) -> str:
    """An error of the broker's library, in words that are safe to store and show."""
    text = f"{type(error).__name__}: {error}"
    passwords = [urlsplit(url).password for url in settings.broker_urls] + [settings.broker_options.get("password")]
    for password in filter(None, passwords):
        text = text.replace(password, "**").replace(unquote(password), "**")
    return text
