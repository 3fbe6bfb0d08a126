"""RabbitMQ, through py-amqp."""

import socket
import ssl
from typing import Any
from urllib.parse import urlsplit

import kombu
from django.views.decorators.debug import sensitive_variables

from flu_django.broker.amqp.publishing import AmqpPublishLink
from flu_django.broker.amqp.queues import AmqpQueue
from flu_django.broker.amqp.taps import AmqpTap
from flu_django.broker.connections import KombuBroker
from flu_django.broker.protocol import Capabilities
from flu_django.conf import Settings

HEARTBEAT_SECONDS = 30


class AmqpBroker(KombuBroker):
    capabilities = Capabilities(confirms=True, checks_queues=True)
    system = "rabbitmq"

    def __init__(self, url: str, settings: Settings) -> None:
        super().__init__(url, settings)
        self.is_encrypted = urlsplit(url).scheme == "amqps" or bool(settings.broker_options.get("ssl"))

    def greet(self) -> str:
        with self.connected() as connection:
            server = connection.connection.server_properties
            return f"{server.get('product', 'AMQP')} {server.get('version', '')}".strip()

    def bound_patterns(self) -> list[str] | None:
        return None  # AMQP has no method that lists bindings.

    def open_publishing(self, timeout: float) -> AmqpPublishLink:
        return AmqpPublishLink(self, timeout)

    def open_queue(self, name: str) -> AmqpQueue:
        return AmqpQueue(self, name)

    def tap(self, pattern: str | None) -> AmqpTap:
        return AmqpTap(self, pattern)

    @sensitive_variables()
    def _prepare(self, options: dict[str, Any], timeout: float) -> kombu.Connection:
        name = {"client_properties": {"connection_name": f"{self.settings.application_name} (flu_django)"}}
        options["transport_options"] = _timeouts(timeout) | name | options["transport_options"]
        options.setdefault("heartbeat", HEARTBEAT_SECONDS)
        if self.is_encrypted:
            options["ssl"] = _verifying(options.get("ssl"), urlsplit(self.url).hostname)
        return kombu.Connection(self.url, **options)


def _timeouts(timeout: float) -> dict[str, Any]:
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
