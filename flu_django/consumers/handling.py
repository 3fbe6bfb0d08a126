"""Runs a handler for an event: in the event's scope, and once."""

import logging
from collections.abc import Awaitable
from inspect import isawaitable

from asgiref.sync import async_to_sync
from django.db import DatabaseError, Error, connections, transaction

from flu_django import signals
from flu_django.consumers import inbox
from flu_django.consumers.subscriptions import Subscription
from flu_django.db.errors import first_line
from flu_django.db.transactions import after_commit
from flu_django.delivery.flushing import end_scope
from flu_django.events.event import Event
from flu_django.events.ids import new_id
from flu_django.events.scopes import Scope, active_scope
from flu_django.exceptions import FluError

logger = logging.getLogger("flu_django")


class InboxError(FluError, DatabaseError):
    """The inbox cannot be written, so the handler was not called."""


class ConnectionLostError(FluError, DatabaseError):
    """The database connection ended under a handler."""


class RolledBackError(FluError):
    """A handler returned, but its transaction did not commit."""


def run(subscription: Subscription, event: Event, body: bytes = b"") -> bool:
    """Make one attempt. False if the inbox says that there is nothing to do."""
    queue, call = subscription.queue, _call_once if subscription.atomic else _call
    with signals.around(signals.handler_running, queue=queue, handler=subscription.id, event=event, body=body):
        scope = Scope(event.request_id or new_id(), event.request_metadata, causation_id=event.id)
        token = active_scope.set(scope)
        try:
            return call(subscription, event)
        finally:
            active_scope.reset(token)
            end_scope(scope.tally)


def _call_once(subscription: Subscription, event: Event) -> bool:
    using, connection = subscription.using, connections[subscription.using]
    driver = commit = None
    try:
        with transaction.atomic(using):
            if not inbox.claim(connection, subscription, event.id):
                return False
            # Django leaves this block in silence after some rollbacks. An empty batch of events learns of them all.
            driver, commit = connection.connection, after_commit(connection, _ignore, [])
            _call(subscription, event)
    except Exception as error:
        if commit and commit.messages is None and not commit.rolled_back:
            logger.exception("%s has handled event %r, but an on_commit hook failed.", subscription.id, event.id)
            return True
        if not isinstance(error, Error):
            raise
        if commit is None:
            raise InboxError(
                f"Cannot write to the inbox of database {using!r} ({first_line(error)}). "
                f"If its table is missing, run: manage.py migrate flu_django --database {using}"
            ) from error
        if connection.connection is not driver:
            raise ConnectionLostError(f"The connection to database {using!r} ended ({first_line(error)}).") from error
        raise
    if commit.rolled_back:
        raise RolledBackError(
            f"{subscription.id} returned, but its transaction was rolled back. "
            "To carry on after a database error, catch it outside an inner transaction.atomic()."
        )
    return True


def _call(subscription: Subscription, event: Event) -> bool:
    result = subscription.handler(event)
    if result is not None and isawaitable(result):
        # Its ORM calls come back to this thread, and so into this transaction.
        async_to_sync(_await)(result)
    return True


async def _await(result: Awaitable[object]) -> None:
    await result


def _ignore(messages: object) -> None:
    pass
