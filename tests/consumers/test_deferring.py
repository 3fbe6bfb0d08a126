"""Events that wait in the database."""

import json
import signal
import time
from itertools import groupby

import pytest
from django.core.management import CommandError
from django.db import connection

import flu_django as flu
from flu_django.conf import get_settings
from flu_django.consumers.queue.lag import list_queues
from flu_django.contrib.prometheus import StatusCollector
from flu_django.delivery.retries import retry_delay
from flu_django.models import ParkedEvent
from flu_django.models.deferred import DeferredEvent
from flu_django.models.workers import WorkerRecord
from tests.support.marks import across_databases, first_database
from tests.support.waiting import wait_until

DAY = 86400


@across_databases("options", [{"concurrency": 1}, {"concurrency": 2}, {"ordered": False}])
def test_attempts_and_due_time_outlive_a_kill(each_database, each_broker, make_consumers, flu_command, kill, options):
    consumers = make_consumers(each_broker)
    queue = consumers.queue(**options)
    (event,) = consumers.send(key="a", retries=2, after=3 * DAY)
    process = consumers.start()
    (row,) = consumers.deferred(1)
    assert (row.event_id, row.reason, row.attempts, row.key) == (event.id, "retry", 1, "a")
    assert row.due == pytest.approx(time.time() + 3 * DAY, abs=600)
    wait_until(lambda: list_queues()[0].waiting == 1)
    kill(process)
    WorkerRecord.objects.all().delete()  # So that the next count can only come from the next worker.

    consumers.start()
    wait_until(lambda: list_queues()[0].waiting == 1)
    assert (consumers.attempt_numbers(), DeferredEvent.objects.get().due) == ([1], row.due)
    for attempts in (1, 2):
        wait_until(DeferredEvent.objects.filter(attempts=attempts, holder="").exists)
        flu_command("deferred", "run", event.id)
    assert (consumers.handled(1), consumers.attempt_numbers(), consumers.deferred(0)) == ([0], [1, 2, 3], [])
    assert consumers.messages(queue) == 0


@pytest.mark.soak
def test_waiting_events_are_acked_and_counted_everywhere(consumers, status, flu_command):
    queue = consumers.queue(concurrency=2)
    consumers.send(key="a", retries=1, after=DAY)
    consumers.send(99, key="a")
    process = consumers.start()
    rows = consumers.deferred(100)
    assert [(row.reason, row.due is None) for row in rows] == [("retry", False)] + [("behind", True)] * 99
    wait_until(lambda: consumers.held(process, queue) == 0)
    (shown,) = wait_until(lambda: [each for each in status("--json")["queues"] if each["waiting"] == 100])
    assert shown["deferred"] == 100 and shown["age"] > 0
    assert "It has 100 deferred events" in status("--max-lag", "99")
    gauges = {family.name: family.samples for family in StatusCollector().collect()}
    assert gauges["flu_queue_deferred_events"][0].value == 100
    listed = flu_command("deferred", "list", "--limit", "2").splitlines()
    assert ("in 23 h" in listed[1], f"after {rows[0].event_id}" in listed[2], listed[3]) == (
        True,
        True,
        "These are the oldest 2 of 100.",
    )
    first = json.loads(flu_command("deferred", "list", "--json", "--reason", "retry"))
    assert (first["attempts"], first["handler"], bool(first["due_at"])) == (1, "tests.consumers.handlers.record", True)
    assert "flu deferred park --key a" in flu_command("parked", "purge", "--key", "a")
    assert consumers.messages(queue) == 0


@pytest.mark.soak
def test_whole_queue_waits_behind_a_deferred_event_with_a_concurrency_of_one(consumers, flu_command):
    consumers.queue()
    consumers.send(key="a", retries=1, after=DAY)
    last = consumers.send(200, key=str)[-1]
    consumers.start()
    consumers.deferred(201)
    assert consumers.attempts() == [0]
    flu_command("deferred", "run", last.id)  # It overtakes none, so the first one's wait ends too.
    consumers.send(50, key=str)
    assert consumers.handled(251) == list(range(251))


@pytest.mark.soak
@pytest.mark.parametrize(("before", "after"), [(1, 4), (4, 1)])
def test_concurrency_may_change_while_events_wait(consumers, configure, flu_command, before, after):
    queue = consumers.queue(concurrency=before)
    consumers.send(3, key=lambda number: f"k{number % 3}", retries=1, after=DAY)
    consumers.send(9, key=lambda number: f"k{number % 3}")
    process = consumers.start()
    consumers.deferred(12)
    process.terminate()
    process.finish()
    configure(QUEUES={queue: {"concurrency": after}})
    consumers.start()
    wait_until(lambda: flu_command("deferred", "run", "--all") and len(consumers.handled()) == 12)
    consumers.assert_once_and_in_order(12)


