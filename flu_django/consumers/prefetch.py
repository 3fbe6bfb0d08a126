"""How many events the workers of a queue take ahead.

A quorum queue puts a message that is given back behind those that were given back earlier. Order therefore survives a
change of worker only if the new one takes at once all that the old one gave back. The broker does not say how many
those are, so each worker records how many it takes.
"""

from django.db.models import Value
from django.db.models.functions import Greatest

from flu_django.broker.families import broker_at
from flu_django.broker.protocol import MAX_PREFETCH
from flu_django.conf import get_settings
from flu_django.consumers import subscriptions
from flu_django.db.tables import own_rows
from flu_django.models.consumers import QueuePrefetch, digest


def wanted(queue: str) -> int:
    """What this project's settings and handlers ask for."""
    options, batch = get_settings().queue(queue), subscriptions.largest_batch(queue)
    batches = batch * (options.concurrency + 1) if batch > 1 else 0  # One for each thread, and one fills meanwhile.
    return min(max(options.prefetch, batches), MAX_PREFETCH)


def affects_order(queue: str) -> bool:
    settings = get_settings()
    options = settings.queue(queue)
    has_types = any(broker_at(url, settings).capabilities.checks_queues for url in settings.broker_urls)
    return has_types and options.ordered and options.type == "quorum"


def claim(queue: str, worker_id: str) -> int:
    """How many a worker must take that has just won the queue's lease. It is no less than `wanted`."""
    rows, size = own_rows(QueuePrefetch), wanted(queue)
    rows.bulk_create([QueuePrefetch(digest=digest(queue), size=size, worker=worker_id)], ignore_conflicts=True)
    row = rows.filter(digest=digest(queue))
    row.update(size=Greatest("size", Value(size)), worker=worker_id)
    return row.values_list("size", flat=True).first() or size


def lower(queue: str, worker_id: str | None = None) -> bool:
    """Record `wanted` in place of a higher number, and say whether there was one.

    With `worker_id`, nothing changes if another worker has claimed the queue since that one did.
    """
    size = wanted(queue)
    rows = own_rows(QueuePrefetch).filter(digest=digest(queue), size__gt=size)
    return bool((rows.filter(worker=worker_id) if worker_id else rows).update(size=size))
