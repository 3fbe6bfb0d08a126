"""Makes sure that the exchange and the queues are there, whoever made them and whatever this user may do."""

import contextlib
import hashlib
import re
from collections.abc import Iterable, Iterator
from typing import Any

from amqp.exceptions import AccessRefused, ChannelError, NotFound, PreconditionFailed

from flu_django.advice import command
from flu_django.broker.protocol import EXCHANGE, MARK, Routes
from flu_django.conf import QueueOptions, Settings

# RabbitMQ names the first difference, and compares the type, durable, auto_delete and internal before any other.
_HARMLESS_DIFFERENCE = re.compile(r"inequivalent arg '(?!(type|durable|internal)')")
# RabbitMQ 4 drops a message after 20 deliveries unless told otherwise. Without any limit, RabbitMQ 3 puts a message
# that is given back at the end of a quorum queue. Only 4 takes -1.
_DELIVERY_LIMIT = 2**31 - 1


def _done_with(amqp: Any) -> set[tuple[str, str]]:
    """What this connection need not try again. Each refusal is an error in the broker's log."""
    return vars(amqp).setdefault("flu_done_with", set())  # type: ignore[no-any-return]


def find_missing(amqp: Any, settings: Settings, queues: Iterable[str]) -> set[str]:
    """Those among the queues that the broker says do not exist, and EXCHANGE if that does not."""
    missing = {name for name in queues if _is_missing(amqp, "queue", name)}
    return missing | {EXCHANGE} if _is_missing(amqp, "exchange", settings.exchange) else missing


def _is_missing(amqp: Any, kind: str, name: str) -> bool:
    try:
        with _own_channel(amqp) as channel:
            if kind == "queue":
                channel.queue_declare(name, passive=True, auto_delete=False)
            else:
                channel.exchange_declare(name, "topic", passive=True)
    except (NotFound, AccessRefused) as error:
        return f"NOT_FOUND - no {kind} " in str(error)  # A queue whose node is down is not found either.
    return False


def declare_for_publishing(amqp: Any, settings: Settings, routes: Routes | None) -> set[str]:
    """A queue that exists keeps its arguments. If this user may not bind it, that is left to its consumer."""
    missing = set() if routes is None else find_missing(amqp, settings, routes)
    keep_exchange(amqp, settings, is_missing=routes is None or EXCHANGE in missing)
    if routes is None:
        return missing
    for name, patterns in routes.items():
        if name not in missing and ("queue", name) in _done_with(amqp):
            continue
        try:
            with _own_channel(amqp) as channel:
                if name in missing:
                    declare_queue(channel, name, settings.queue(name))
                for pattern in patterns:
                    channel.queue_bind(name, settings.exchange, pattern)
        except AccessRefused:
            _done_with(amqp).add(("queue", name))
            if name in missing:
                raise PermissionError(
                    f"ACCESS_REFUSED - this project's queue {name!r} does not exist, and this user may not make it. "
                    f"Run {command('declare')} as one who may"
                ) from None
    return missing | declare_mark(amqp, settings)


def declare_mark(amqp: Any, settings: Settings) -> set[str]:
    """An auto-delete exchange that is bound to ours, and gets no messages. Returns MARK if it had to be made."""
    name = "flu.mark." + hashlib.sha256(f"{settings.application_name} {settings.exchange}".encode()).hexdigest()[:16]
    if ("exchange", name) in _done_with(amqp) or not _is_missing(amqp, "exchange", name):
        return set()
    try:
        with _own_channel(amqp) as channel:
            channel.exchange_declare(name, "fanout", durable=settings.exchange_durable, auto_delete=True)
            channel.exchange_bind(destination=settings.exchange, source=name)
    except AccessRefused:
        _done_with(amqp).add(("exchange", name))
        with contextlib.suppress(AccessRefused), _own_channel(amqp) as channel:
            channel.exchange_delete(name)  # Unbound, it would outlive the exchange.
        return set()
    return {MARK}


def declare_queue(channel: Any, name: str, options: QueueOptions) -> None:
    arguments: dict[str, Any] = {"x-queue-type": options.type}
    if options.type == "quorum":
        arguments["x-delivery-limit"] = _DELIVERY_LIMIT
    if options.ordered:
        # A frozen worker loses its lease but keeps its prefetched events, which its successor must not pass.
        arguments["x-single-active-consumer"] = True
    channel.queue_declare(name, durable=True, auto_delete=False, arguments=arguments)


def keep_exchange(amqp: Any, settings: Settings, *, is_missing: bool) -> None:
    if is_missing or ("exchange", settings.exchange) not in _done_with(amqp):
        declare_exchange(amqp, settings)
        _done_with(amqp).add(("exchange", settings.exchange))


def declare_exchange(amqp: Any, settings: Settings) -> None:
    """Declaring comes first, because a passive declaration would accept a type that drops every event."""
    try:
        with _own_channel(amqp) as channel:
            channel.exchange_declare(settings.exchange, "topic", durable=settings.exchange_durable, auto_delete=False)
    except PreconditionFailed as difference:
        if not _HARMLESS_DIFFERENCE.search(str(difference)):
            raise
    except AccessRefused:
        try:
            with _own_channel(amqp) as channel:
                channel.exchange_declare(settings.exchange, "topic", passive=True)
        except NotFound:
            raise PermissionError(
                f"ACCESS_REFUSED - exchange {settings.exchange!r} does not exist, and this user may not make it"
            ) from None


@contextlib.contextmanager
def _own_channel(amqp: Any) -> Iterator[Any]:
    """An error ends a channel's confirms and prefetch. It is not closed after a timeout, which would wait again."""
    channel = amqp.channel()
    try:
        yield channel
    except ChannelError:
        channel.close()
        raise
    channel.close()
