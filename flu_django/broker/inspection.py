"""Questions to a broker that change nothing."""

from flu_django.broker import connections
from flu_django.conf import Settings


def greet(url: str, settings: Settings) -> str:
    """Log in, and return what the broker calls itself. Raises OutageError."""
    with connections.as_outage(url, settings):
        connection = connections.connect(url, settings, settings.timeout)
        try:
            if not connections.is_amqp(url):
                connection.channel().close()  # These transports connect no sooner.
                return str(connection.transport.driver_name)
            server = connection.connection.server_properties
            return f"{server.get('product', 'AMQP')} {server.get('version', '')}".strip()
        finally:
            connections.close(connection)


def bound_patterns(url: str, settings: Settings) -> list[str] | None:
    """Every pattern that a queue is bound to the exchange with. None on AMQP, which cannot list them."""
    if connections.is_amqp(url):
        return None
    with connections.as_outage(url, settings):
        connection = connections.connect(url, settings, settings.timeout)
        try:
            connections.declare_exchange(channel := connection.channel(), settings)
            return [pattern for pattern, _, _ in channel.get_table(settings.exchange)]
        finally:
            connections.close(connection)
