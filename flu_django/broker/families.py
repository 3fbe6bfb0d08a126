"""The one place where a URL decides which family of brokers is spoken to."""

from collections.abc import Callable, Sequence
from urllib.parse import urlsplit

from django.views.decorators.debug import sensitive_variables

from flu_django.broker.amqp import AmqpBroker
from flu_django.broker.protocol import Broker, QueueLink
from flu_django.broker.virtual import VirtualBroker
from flu_django.conf import Settings
from flu_django.exceptions import OutageError

# Any other scheme is left to kombu's virtual transports.
_FAMILIES: dict[str, Callable[[str, Settings], Broker]] = dict.fromkeys(["amqp", "amqps", "pyamqp"], AmqpBroker)


@sensitive_variables()
def broker_at(url: str, settings: Settings) -> Broker:
    return _FAMILIES.get(urlsplit(url).scheme, VirtualBroker)(url, settings)


@sensitive_variables()
def open_queue(urls: Sequence[str], settings: Settings, name: str) -> QueueLink:
    """Connect to the first URL that answers. Raises OutageError."""
    outages = []
    for url in urls:
        try:
            return broker_at(url, settings).open_queue(name)
        except OutageError as outage:
            outages.append(str(outage))
    raise OutageError(" ".join(outages))
