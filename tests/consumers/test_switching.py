"""A project that had no broker gets RabbitMQ, while events wait in the queue table and in the outbox."""

import time
from datetime import timedelta

import pytest
from django.utils import timezone

from flu_django.conf import DATABASE_URL, get_settings
from flu_django.consumers.queue.deferrals import Deferrals
from flu_django.consumers.queue.lanes import Lanes
from flu_django.consumers.queue.table import DeferredTable
from flu_django.delivery import origins
from flu_django.delivery.sender import Sender
from flu_django.models.deferred import DeferredEvent
from flu_django.models.history import RecordedEvent
from flu_django.models.outbox import OutboxEvent
from flu_django.models.workers import LeaseRecord, WorkerRecord
from tests.support.databases import Router
from tests.support.marks import across_databases, first_only
from tests.support.waiting import wait_until

OLD = {"BROKER_URL": DATABASE_URL}
RARE_LOOKS = {"housekeeping.POLL_SECONDS": 1000}


@pytest.fixture
def consumers(database, rabbit, make_consumers):
    return make_consumers(rabbit)


@pytest.fixture
def write_before(consumers, configure):
    """Writes events as the project did without a broker. Unless they are `queued`, they stay in the outbox."""

    def write(*arguments, queued=False, **data):
        delivery = get_settings().delivery
        configure(**OLD, DELIVERY="direct" if queued else "outbox")
        consumers.send(*arguments, **data)
        configure(BROKER_URL=consumers.broker.url, DELIVERY=delivery)

    return write


@pytest.fixture
def old_sender(consumers, configure):
    """It has the lease on the rows that were written without a broker, and sends only what the test tells it to."""
    configure(**OLD)
    sender = Sender(Router.alias, get_settings(), has_threads=False)
    sender.lease, _ = LeaseRecord.objects.update_or_create(
        digest=f"sender:{origins.destination_of(get_settings())}",
        defaults={"holder": "old", "expires_at": timezone.now() + timedelta(hours=1)},
    )
    configure(BROKER_URL=consumers.broker.url)
    return sender


def three_keys(number):
    return f"key {number % 3}"


def stop(process):
    process.terminate()
    return process.finish()


def await_heartbeats(count):
    """So many more turns of the worker's chores, in any of which it could have opened its queue."""
    seen = set()
    wait_until(lambda: seen.update(WorkerRecord.objects.values_list("heartbeat_at")) or len(seen) > count)


def assert_nothing_is_left():
    wait_until(lambda: not (DeferredEvent.with_queued.exists() or OutboxEvent.objects.exists()))


@across_databases("setup", [("direct", 4), ("outbox", 4), ("direct", 1)])
def test_restart_with_a_broker_keeps_each_key_in_order(
    consumers, each_database, write_before, configure, processes, kill, setup
):
    delivery, concurrency = setup
    queue = consumers.queue(concurrency=concurrency, max_attempts=1000, max_retry_delay=0.1, prefetch=5)
    write_before(key="key 0", fail_until="fixed", queued=True)
    write_before(14, key=three_keys, queued=True)
    old = consumers.start(flu=OLD)
    wait_until(DeferredEvent.objects.exists)
    kill(old)
    write_before(15, key=three_keys, queued=True)
    write_before(30, key=three_keys)

    configure(DELIVERY=delivery)
    consumers.send(30, key=three_keys)
    assert consumers.ready(queue) == (30 if delivery == "direct" else 0)
    consumers.open("fixed")
    consumers.start()
    if delivery == "outbox":
        processes.manage("flu", "relay")
    consumers.assert_once_and_in_order(90)
    assert_nothing_is_left()


@pytest.mark.soak
def test_relay_that_goes_first_keeps_the_order_while_old_and_new_processes_write(consumers, write_before, processes):
    queue = consumers.queue(concurrency=4, max_attempts=1000, max_retry_delay=0.1)
    old = consumers.start(flu=OLD)
    write_before(key="key 0", fail_until="fixed", queued=True)
    write_before(8, key=three_keys, queued=True)
    consumers.handled(6)
    write_before(9, key=three_keys)
    relay = processes.manage("flu", "relay")
    relay.wait_for_output("is now active")
    for _ in range(3):
        write_before(3, key=three_keys)
        consumers.send(3, key=three_keys)
    assert consumers.ready(queue) >= 18
    consumers.start()
    stop(old)
    stop(relay)
    consumers.send(9, key=three_keys)
    consumers.handled(30)
    consumers.open("fixed")
    consumers.assert_once_and_in_order(45)
    assert_nothing_is_left()


