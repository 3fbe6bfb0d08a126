"""The exchange, which here is a table of bindings that each publisher reads."""

from typing import Any

from flu_django.broker.protocol import Routes
from flu_django.conf import Settings


def declare_exchange(channel: Any, settings: Settings) -> None:
    channel.exchange_declare(settings.exchange, "topic", durable=settings.exchange_durable, auto_delete=False)


def declare_routes(channel: Any, settings: Settings, routes: Routes) -> set[str]:
    """Returns the queues that had no binding left, which is all the trace that an empty one leaves."""
    declare_exchange(channel, settings)  # A transport that was cleared since would lose topic messages in silence.
    bound = set(read_bindings(channel, settings)) if routes else set()
    for queue, patterns in routes.items():
        channel.queue_declare(queue, durable=True, auto_delete=False)
        for pattern in (pattern for pattern in patterns if (pattern, queue) not in bound):
            channel.state.binding_delete(queue, settings.exchange, pattern)  # kombu skips one that it remembers.
            channel.queue_bind(queue, settings.exchange, pattern)
    return {queue for queue, patterns in routes.items() if patterns} - {queue for _, queue in bound}


def read_bindings(channel: Any, settings: Settings) -> list[tuple[str, str]]:
    """Each pattern, with its queue."""
    declare_exchange(channel, settings)
    return [(pattern, queue) for pattern, _, queue in channel.get_table(settings.exchange)]
