"""Memory, filesystem and Redis, for which kombu plays the part of an exchange."""

from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

import kombu
from django.views.decorators.debug import sensitive_variables

from flu_django.broker.connections import KombuBroker
from flu_django.broker.protocol import Capabilities
from flu_django.broker.virtual.publishing import VirtualPublishLink
from flu_django.broker.virtual.queues import VirtualQueue
from flu_django.broker.virtual.redis import RedisQueue
from flu_django.broker.virtual.routes import read_bindings
from flu_django.broker.virtual.taps import VirtualTap
from flu_django.conf import Settings

_FILESYSTEM = "filesystem://"
_REDIS = ("redis", "rediss", "sentinel")


class VirtualBroker(KombuBroker):
    capabilities = Capabilities(confirms=False, checks_queues=False)

    def __init__(self, url: str, settings: Settings) -> None:
        super().__init__(url, settings)
        self.system = urlsplit(url).scheme
        self.is_encrypted = self.system == "rediss" or bool(settings.broker_options.get("ssl"))

    def greet(self) -> str:
        with self.connected() as connection:
            connection.channel().close()  # These transports connect no sooner.
            return str(connection.transport.driver_name)

    def bound_patterns(self) -> list[str] | None:
        with self.connected() as connection:
            return [pattern for pattern, _ in read_bindings(connection.channel(), self.settings)]

    def open_publishing(self, timeout: float) -> VirtualPublishLink:
        return VirtualPublishLink(self, timeout)

    def open_queue(self, name: str) -> VirtualQueue:
        return (RedisQueue if self.system in _REDIS else VirtualQueue)(self, name)

    def tap(self, pattern: str | None) -> VirtualTap:
        return VirtualTap(self, pattern)

    @sensitive_variables()
    def _prepare(self, options: dict[str, Any], timeout: float) -> kombu.Connection:
        url, own = self.url, dict[str, Any]()
        if url.startswith(_FILESYSTEM):
            url, own = "", _folders(Path(url.removeprefix(_FILESYSTEM)))  # A URL's scheme would choose the transport.
            options["transport"] = f"{__name__}.filesystem:Transport"
        if self.system in ("memory", "filesystem"):
            own["polling_interval"] = 0.01
        elif self.system in _REDIS:
            own = {"socket_timeout": timeout, "socket_connect_timeout": timeout}
            # A sentinel is asked with the same timeouts only while it has no options of its own.
            if (for_sentinels := options["transport_options"].get("sentinel_kwargs")) is not None:
                options["transport_options"]["sentinel_kwargs"] = own | for_sentinels
            # Where earlier releases kept what a consumer held, apart from Celery's tasks.
            own |= {f"{name}_key": f"flu_{name}" for name in ("unacked", "unacked_index", "unacked_mutex")}
            if self.system == "rediss" and "ssl_" not in urlsplit(url).query:
                options["ssl"] = {"ssl_cert_reqs": "required", "ssl_check_hostname": True, **options.get("ssl", {})}
        options["transport_options"] = own | options["transport_options"]
        return kombu.Connection(url, **options)


def _folders(root: Path) -> dict[str, str]:
    messages, control = root / "messages", root / "control"
    for folder in (messages, control):
        folder.mkdir(parents=True, exist_ok=True)
    return {"data_folder_in": str(messages), "data_folder_out": str(messages), "control_folder": str(control)}
