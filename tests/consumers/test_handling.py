"""Handled once, or parked."""

import json
import signal
from datetime import datetime, timedelta
from types import SimpleNamespace

import amqp
import pytest
from django.db import connection
from django.utils import timezone

import flu_django as flu
from flu_django.consumers.handlers import crashes
from flu_django.consumers.queue.lag import list_queues
from flu_django.consumers.queue.parking import park
from flu_django.events import wire
from flu_django.models import ParkedEvent
from flu_django.models.consumers import HandledEvent, UnfinishedAttempt
from flu_django.models.workers import WorkerRecord
from tests.app.models import Effect
from tests.support.waiting import wait_until


def stop(process):
    process.terminate()
    return process.finish()


def test_repeat_has_no_second_effect(each_database, each_broker, make_consumers):
    consumers = make_consumers(each_broker)
    each_broker.watch()
    queue = consumers.queue()
    consumers.send(3)
    each_broker.take(3)
    for message in each_broker.messages:
        each_broker.send(message.body, queue)
    wait_until(lambda: consumers.ready(queue) == 6)
    consumers.send()
    process = consumers.start()
    assert consumers.handled(4) == consumers.attempts() == [0, 1, 2, 3]
    stop(process)
    assert (consumers.ready(queue), HandledEvent.objects.count()) == (0, 4)


def test_handler_runs_in_the_events_scope(consumers, each_broker):
    each_broker.watch()
    consumers.queue(handlers=["cause"])
    with flu.scope({"user": "ann"}, request_id="r-1"):
        (cause,) = consumers.send()
    consumers.start()
    effect = each_broker.take(2)[1]
    assert (effect.request_id, effect.causation_id, effect.request_metadata) == ("r-1", cause.id, {"user": "ann"})


@pytest.mark.parametrize("handler", ["record", "record_async"])
def test_failing_handler_is_rolled_back_parked_and_retried_to_its_queue_alone(
    consumers, each_broker, flu_command, handler
):
    each_broker.watch()
    queue = consumers.queue(handlers=["succeed", handler], max_attempts=3)
    (event,) = consumers.send(fail_until="fixed", key="order:1")
    consumers.start()
    row = wait_until(ParkedEvent.objects.first)
    assert (row.event_id, row.queue, row.key, row.reason, row.attempts) == (event.id, queue, "order:1", "failed", 3)
    assert row.handler.endswith(handler)
    assert "Traceback" in row.error and "the handler failed" in row.error
    assert (consumers.attempts(), consumers.handled(handler="record")) == ([0, 0, 0], [])

    consumers.open("fixed")
    flu_command("parked", "retry", event.id)
    assert consumers.handled(1, handler="record") == consumers.handled(handler="succeed") == [0]
    assert (len(each_broker.take()), len(each_broker.messages), ParkedEvent.objects.count()) == (1, 1, 0)


@pytest.mark.soak
def test_handler_that_exits_or_always_loses_its_connection_is_parked(postgresql, consumers):
    consumers.queue(max_attempts=1)
    consumers.send(exit=True)
    consumers.send(hang_up=True)
    consumers.send()
    consumers.start()
    assert (consumers.handled(1), ParkedEvent.objects.filter(reason="failed").count()) == ([2], 2)


def test_undecodable_and_unmatched_messages_are_parked_at_once(consumers, rabbit):
    queue = consumers.queue()
    rabbit.channel.queue_bind(queue, rabbit.exchange, "*.*.*.stray")
    for body in (b"\xff\x00", b"", b"[]"):
        rabbit.send(body, queue)
    wait_until(lambda: consumers.ready(queue) == 3)
    consumers.send(name="stray")
    consumers.send()
    consumers.start()
    assert consumers.handled(1) == [1]
    rows = list(ParkedEvent.objects.order_by("pk"))
    assert [row.reason for row in rows] == ["undecodable"] * 3 + ["unmatched"]
    assert bytes(rows[0].body) == b"\xff\x00"


def test_message_from_flu_rails_is_handled(consumers, each_broker):
    consumers.queue("update order.line", ["record_change"], {"emitter": "legacy"})
    meta = {"id": "6c1e", "name": "update order.line", "emitter": "legacy", "kind": "entity_change", "status": "new"}
    data = {"entityId": 7, "entityName": "order.line", "actionName": "update", "changes": {"unitPrice": ["1", "2"]}}
    body = json.dumps({"meta": {**meta, "timestamp": "2026-03-01 09:30:00 UTC"}, "data": data})
    key = "new.legacy.entity_change.update order.line"
    each_broker.send(body, key, each_broker.exchange)
    consumers.start()
    assert consumers.handled(1, key="2") == [7]


