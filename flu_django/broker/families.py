"""The one place where a URL decides which family of brokers is spoken to."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import TypeVar
from urllib.parse import urlsplit

from django.views.decorators.debug import sensitive_variables

from flu_django.broker.amqp import AmqpBroker
from flu_django.broker.protocol import Broker, QueueLink, Tap
from flu_django.broker.virtual import VirtualBroker
from flu_django.conf import Settings
from flu_django.exceptions import OutageError

Opened = TypeVar("Opened")


@sensitive_variables()
def broker_at(url: str, settings: Settings) -> Broker:
    """The other schemes that the settings accept are kombu's virtual transports."""
    if (scheme := urlsplit(url).scheme) == "database":
        from flu_django.broker.database import DatabaseBroker  # It needs the models, and this is imported as apps load.

        return DatabaseBroker(url, settings)
    return (AmqpBroker if scheme in ("amqp", "amqps", "pyamqp") else VirtualBroker)(url, settings)


@sensitive_variables()
def open_queue(urls: Sequence[str], settings: Settings, name: str) -> QueueLink:
    """Connect to the first URL that answers. Raises OutageError."""
    return _at_first(urls, settings, lambda broker: broker.open_queue(name))


@contextmanager
def open_tap(settings: Settings) -> Iterator[Tap]:
    """Likewise, for a temporary queue that gets only what is sent to it."""
    with ExitStack() as stack:
        yield _at_first(settings.broker_urls, settings, lambda broker: stack.enter_context(broker.tap(None)))


@sensitive_variables()
def _at_first(urls: Sequence[str], settings: Settings, connect: Callable[[Broker], Opened]) -> Opened:
    outages = []
    for url in urls:
        try:
            return connect(broker_at(url, settings))
        except OutageError as outage:
            outages.append(str(outage))
    raise OutageError(" ".join(outages))