@pytest.mark.soak
def test_each_handler_has_its_own_attempts_and_one_that_is_done_does_not_run_again(consumers, flu_command, kill):
    consumers.queue(handlers=["succeed", "record"], subscribe={"atomic": False})
    consumers.send(retries=1, after=DAY)
    process = consumers.start()
    consumers.deferred(1)
    wait_until(lambda: list_queues()[0].waiting == 1)
    kill(process)
    flu_command("deferred", "run", "--all")
    consumers.start()
    consumers.deferred(0)
    assert (consumers.handled(handler="succeed"), consumers.attempt_numbers()) == ([0], [1, 2])


@pytest.mark.soak
def test_pause_holds_deferred_events(consumers, flu_command):
    queue = consumers.queue()
    consumers.send(retries=1, after=DAY)
    process = consumers.start()
    consumers.deferred(1)
    flu_command("pause", queue)
    process.wait_for_output("is paused")
    flu_command("deferred", "run", "--all")
    heartbeat = WorkerRecord.objects.values_list("heartbeat_at")
    for _ in range(2):  # It has had its chance.
        wait_until(lambda seen=heartbeat.get(): heartbeat.get() != seen)  # noqa: B008
    assert consumers.attempts() == [0]
    flu_command("resume", queue)
    assert consumers.handled(1) == [0]


@first_database
def test_operator_parks_a_deferred_event_and_those_behind_it_go_on(
    each_database, each_broker, make_consumers, flu_command
):
    consumers = make_consumers(each_broker)
    consumers.queue(handlers=["succeed", "record"], retry_delay=DAY)
    (first,) = consumers.send(fail_until="fixed")
    _, third, _ = consumers.send(3)
    consumers.start()
    consumers.deferred(4)
    assert "Parked 2 deferred events." in flu_command("deferred", "park", first.id, third.id)
    assert consumers.handled(2, handler="record") == [1, 3]
    failed, untried = ParkedEvent.objects.order_by("pk")
    assert (failed.handler[-6:], failed.attempts, untried.handler, untried.attempts) == ("record", 1, "", 0)
    assert "An operator parked it" in failed.error and "the handler failed" in failed.error
    consumers.open("fixed")
    flu_command("parked", "retry", "--all")
    assert consumers.handled(4, handler="record") == [1, 3, 0, 2]


def test_event_that_a_worker_has_in_hand_is_not_parked(consumers, flu_command, monkeypatch):
    monkeypatch.setattr("flu_django.operations.deferred._PATIENCE_SECONDS", 0.1)
    consumers.queue()
    consumers.send(wait_for="go")
    consumers.start(constants={"worker.schedule.HOLDING_SECONDS": 1})
    wait_until(DeferredEvent.objects.exists)
    with pytest.raises(CommandError, match="Kept 1 deferred event"):
        flu_command("deferred", "park", "--all")
    consumers.open("go")
    assert (consumers.handled(1), consumers.deferred(0), ParkedEvent.objects.count()) == ([0], [], 0)


@pytest.mark.soak
def test_events_behind_a_long_handler_are_not_left_unacked(consumers, kill):
    queue = consumers.queue()
    consumers.send(wait_for="go")
    consumers.send(3)
    process = consumers.start("--threads", "1", constants={"worker.schedule.HOLDING_SECONDS": 1})
    wait_until(lambda: DeferredEvent.objects.count() == 4 and list_queues()[0].waiting == 4)
    kill(process)
    assert consumers.messages(queue) == 0
    consumers.open("go")
    consumers.start()
    assert consumers.handled(4) == [0, 1, 2, 3]


@pytest.mark.soak
def test_nothing_is_acked_while_it_cannot_be_stored(postgresql, consumers, kill):
    queue = consumers.queue(concurrency=2)
    consumers.send(key="a", retries=1, after=0)
    consumers.send(5, key="a")
    with connection.cursor() as cursor:
        cursor.execute("ALTER TABLE flu_django_deferredevent ADD CONSTRAINT full_disk CHECK (reason = 'queued')")
        try:
            process = consumers.start()
            process.wait_for_output("Deferring the events of queue")
            kill(process)
            assert (consumers.messages(queue), consumers.handled()) == (6, [])
            consumers.start().wait_for_output("Deferring the events of queue")
        finally:
            cursor.execute("ALTER TABLE flu_django_deferredevent DROP CONSTRAINT full_disk")
    consumers.assert_once_and_in_order(6)


@pytest.mark.soak
@pytest.mark.parametrize("atomic", [True, False])
def test_events_that_were_stored_and_never_acked_still_end_in_order(consumers, proxy, flu_command, atomic):
    queue = consumers.queue(concurrency=2, subscribe={"atomic": atomic})
    consumers.send(key="a", wait_for="go")
    consumers.send(key="a", retries=1, after=DAY)
    consumers.send(2, key="a")
    process = consumers.start()
    wait_until(lambda: consumers.attempts() and not consumers.ready(queue))
    wait_until(lambda: list_queues()[0].waiting == 4)
    proxy.hang()
    consumers.open("go")
    consumers.deferred(3)
    proxy.refuse()
    proxy.heal()
    wait_until(lambda: process.output.count("Serving queue") == 2)
    consumers.deferred(4 if atomic else 7)
    wait_until(lambda: flu_command("deferred", "run", "--all") and not DeferredEvent.objects.exists())
    assert [number for number, _ in groupby(consumers.handled())] == [0, 1, 2, 3] * (1 if atomic else 2)


