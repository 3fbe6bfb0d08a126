"""Ways to break the product on purpose, most of them named for the count that the checker must then raise."""

import random
import time
from functools import partialmethod

from django.db import connection


def _lose() -> None:
    """The sender deletes rows without having sent them."""
    from flu_django.broker.amqp.publishing import AmqpPublishLink
    from flu_django.broker.database.publishing import DatabasePublishLink

    def send_most(link, send, messages, settle):
        if len(messages) > 1:
            settle(messages[0], None)
            messages = messages[1:]
        send(link, messages, settle)

    for kind in (AmqpPublishLink, DatabasePublishLink):
        kind.send = partialmethod(send_most, kind.send)


def _invent() -> None:
    """Events are sent as they are made, without regard for the transaction."""
    from flu_django.broker.publisher import Publisher
    from flu_django.conf import get_settings
    from flu_django.delivery import pending

    publisher = Publisher(get_settings())
    pending.interceptors.append(lambda connection, messages: publisher.publish(messages))


def _reorder() -> None:
    """The sender sends each batch backwards."""
    from flu_django.broker.publisher import Publisher

    publish = Publisher.publish
    Publisher.publish = lambda publisher, messages, **options: publish(publisher, messages[::-1], **options)


def _overtake() -> None:
    """New events do not line up behind the deferred ones of their key. They still arrive in order."""
    from flu_django.consumers.queue.deferrals import Deferrals

    admit = Deferrals.admit
    Deferrals.admit = lambda deferrals, job, may_have_row: admit(deferrals, job, may_have_row=False)


def _leave_behind() -> None:
    """A consumer on RabbitMQ does not wait for what is left in the outbox. It shows only in a switch by restart."""
    from flu_django.consumers.intake.leftovers import Leftovers

    poll, late = Leftovers.poll, time.monotonic() + 20  # By then it has taken the queue over.
    Leftovers.poll = lambda leftovers: time.monotonic() > late and poll(leftovers)


def _handle_twice() -> None:
    """The inbox remembers nothing, and the sender repeats itself as it would after a crash."""
    from flu_django.consumers.handlers import inbox
    from flu_django.delivery.table import OutboxTable

    delete = OutboxTable.delete
    inbox.claim = lambda connection, subscription, event_ids: [True] * len(event_ids)
    OutboxTable.delete = lambda table, ids, **only: random.random() < 0.5 or delete(table, ids, **only)


def _misnumber() -> None:
    """The sequence wraps around. Events still arrive once and in order."""
    from flu_django.events import wire

    with_sequence = wire.with_sequence
    wire.with_sequence = lambda body, sequence: with_sequence(body, sequence % 4)


def _unrecord() -> None:
    """The history passes over the first event of each batch."""
    from flu_django.delivery.recording import history

    store = history.store
    history.store = lambda bodies: store(bodies[1:])


def _misrecord() -> None:
    """The history keeps other bytes than the broker got."""
    from flu_django.delivery.recording import history

    store = history.store
    history.store = lambda bodies: store([body + b" " for body in bodies])


def _stall() -> None:
    """The sender waits for a row that the long transaction holds. It shows only under that fault."""
    from benchmarks.soak.app.models import Counter
    from benchmarks.soak.app.writers import LONE_COUNTER
    from flu_django.delivery.table import OutboxTable

    delete = OutboxTable.delete

    def wait_and_delete(table, ids, **only):
        with connection.cursor() as cursor:
            cursor.execute(f"SELECT id FROM {Counter._meta.db_table} WHERE id = {LONE_COUNTER} FOR UPDATE")
        return delete(table, ids, **only)

    OutboxTable.delete = wait_and_delete


def _unreplay() -> None:
    """A replay passes over every event. It shows only after the loss of an exchange."""
    from flu_django.history.replay import Replay

    Replay._is_wanted = lambda replay, row: False


def _unreplicate() -> None:
    """The replica passes over the create of every fourth key, and over all other events of the other keys."""
    from flu_django.replicas import applying

    apply = applying.apply_events
    applying.apply_events = lambda replicas, events: apply(
        replicas, [event for event in events if event.name.startswith("create") == bool(event.entity_id % 4)]
    )


# It is for the replica's processes, and all others are for the source's.
OF_REPLICA = "unreplicated"

KINDS = {
    "lost": _lose,
    "phantom": _invent,
    "reordered": _reorder,
    "overtaken": _overtake,
    "left_behind": _leave_behind,
    "twice_handled": _handle_twice,
    "misnumbered": _misnumber,
    "unrecorded": _unrecord,
    "misrecorded": _misrecord,
    "stalled": _stall,
    "unreplayed": _unreplay,
    OF_REPLICA: _unreplicate,
}
