"""Which queues an event goes to."""

from collections.abc import Iterable
from functools import lru_cache

from django.db import connections, router

from flu_django.broker.database.rows import QueuedRows
from flu_django.broker.protocol import TAP_PREFIX
from flu_django.conf import Settings
from flu_django.db.raw import raw_query
from flu_django.db.tables import own_rows
from flu_django.events.topics import topic_matches
from flu_django.models.clock import UtcNow
from flu_django.models.consumers import QueueBinding
from flu_django.models.workers import LeaseRecord

# Each queue with each of its patterns.
Bindings = frozenset[tuple[str, str]]


def read_bindings(settings: Settings) -> Bindings:
    """Those of every application on this exchange. It also removes the temporary queues that nobody reads any more."""
    connection = connections[router.db_for_write(QueueBinding)]
    table = connection.ops.quote_name(QueueBinding._meta.db_table)
    rows = raw_query(connection, f"SELECT exchange, queue, pattern FROM {table}")
    unread = remove_unread_taps(queue for _, queue, _ in rows)
    return frozenset((queue, each) for name, queue, each in rows if name == settings.exchange and queue not in unread)


def remove_unread_taps(queues: Iterable[str]) -> set[str]:
    """Those among the queues that are temporary, and whose reader has no lease any more. Returns them."""
    if unread := {queue for queue in queues if queue.startswith(TAP_PREFIX)}:
        unread -= {*own_rows(LeaseRecord).filter(pk__in=unread, expires_at__gt=UtcNow()).values_list("pk", flat=True)}
    for queue in unread:
        remove_tap(queue)
    return unread


def remove_tap(queue: str) -> None:
    """Its lease goes first, so that a sender which adds a row meanwhile knows to remove that.

    Its binding goes last, since that is how the rest is found after an interruption.
    """
    for rows in (
        own_rows(LeaseRecord).filter(pk=queue),
        QueuedRows(queue).rows(),
        own_rows(QueueBinding).filter(queue=queue),
    ):
        rows._raw_delete(rows.db)


@lru_cache(maxsize=1024)
def queues_for(routing_key: str, bindings: Bindings) -> list[str]:
    words = routing_key.split(".")
    return sorted({queue for queue, pattern in bindings if topic_matches(pattern.split("."), words)})
