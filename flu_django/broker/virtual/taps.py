"""A temporary queue, which these transports do not remove by themselves."""

import contextlib

from flu_django.broker.taps import KombuTap
from flu_django.broker.virtual.routes import declare_exchange


class VirtualTap(KombuTap):
    def __exit__(self, kind: object, error: object, traceback: object) -> None:
        with contextlib.suppress(Exception):
            self._channel.queue_delete(self.queue)
        super().__exit__(kind, error, traceback)

    def _subscribe(self) -> None:
        channel = self._channel
        channel.queue_declare(self.queue, exclusive=True, auto_delete=False)
        if self._pattern is not None:
            declare_exchange(channel, self._settings)
            channel.queue_bind(self.queue, self._settings.exchange, "#")  # kombu's own patterns match differently.
        channel.basic_consume(self.queue, no_ack=True, callback=self._arrived.append, consumer_tag=self.queue)
