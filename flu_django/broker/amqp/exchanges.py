"""Makes sure that the exchange is there."""

from typing import Any

from flu_django.conf import Settings


def declare_exchange(amqp: Any, settings: Settings) -> None:
    """On a channel of its own, because an error closes the channel that it happens on."""
    with amqp.channel() as channel:
        channel.exchange_declare(settings.exchange, "topic", durable=settings.exchange_durable, auto_delete=False)