@pytest.mark.soak
def test_event_that_kills_its_worker_is_parked_and_its_neighbours_are_not(consumers):
    consumers.queue(ordered=False, concurrency=4, max_attempts=3)
    consumers.send(3, work=0.3)  # Long enough to be running when the next one strikes.
    (poison,) = consumers.send(crash=True)
    consumers.send(6)
    for _ in range(3):
        consumers.start().finish(-signal.SIGKILL)
        WorkerRecord.objects.all().delete()  # Without a broker, its events wait until it is known to be dead.
    process = consumers.start()
    assert sorted(consumers.handled(9)) == [0, 1, 2, 4, 5, 6, 7, 8, 9]
    row = wait_until(ParkedEvent.objects.first)
    stop(process)
    assert (ParkedEvent.objects.count(), row.event_id, row.reason, row.attempts) == (1, poison.id, "crashed", 3)
    assert not UnfinishedAttempt.objects.exists()


def test_message_outlives_more_deliveries_than_rabbitmq_4_allows_by_default(consumers, rabbit):
    queue = consumers.queue(ordered=False)
    consumers.send()
    for _ in range(25):
        message = wait_until(lambda: rabbit.channel.basic_get(queue))
        rabbit.channel.basic_reject(message.delivery_tag, requeue=True)
    consumers.start()
    assert consumers.handled(1) == [0]


@pytest.mark.soak
@pytest.mark.parametrize("atomic", [True, False])
def test_database_outage_spends_no_attempt_and_parks_nothing(postgresql, consumers, database_proxy, atomic):
    queue = consumers.queue(subscribe={"atomic": atomic}, max_attempts=1, ordered=False)
    # An atomic handler opens the connections, since the outage may catch its end, and any other would then run again.
    consumers.queue("first", ["succeed"])
    process = consumers.start(DATABASES=database_proxy.databases)
    consumers.send(name="first")
    consumers.handled(1)
    wait_until(lambda: consumers.subscribers(queue))
    database_proxy.refuse()
    consumers.send(3)
    wait_until(lambda: "Handling an event of queue" in process.output or "Reading the queue table" in process.output)
    refused = database_proxy.accepted
    wait_until(lambda: database_proxy.accepted > refused + 8)
    database_proxy.heal()
    assert sorted(consumers.handled(4)) == [0, 1, 2, 3]
    stop(process)
    assert (ParkedEvent.objects.count(), consumers.ready(queue)) == (0, 0)


def test_busy_worker_keeps_its_connections_with_djangos_default(postgresql, consumers, database_proxy):
    consumers.queue()
    consumers.send(100)
    consumers.start(DATABASES=database_proxy.databases)
    consumers.handled(100)
    assert connection.settings_dict["CONN_MAX_AGE"] == 0
    assert database_proxy.accepted < 20


@pytest.mark.parametrize("atomic", [True, False])
def test_kept_connection_that_has_ended_costs_no_attempt(postgresql, consumers, database_proxy, atomic):
    consumers.queue(subscribe={"atomic": atomic}, max_attempts=1)
    consumers.start(DATABASES=database_proxy.databases, constants={"worker.pool.IDLE_SECONDS": 600})
    consumers.send()
    consumers.handled(1)
    wait_until(lambda: list_queues()[0].waiting == 0)
    database_proxy.cut()
    consumers.send()
    assert (consumers.handled(2), ParkedEvent.objects.count()) == ([0, 1], 0)


def test_transaction_that_a_handler_leaves_open_does_not_swallow_the_next_ones_work(
    each_database, no_broker, make_consumers
):
    consumers = make_consumers(no_broker)
    queue = consumers.queue("open", ["leave_transaction_open"], {"atomic": False})
    consumers.subscribe(queue, "succeed", name="work", atomic=False)
    consumers.send(name="open")
    consumers.send()
    consumers.start()
    assert consumers.handled(1, timeout=20) == [1]


