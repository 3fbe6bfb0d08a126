"""What the rest of the package asks of a broker. Each family of brokers has a folder that provides it."""

import socket
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

from flu_django.events.message import HEADER_PREFIX, Message
from flu_django.exceptions import OutageError, RefusedError

# Called with a message and None for a confirm, or the refusal.
Settle = Callable[[Message, RefusedError | None], None]

# By queue, the topic patterns that bind it.
Routes = Mapping[str, Sequence[str]]
# Stands for the exchange among the names of queues.
EXCHANGE = ""
# Likewise for a mark that the broker deletes along with the exchange, where it can keep one. It tells of that loss
# even if somebody else has made the exchange again.
MARK = " "

# The name of each temporary queue starts so.
TAP_PREFIX = "flu.tap."
# AMQP has 16 bits for it.
MAX_PREFETCH = 2**16 - 1


class BlockedError(OutageError):
    """The broker has stopped reading, and will say on this connection when it reads again."""


class BatchRefusedError(RefusedError):
    """The broker broke off a batch, and does not say over which message."""


class ExchangeMissingError(BatchRefusedError):
    """The exchange was deleted after the link had declared it."""


@dataclass(frozen=True)
class Capabilities:
    # It says for each message that it has it safe. Otherwise a send that returns counts as a confirm.
    confirms: bool
    # It keeps a queue's arguments, and refuses a declaration with others.
    checks_queues: bool


class Delivery(NamedTuple):
    # What `ack` and `give_back` need.
    receipt: Any
    routing_key: str
    body: bytes
    redelivered: bool
    headers: dict[str, str]


def own_headers(headers: object) -> dict[str, str]:
    """Those of a message's headers that a `Delivery` has. A stranger's may hold anything."""
    pairs = headers.items() if isinstance(headers, dict) else ()
    return {name: text for name, text in pairs if str(name).startswith(HEADER_PREFIX) and isinstance(text, str)}


class Sighting(NamedTuple):
    routing_key: str
    body: bytes


class Link(Protocol):
    """An open connection. It belongs to one thread at a time."""

    def close(self) -> None:
        """Say goodbye to a broker that is believed to be listening."""

    def drop(self) -> None:
        """Let go without waiting for the broker."""


class PublishLink(Link, Protocol):
    """After any error but the three above, it is of no more use."""

    # Whether `declare` costs so little that it can come before every batch.
    declares_cheaply: bool

    def declare(self, routes: Routes | None) -> set[str]:
        """Make the exchange and, unless given None, its mark and these bound queues. Returns which were missing."""

    def send(self, messages: Sequence[Message], settle: Settle) -> None:
        """Send in order. The broker's word on them may be yet to come."""

    def await_settled(self) -> None:
        """Return once each message of the last `send` is settled."""

    def tick(self) -> None:
        """Keep an idle connection alive."""


class QueueLink(Link, Protocol):
    """For one durable queue. Use it inside `guarded`, and drop it after an OutageError."""

    name: str

    def guarded(self) -> AbstractContextManager[None]:
        """Turns the library's errors into OutageError."""

    def declare(self, patterns: Iterable[str]) -> set[str]:
        """Make the exchange and the queue, and bind it with these topic patterns. Returns which were missing."""

    def unbind(self, exchange: str, pattern: str) -> None: ...

    def exists(self) -> bool:
        """If not, the link is of no more use."""

    def depth(self) -> int:
        """How many messages no consumer has been given."""


class ConsumerLink(QueueLink, Protocol):
    """What the link of every broker but the database can do. The queue table is read with no link of its own."""

    consuming: bool
    # While it consumes: how many messages may be unacked before no more are delivered.
    window: int

    def has_emptied(self) -> bool:
        """While it consumes: whether it is certain that no message is ready, or held by this link or another."""

    def peek(self, prefetch: int) -> bytes | None:
        """The body of the first message, which stays first; None if it cannot be seen. Not while consuming.

        `prefetch` is what `consume` is given.
        """

    def consume(self, priority: int, prefetch: int, batch: int) -> None:
        """Start consuming, or go on, with `prefetch` messages taken ahead.

        A broker that cannot take messages back in order ignores that, and gives each handler thread one `batch`.
        """

    def cancel(self) -> None:
        """Stop consuming. What was delivered can still be acked."""

    def wake_on(self, wakeup: socket.socket) -> None:
        """Have `receive` return early while this socket is readable."""

    def receive(self, timeout: float) -> list[Delivery]: ...

    def ack(self, deliveries: Collection[Delivery]) -> None: ...

    def give_back(self, deliveries: Sequence[Delivery]) -> None: ...

    def start_over(self) -> None:
        """Stop consuming, and give back all that is not acked, in order."""


class Tap(Protocol):
    """A temporary queue, to watch messages without taking them from anybody."""

    queue: str

    def receive(self, timeout: float) -> Sighting | None:
        """The next message, or None if there is none in time. Raises OutageError."""


class Broker(Protocol):
    """The broker at one URL. Making it opens no connection."""

    capabilities: Capabilities
    # Its name in OpenTelemetry's conventions.
    system: str
    is_encrypted: bool

    def greet(self) -> str:
        """Log in, and return what the broker calls itself. Raises OutageError."""

    def bound_patterns(self) -> list[str] | None:
        """Every pattern that a queue is bound to the exchange with, or None if it cannot tell. Raises OutageError."""

    def open_publishing(self, timeout: float) -> PublishLink: ...

    def open_queue(self, name: str) -> QueueLink:
        """Raises OutageError."""

    def tap(self, pattern: str | None) -> AbstractContextManager[Tap]:
        """It receives what matches a topic pattern, and perhaps more. With no pattern, only what is sent to it."""
