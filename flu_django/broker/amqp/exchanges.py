"""Makes sure that the exchange is there, whoever made it and whatever this user may do."""

import contextlib
import re
from collections.abc import Iterator
from typing import Any

from amqp.exceptions import AccessRefused, ChannelError, NotFound, PreconditionFailed

from flu_django.conf import Settings

# RabbitMQ names the first difference, and compares the type, durable, auto_delete and internal before any other.
_HARMLESS_DIFFERENCE = re.compile(r"inequivalent arg '(?!(type|durable|internal)')")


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
