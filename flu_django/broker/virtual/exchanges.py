"""The exchange, which here is a table of bindings that each publisher reads."""

from typing import Any

from flu_django.conf import Settings


def declare_exchange(channel: Any, settings: Settings) -> None:
    channel.exchange_declare(settings.exchange, "topic", durable=settings.exchange_durable, auto_delete=False)


def read_bindings(channel: Any, settings: Settings) -> list[tuple[str, str]]:
    """Each pattern, with its queue."""
    declare_exchange(channel, settings)
    return [(pattern, queue) for pattern, _, queue in channel.get_table(settings.exchange)]
