"""A flush that waits. Any process may be the one that sends, so it watches the rows leave the outbox."""

import contextlib
import time
from collections.abc import Iterator

from django.db import Error, connections
from django.db.backends.base.base import BaseDatabaseWrapper
from django.db.models import Count, Q

from flu_django.conf import get_settings
from flu_django.db import unpooled
from flu_django.db.raw import raw_query
from flu_django.db.sqlite import is_private
from flu_django.db.transactions import in_test_case, in_transaction
from flu_django.delivery import origins, process
from flu_django.delivery.recording.recorder import PATIENCE_SECONDS
from flu_django.delivery.table import OutboxTable, State
from flu_django.events.scopes import Work

_FIRST_POLL_SECONDS, _MAX_POLL_SECONDS = 0.002, 0.05


def await_events(work: Work | None, timeout: float) -> int:
    """Those of a scope, or else of this thread. Returns how many still wait for the broker or the failure callback."""
    settings, writer, deadline = get_settings(), origins.this_writer(), time.monotonic() + timeout
    if work:
        ours = Q(origin__startswith=origins.of_process(settings), origin__endswith=origins.of_scope(work.number))
    else:
        ours = Q(origin__startswith=origins.destination_of(settings) + writer.token)
    return sum(_await_in(database, ours, deadline) for database in sorted((work or writer).databases))


def _await_in(database: str, ours: Q, deadline: float) -> int:
    if in_test_case(connection := connections[database]) or (is_private(connection) and in_transaction(connection)):
        return 0
    counts = OutboxTable(database).rows().filter(ours).values_list("state").annotate(count=Count("*")).order_by()
    query, pause = counts.query.get_compiler(database).as_sql(), _FIRST_POLL_SECONDS
    waiting, last_total, moved_at = 1, 0, 0.0  # At least one may wait, as long as nothing is known.
    with _outside_any_transaction(connection) as asked:
        while True:
            turns = [sender.hurry() for sender in process.running_senders([database])]
            started, total = time.monotonic(), None
            try:
                by_state = dict(raw_query(asked, *query))
                total = sum(by_state.values())
                waiting = total - by_state.get(State.SETTLED, 0)
            except Error:
                asked.close()
            if total != last_total:
                last_total, moved_at = total or 0, started
            now = time.monotonic()
            is_history_stuck = not waiting and now > moved_at + 2 * PATIENCE_SECONDS
            if total == 0 or is_history_stuck or now >= deadline:
                return waiting
            time.sleep(rest := min(now - started, deadline - now))  # Counting takes half of the time at most.
            (turns[0].wait if turns else time.sleep)(max(min(pause, deadline - now) - rest, 0))
            pause = min(1.5 * pause, _MAX_POLL_SECONDS)


@contextlib.contextmanager
def _outside_any_transaction(connection: BaseDatabaseWrapper) -> Iterator[BaseDatabaseWrapper]:
    """An open transaction would count its own rows, and may never see the others go."""
    if in_transaction(connection):
        with contextlib.closing(unpooled.new_connection(connection.alias)) as other:
            yield other
    else:
        yield connection
