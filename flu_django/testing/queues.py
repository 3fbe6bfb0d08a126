"""The test database's queues, filled and worked through on one connection, since a TestCase commits nothing."""

import contextlib
from collections.abc import Iterator, Sequence

from django.db import connections
from django.test.testcases import DatabaseOperationForbidden

from flu_django.broker.database import rows
from flu_django.conf import get_settings
from flu_django.consumers.handlers import handling, inbox, subscriptions
from flu_django.consumers.handlers.calls import Call
from flu_django.consumers.queue.jobs import Job, JobMaker
from flu_django.db.transactions import in_test_case
from flu_django.delivery.backlog import outbox_databases
from flu_django.delivery.sender import Sender
from flu_django.events import wire
from flu_django.events.message import Message
from flu_django.testing.delivering import plan_calls

_EVENTS_IN_A_ROUND = 500


def send_outboxes() -> None:
    for alias in outbox_databases():
        with contextlib.suppress(DatabaseOperationForbidden):  # Then the test has written nothing there.
            sender = Sender(alias, get_settings(), has_threads=False)
            if sender.table.waiting().exists():
                while not sender.take_turn():
                    pass
                if sender.outage:
                    raise sender.outage


def add(messages: Sequence[Message]) -> None:
    events = {message: wire.decode(message.body) for message in messages}
    rows.insert(
        {
            message: [queue for queue in subscriptions.registry if subscriptions.matching(queue, event)]
            for message, event in events.items()
        }
    )


def first_jobs(queue: str) -> list[Job]:
    table, maker = rows.QueuedRows(queue), JobMaker(queue)
    ids = table.rows().order_by("id").values_list("id", flat=True)[:_EVENTS_IN_A_ROUND]
    return [maker.job_of_row(row, redelivered=False) for row in table.read(ids)]


def handle(jobs: Sequence[Job]) -> list[str]:
    """They are of one queue. Returns the handler's id for each call made."""
    pending = [{name: each for name, each in job.subscriptions.items() if name in job.progress.tasks} for job in jobs]
    calls_left = {job: len(handlers) for job, handlers in zip(jobs, pending, strict=True)}
    called = []
    try:
        for subscription, batch in plan_calls(jobs, pending):
            replays = {job.event.id: job.progress.again for job in batch if job.event and job.progress.again}
            if replays and subscription.atomic:
                inbox.reopen(subscription, replays)
            call = Call(subscription, [job.event for job in batch if job.event], [job.body for job in batch])
            with _as_if_committed():
                called += [subscription.id] * handling.run(call)
            for job in batch:
                calls_left[job] -= 1
    finally:
        rows.QueuedRows(jobs[0].queue).delete([job.queued_row for job, left in calls_left.items() if not left])
    return called


@contextlib.contextmanager
def _as_if_committed() -> Iterator[None]:
    """Runs the block's `on_commit` hooks in a TestCase. It removes them, so that nobody runs them again."""
    starts = {each: len(each.run_on_commit) for each in connections.all(initialized_only=True) if in_test_case(each)}
    yield
    for connection, start in starts.items():
        while len(connection.run_on_commit) > start:
            connection.run_on_commit.pop(start)[1]()