def test_consumer_that_goes_before_the_relay_takes_the_last_queued_events_first(consumers, write_before, configure):
    configure(DELIVERY="outbox")
    consumers.queue()
    write_before(queued=True)
    consumers.start(constants=RARE_LOOKS)
    consumers.handled(1)
    assert_nothing_is_left()
    write_before(3, queued=True)  # The old relay's last batch.
    configure(DELIVERY="direct")
    consumers.send(3)  # The new relay's first.
    assert consumers.handled(4)[:4] == [0, 1, 2, 3]
    consumers.assert_once_and_in_order(7)


@pytest.mark.parametrize("has_failed", [False, True])
def test_look_for_queued_rows_is_made_again_if_it_failed_or_began_too_early(has_failed):
    deferrals = Deferrals(DeferredTable("work"), Lanes(), concurrency=1, page=1)
    deferrals.begin()
    first = deferrals.start(time.monotonic(), is_open=True, may_load=False)
    if has_failed:
        deferrals.fail()
    else:
        deferrals.sweep_soon()
        deferrals.conclude(first)
    assert deferrals.start(time.monotonic(), is_open=True, may_load=False).sweeps


def test_event_that_an_old_worker_is_handling_is_left_to_it(consumers, write_before):
    consumers.queue(ordered=False, subscribe={"atomic": False})
    write_before(wait_for="go", queued=True)
    old = consumers.start(flu=OLD)
    consumers.handled(1)
    write_before(queued=True)
    consumers.start()
    consumers.handled(2)
    consumers.open("go")
    stop(old)
    assert_nothing_is_left()
    assert consumers.handled() == [0, 1]


@pytest.mark.parametrize("queued", first_only(False, True))
def test_events_of_a_process_that_nobody_restarted_are_handled(consumers, write_before, queued):
    consumers.queue()
    consumers.start(constants={"intake.leftovers._LOOK_SECONDS": 0.2})
    consumers.send()
    consumers.handled(1)
    write_before(3, queued=queued)
    consumers.assert_once_and_in_order(4)


def test_options_of_the_new_broker_hide_no_unsent_event(consumers, write_before, configure):
    consumers.queue()
    write_before(3)
    configure(BROKER_OPTIONS={"virtual_host": consumers.broker.connection.virtual_host})
    consumers.send(3)
    consumers.start()
    assert consumers.handled(3)[:3] == [0, 1, 2]


def test_history_gets_what_the_old_sender_had_sent_and_not_recorded(consumers, write_before, configure):
    configure(HISTORY_DAYS=1)
    consumers.queue()
    write_before(3)
    OutboxEvent.objects.update(state=OutboxEvent.State.SETTLED)
    consumers.start()
    assert_nothing_is_left()
    assert RecordedEvent.objects.count() == 3


@pytest.mark.soak
def test_new_events_wait_for_as_long_as_the_old_ones_move(consumers, write_before, old_sender):
    consumers.queue()
    write_before(12)
    consumers.send()
    consumers.start(constants={"intake.leftovers._PATIENCE_SECONDS": 2}).wait_for_output("Serving queue")
    for row_id in list(OutboxEvent.objects.order_by("id").values_list("id", flat=True)):
        time.sleep(0.3)  # Together, they take longer than the patience.
        old_sender.send([row_id])
    consumers.assert_once_and_in_order(13)


def test_new_events_go_on_with_a_warning_if_the_old_ones_are_stuck(consumers, write_before, old_sender):
    consumers.queue()
    write_before()
    consumers.send()
    process = consumers.start(constants={"intake.leftovers._PATIENCE_SECONDS": 0.5})
    assert consumers.handled(1) == [1]
    assert process.output.count("may be handled out of order") == 1
    old_sender.lease.delete()
    assert consumers.handled(2) == [1, 0]


@pytest.mark.soak
@pytest.mark.parametrize("moment", ["at the start", "while it waits"])
def test_outage_of_the_database_lets_no_new_event_pass(consumers, write_before, old_sender, database_proxy, moment):
    consumers.queue()
    write_before(3)
    consumers.send()
    if moment == "at the start":
        database_proxy.refuse()
    process = consumers.start(DATABASES=database_proxy.databases)
    if moment == "while it waits":
        await_heartbeats(1)
        database_proxy.refuse()
    process.wait_for_output("Looking after the queues failed")
    database_proxy.heal()
    process.wait_for_output("Looking after the queues works again")
    await_heartbeats(1)
    old_sender.lease.delete()
    consumers.assert_once_and_in_order(4)