def test_failures_keep_a_persistent_connection(postgresql, consumers, database_proxy):
    consumers.queue(max_attempts=1)
    consumers.send(40, fail_until="fixed")
    consumers.start(DATABASES={"default": database_proxy.databases["default"] | {"CONN_MAX_AGE": None}})
    wait_until(lambda: ParkedEvent.objects.count() == 40)
    assert database_proxy.accepted < 20


def test_transaction_that_a_failing_handler_leaves_open_is_rolled_back(each_database, each_broker, make_consumers):
    consumers = make_consumers(each_broker)
    consumers.queue(handlers=["fail_in_own_transaction"], subscribe={"atomic": False}, max_attempts=1)
    consumers.send()
    consumers.start()
    assert "the handler failed" in wait_until(ParkedEvent.objects.first).error
    assert not Effect.objects.exists()


def test_old_inbox_rows_are_pruned(consumers):
    consumers.queue()
    ages = [8] * 2000 + [6]
    HandledEvent.objects.bulk_create(
        HandledEvent(digest=str(number), handled_at=timezone.now() - timedelta(days=days))
        for number, days in enumerate(ages)
    )
    consumers.start()
    wait_until(lambda: HandledEvent.objects.count() == 1)
    assert (HandledEvent.objects.get().pk, Effect.objects.count()) == ("2000", 0)


def test_header_that_the_library_cannot_read_blocks_nothing(consumers, rabbit):
    queue = consumers.queue()
    body = wire.encode("work", "manual", "stranger", {"number": 7}, {}).body
    message = amqp.Message(body, application_headers={"sent": datetime(1970, 1, 1, 0, 0, 1)})
    properties = message._serialize_properties()  # A timestamp in milliseconds, which is past the year 9999.
    message._serialize_properties = lambda: properties[:-8] + (1772357400000).to_bytes(8)
    rabbit.channel.basic_publish(message, "", queue)
    consumers.start()
    assert consumers.handled(1) == [7]


def test_hook_that_fails_after_the_commit_parks_nothing(consumers):
    consumers.queue(max_attempts=1)
    consumers.send(fail_after_commit=True)
    consumers.send()
    process = consumers.start()
    assert (consumers.handled(2), ParkedEvent.objects.count()) == ([0, 1], 0)
    assert "ZeroDivisionError" in process.output


def test_attempts_are_not_forgotten_when_the_link_breaks(consumers, proxy):
    consumers.queue(max_attempts=2, retry_delay=2)
    consumers.send(fail_until="never")
    consumers.start().wait_for_output("attempt 1 of 2")
    proxy.cut()
    wait_until(ParkedEvent.objects.exists)
    assert consumers.attempts() == [0, 0]


def test_message_larger_than_a_statement_is_parked_whole(each_database):
    body = b"\0" * 9_000_000
    park("work", body, None, ParkedEvent.Reason.UNDECODABLE, ValueError("no event"))
    assert bytes(ParkedEvent.objects.get().body) == body


def test_repeat_of_an_event_that_is_still_being_handled_holds_up_nothing(consumers, proxy):
    queue = consumers.queue(ordered=False, concurrency=3)
    consumers.send(wait_for="go")
    process = consumers.start()
    wait_until(consumers.attempts)
    for connections in (2, 3):
        proxy.cut()
        wait_until(lambda expected=connections: process.output.count("Serving queue") == expected)
        wait_until(lambda: consumers.ready(queue) == 0)
        consumers.send()
        consumers.handled(connections - 1)
    consumers.open("go")
    assert consumers.handled(3) and sorted(consumers.attempts()) == [0, 1, 2]


def test_suspect_behind_a_stuck_handler_holds_the_others_up_only_briefly(monkeypatch):
    monkeypatch.setattr(crashes, "time", SimpleNamespace(monotonic=lambda: now))
    gate, now = crashes.Gate(), 0
    assert [gate.enter("stuck", alone=False), gate.enter("suspect", alone=True)] == [True, False]
    assert not gate.enter("other", alone=False)
    now = crashes.CLEARING_SECONDS + 1
    assert [gate.enter("suspect", alone=True), gate.enter("other", alone=False)] == [False, True]
    gate.leave("stuck")
    gate.leave("other")
    assert [gate.enter("suspect", alone=True), gate.enter("other", alone=False)] == [True, False]
    now += crashes.SOLITUDE_SECONDS + 1
    assert gate.enter("other", alone=False)
