"""Publishing is a row for each queue that wants the event, and the commit is the confirm."""

from collections.abc import Sequence
from functools import cache

from django.db import connections

from flu_django.broker.database import rows
from flu_django.broker.database.links import DatabaseLink
from flu_django.broker.database.routes import Bindings, queues_for, read_bindings, remove_unread_taps
from flu_django.broker.protocol import Routes, Settle
from flu_django.db import packets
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
        refusals = {message: self._refusal(message, queues) for message, queues in targets.items()}
        rows.insert({message: queues for message, queues in targets.items() if not refusals[message]})
        for message, refusal in refusals.items():
            settle(message, refusal)
        remove_unread_taps(existing)  # One may have ended since the bindings were read.

    def await_settled(self) -> None:
        """Each was settled as it was sent."""

    def tick(self) -> None:
        """There is no connection to keep alive."""

    def _refusal(self, message: Message, queues: Sequence[str]) -> RefusedError | None:
        if not queues:
            is_needed = message.queue or self._settings.mandatory
            return RefusedError("No queue takes the event (NO_ROUTE).") if is_needed else None
        # It may come from the outbox of another database, which holds more.
        if not packets.can_hold(connections[alias := rows.queue_database()], size := len(message.body)):
            return RefusedError(f"The event takes {size:,} bytes, which is more than database {alias!r} can store.")
        return None
