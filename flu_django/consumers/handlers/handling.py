"""Runs a handler for an event or a batch: in a scope, and once."""

import logging
from collections.abc import Sequence
from inspect import isawaitable
from itertools import compress

from asgiref.sync import async_to_sync
from django.db import DatabaseError, Error, connections, transaction

from flu_django import signals
from flu_django.advice import migrate_command
from flu_django.consumers.handlers import inbox
from flu_django.consumers.handlers.calls import Call, active_call
from flu_django.db.errors import first_line
from flu_django.db.outages import close_connections
from flu_django.db.sqlite import taking_turns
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


def run(call: Call) -> bool:
    """Make one attempt. False if the inbox says that there is nothing to do."""
    subscription, events = call.subscription, call.events
    queue, handler = subscription.queue, subscription.id
    with signals.around(signals.handler_running, queue=queue, handler=handler, events=events, bodies=call.bodies):
        scope = _scope_of(events)
        scope_token, call_token = active_scope.set(scope), active_call.set(call)
        try:
            return _call_once(call) if subscription.atomic else _call(call, events)
        except BaseException:
            if call.overrun:  # Whatever it raised, that came of being interrupted.
                raise call.overrun from None
            raise
        finally:
            call.end()
            active_call.reset(call_token)
            active_scope.reset(scope_token)
            if call.overrun:
                close_connections()
            end_scope(scope.work)


def _scope_of(events: Sequence[Event]) -> Scope:
    if len(events) > 1:  # Nobody can tell which of them caused what.
        return Scope(new_id())
    (event,) = events
    return Scope(event.request_id or new_id(), event.request_metadata, causation_id=event.id)


def _call_once(call: Call) -> bool:
    subscription = call.subscription
    using, connection = subscription.using, connections[subscription.using]
    driver = commit = None
    try:
        with taking_turns(connection), transaction.atomic(using):
            claimed = inbox.claim(connection, subscription, [event.id for event in call.events])
            if not (events := list(compress(call.events, claimed))):
                return False
            # Django leaves this block in silence after some rollbacks. An empty batch of events learns of them all.
            driver, commit = connection.connection, after_commit(connection, _ignore, [])
            _call(call, events)
    except Exception as error:
        if commit and commit.messages is None and not commit.rolled_back:
            logger.exception("%s has handled event %r, but an on_commit hook failed.", subscription.id, events[0].id)
            return True
        if not isinstance(error, Error):
            raise
        if commit is None:
            raise InboxError(_explain(using, error)) from error
        if connection.connection is not driver:
            raise ConnectionLostError(f"The connection to database {using!r} ended ({first_line(error)}).") from error
        raise
    if commit.rolled_back:
        raise RolledBackError(
            f"{subscription.id} returned, but its transaction was rolled back. "
            "To carry on after a database error, catch it outside an inner transaction.atomic()."
        )
    return True


def _call(call: Call, events: Sequence[Event]) -> bool:
    call.start_clock()
    result = call.subscription.handler(list(events) if call.subscription.batch else events[0])
    if result is not None and isawaitable(result):
        # Its ORM calls come back to this thread, and so into this transaction.
        async_to_sync(call.follow)(result)
    call.require_in_time()
    return True


def _explain(using: str, error: Error) -> str:
    text = f"Cannot write to the inbox of database {using!r} ({first_line(error)})."
    if "handledevent" in str(error):
        return f"{text} If its table is missing, run {migrate_command(using)}."
    return text


def _ignore(messages: object) -> None:
    pass