def test_deferred_events_go_on_while_the_broker_is_down(consumers, proxy, flu_command):
    consumers.queue()
    consumers.send(retries=1, after=DAY)
    process = consumers.start()
    consumers.deferred(1)
    proxy.refuse()
    process.wait_for_output("waits for the broker")
    flu_command("deferred", "run", "--all")
    assert consumers.handled(1) == [0]


@pytest.mark.soak
def test_workers_of_an_unordered_queue_share_its_deferred_events(consumers, flu_command):
    queue = consumers.queue(ordered=False, concurrency=2, prefetch=4, subscribe={"atomic": False})
    workers = [consumers.start(), consumers.start()]
    wait_until(lambda: consumers.subscribers(queue) == 2)
    consumers.send(100, retries=1, after=DAY, work=0.05)
    consumers.deferred(100)
    flu_command("deferred", "run", "--all")
    consumers.deferred(0)
    assert sorted(consumers.notes("record")) == [[number, attempt] for number in range(100) for attempt in (1, 2)]
    assert all(len(consumers.handled(pid=worker.pid)) > 50 for worker in workers)


@pytest.mark.soak
def test_hung_handler_keeps_no_deferred_event_from_another_worker(consumers, flu_command):
    consumers.queue(ordered=False, retry_delay=DAY)
    consumers.send(retries=1, hang_at=2)
    consumers.send(9, retries=1)
    consumers.start(constants={"worker.schedule.LOADED_SECONDS": 1})
    consumers.deferred(10)
    flu_command("deferred", "run", "--all")
    wait_until(lambda: [0, 2] in consumers.notes("record"))
    consumers.start()
    assert sorted(consumers.handled(9)) == list(range(1, 10))


@pytest.mark.soak
def test_deferred_event_that_kills_its_workers_is_parked(consumers, expire_leases):
    consumers.queue(max_attempts=3)
    consumers.send(retries=1, after=0, crash=True)
    consumers.send()
    for _ in range(3):
        consumers.start().finish(-signal.SIGKILL)
        expire_leases()
    consumers.start()
    assert (consumers.handled(1), ParkedEvent.objects.get().reason) == ([1], "crashed")


def test_event_larger_than_a_statement_is_deferred_whole(use_database, each_broker, make_consumers, configure):
    use_database("mariadb")
    configure(MAX_EVENT_BYTES=12_000_000)
    consumers = make_consumers(each_broker)
    consumers.queue()
    consumers.send(retries=1, after=0, padding="'" * 9_000_000)
    consumers.start()
    assert (consumers.handled(1), consumers.attempt_numbers()) == ([0], [1, 2])


def test_park_sets_an_event_aside_at_once_and_retry_spends_attempts(consumers):
    consumers.queue(max_attempts=3)
    consumers.send(park="the partner knows no such order")
    consumers.send(retries=99)
    consumers.send()
    consumers.start()
    assert (consumers.handled(1), consumers.attempts()) == ([2], [0, 1, 1, 1, 2])
    parked, exhausted = ParkedEvent.objects.order_by("pk")
    assert (parked.attempts, exhausted.attempts) == (1, 3)
    assert "the partner knows no such order" in parked.error


@pytest.mark.soak
def test_delay_doubles_up_to_max_retry_delay(consumers, flu_command):
    consumers.queue(retry_delay=DAY, max_retry_delay=3 * DAY)
    consumers.send(fail_until="never")
    consumers.start()
    for attempts, days in enumerate([1, 2, 3, 3], 1):
        row = wait_until(DeferredEvent.objects.filter(attempts=attempts, holder="").first)
        assert row.due == pytest.approx(time.time() + days * DAY, abs=600)
        flu_command("deferred", "run", "--all")


@pytest.mark.parametrize(
    ("options", "cap"), [({}, 300), ({"retry_delay": 900}, 900), ({"retry_delay": 9, "max_retry_delay": 2}, 2)]
)
def test_default_cap_gives_way_to_a_longer_first_delay(configure, options, cap):
    configure(QUEUES={"billing": options})
    queue = get_settings().queue("billing")
    assert retry_delay(10_000, queue.retry_delay, queue.max_retry_delay) == cap


@pytest.mark.parametrize("after", ["120", float("nan"), [1]])
def test_retry_refuses_what_is_no_time(after):
    with pytest.raises(flu.FluError, match="a number of seconds"):
        flu.Retry(after=after)
