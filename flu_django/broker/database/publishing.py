"""Publishing is a row for each queue that wants the event, and the commit is the confirm."""

from collections.abc import Sequence
from functools import cache

from flu_django.broker.database import rows
from flu_django.broker.database.links import DatabaseLink
from flu_django.broker.database.routes import Bindings, queues_for, read_bindings, remove_unread_taps
from flu_django.broker.protocol import Routes, Settle
from flu_django.events.message import Message
from flu_django.exceptions import RefusedError


class DatabasePublishLink(DatabaseLink):
    declares_cheaply = False
    # This project's queues get their events even if the table of bindings has just been emptied.
    _own_bindings: Bindings = frozenset()

    def declare(self, routes: Routes | None) -> set[str]:
        if routes is not None:
            self._own_bindings = frozenset((queue, each) for queue, patterns in routes.items() for each in patterns)
        return set()

    def send(self, messages: Sequence[Message], settle: Settle) -> None:
        bindings = read_bindings(self._settings) | self._own_bindings
        existing = {queue for queue, _ in bindings}
        route = cache(lambda routing_key: queues_for(routing_key, bindings))
        targets = {each: [*existing & {each.queue}] if each.queue else route(each.routing_key) for each in messages}
        rows.insert(targets)
        for message, queues in targets.items():
            is_refused = not queues and (message.queue or self._settings.mandatory)
            settle(message, RefusedError("No queue takes the event (NO_ROUTE).") if is_refused else None)
        remove_unread_taps(existing)  # One may have ended since the bindings were read.

    def await_settled(self) -> None:
        """Each was settled as it was sent."""

    def tick(self) -> None:
        """There is no connection to keep alive."""
