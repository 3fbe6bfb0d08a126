"""An old event undoes no newer one, unless an operator asks for that."""

import time
from datetime import timedelta

import pytest
from django.core.management import CommandError
from django.utils import timezone

import flu_django as flu
from flu_django.consumers.queue import late
from flu_django.models import ParkedEvent, RecordedEvent
from flu_django.models.deferred import DeferredEvent
from tests.operations import rows
from tests.support.marks import first_database
from tests.support.waiting import wait_until

DAY = 86_400


def marks():
    return list(ParkedEvent.objects.order_by("pk").values_list("overtaken_by", flat=True))


@first_database
@pytest.mark.parametrize(
    "handlers", [{}, {"handlers": ["record_batch"], "subscribe": {"batch": 4}}], ids=["one", "batch"]
)
def test_after_five_attempts_an_event_holds_up_only_its_key(each_database, each_broker, make_consumers, kill, handlers):
    consumers = make_consumers(each_broker)
    consumers.queue(max_retry_delay=0.01, **handlers)
    consumers.send(key="a", fail_until="fixed")
    consumers.send(9, key=lambda number: "abc"[number % 3])
    process = consumers.start()
    assert consumers.handled(6) == [1, 2, 4, 5, 7, 8]
    assert [number for number in consumers.attempts() if number in (0, 1)][:5] == [0] * 5
    kill(process)
    consumers.start()
    consumers.send(6, key=lambda number: "abc"[number % 3])
    assert consumers.handled(10)[6:] == [10, 11, 13, 14]
    consumers.open("fixed")
    assert (consumers.handled(16)[10:], marks()) == ([0, 3, 6, 9, 12, 15], [])


def test_a_number_of_attempts_still_holds_up_the_whole_queue(consumers):
    consumers.queue(max_attempts=8)
    consumers.send(key="a", fail_until="never")
    consumers.send(key="b")
    consumers.start()
    assert (consumers.handled(1), consumers.attempts()) == ([1], [0] * 8 + [1])


@pytest.mark.soak
def test_handler_is_tried_for_a_day(consumers, flu_command):
    consumers.queue(retry_delay=600, max_retry_delay=4 * 3600)
    consumers.send(fail_until="never")
    consumers.start()
    delays = []
    while not marks():
        waiting = DeferredEvent.objects.filter(attempts=len(delays) + 1, holder="")
        if isinstance(row := wait_until(lambda: waiting.first() or marks()), DeferredEvent):  # noqa: B023
            delays.append(row.due - time.time())
            flu_command("deferred", "run", "--all")
    assert sum(delays[:-1]) < DAY < sum(delays)


@pytest.mark.parametrize("atomic", [True, False])
def test_retry_leaves_an_overtaken_event_unless_it_is_told_otherwise(consumers, flu_command, atomic):
    consumers.queue(max_attempts=1, subscribe={"atomic": atomic})
    consumers.send(3, key=lambda number: ["a", "b", None][number], fail_until="fixed")
    later, _ = consumers.send(2, key=lambda number: ["a", None][number - 3])
    flu.publish("work", {"number": 5}, key="b", emitter="another tenant")
    consumers.start()
    wait_until(lambda: 5 in consumers.handled() and marks() == [later.id, "", ""])
    consumers.open("fixed")
    assert "Would retry 2 parked events. Would keep 1" in flu_command("parked", "retry", "--all", "--dry-run")
    with pytest.raises(CommandError, match=r"Kept 1 parked event.*later event.*--overtaken"):
        flu_command("parked", "retry", "--all")
    assert "failed, overtaken" in flu_command("parked", "list")
    wait_until(lambda: consumers.attempts()[6:] == [1, 2])
    flu_command("parked", "retry", "--all", "--overtaken")
    wait_until(lambda: consumers.attempts()[6:] == [1, 2, 0] and not ParkedEvent.with_retried.exists())


@pytest.mark.parametrize(
    "handlers", [{}, {"handlers": ["record_batch"], "subscribe": {"batch": 4}}], ids=["one", "batch"]
)
def test_retry_that_is_overtaken_in_its_queue_is_parked_again(consumers, flu_command, handlers):
    consumers.queue(max_attempts=1, **handlers)
    consumers.send(key="a", fail_until="fixed")
    process = consumers.start()
    wait_until(marks)
    process.terminate()
    process.finish()
    consumers.open("fixed")
    (later,) = consumers.send(key="a")
    flu_command("parked", "retry", "--all")
    assert marks() == []
    consumers.send(key="b")
    consumers.start()
    assert (consumers.handled(2), marks(), ParkedEvent.with_retried.count()) == ([1, 2], [later.id], 1)
    assert "the handler failed" in ParkedEvent.objects.get().error


def test_events_that_all_failed_are_retried_in_order_though_another_handler_had_them(consumers, flu_command):
    consumers.queue(handlers=["record", "succeed"], max_attempts=1)
    first, _ = consumers.send(2, key="a", fail_until="fixed")
    consumers.start()
    consumers.handled(2)
    flu_command("parked", "retry", first.id)
    wait_until(lambda: consumers.attempts() == [0, 1, 0] and marks() == ["", ""])
    consumers.open("fixed")
    flu_command("parked", "retry", "--all")
    assert (consumers.handled(2, handler="record"), marks()) == ([0, 1], [])


def test_event_is_overtaken_by_one_for_another_handler(consumers):
    queue = consumers.queue(max_attempts=1)
    consumers.subscribe(queue, "succeed", name="undo")
    consumers.send(key="a", fail_until="never")
    (later,) = consumers.send(key="a", name="undo")
    consumers.start()
    wait_until(lambda: marks() == [later.id])


def test_event_that_an_operator_parks_is_overtaken_by_those_behind_it(consumers, flu_command):
    consumers.queue()
    (first,) = consumers.send(key="a", retries=1, after=DAY)
    (later,) = consumers.send(key="a")
    consumers.start()
    consumers.deferred(2)
    flu_command("deferred", "park", first.id)
    wait_until(lambda: marks() == [later.id])


def test_overtaken_event_that_fails_again_keeps_its_mark(consumers, flu_command):
    consumers.queue(max_attempts=1)
    consumers.send(key="a", fail_until="never")
    (later,) = consumers.send(key="a")
    consumers.start()
    wait_until(lambda: marks() == [later.id])
    flu_command("parked", "retry", "--all", "--overtaken")
    wait_until(lambda: consumers.attempts() == [0, 1, 0] and marks() == [later.id])


@pytest.mark.soak
@pytest.mark.parametrize("message", ["original", "retry"])
def test_overtaken_event_that_the_broker_delivers_again_is_not_handled(consumers, flu_command, kill, message):
    consumers.queue(max_attempts=1)
    consumers.send(key="a", fail_until="fixed")
    if message == "retry":
        process = consumers.start()
        wait_until(marks)
        process.terminate()
        process.finish()
    (later,) = consumers.send(key="a")
    flu_command("parked", "retry", "--all")
    consumers.send(key="b", crash=True)
    (process := consumers.start()).wait()
    kill(process)
    consumers.open("fixed")
    consumers.start()
    wait_until(lambda: consumers.attempts().count(2) >= 2)
    assert (consumers.handled(key="a"), marks()[0]) == ([1], later.id)


def test_replay_does_not_handle_an_overtaken_event(consumers, configure, flu_command):
    configure(HISTORY_DAYS=30)
    queue = consumers.queue(max_attempts=1)
    consumers.send(key="a", fail_until="fixed")
    (later,) = consumers.send(key="a")
    consumers.start()
    wait_until(lambda: marks() == [later.id] and RecordedEvent.objects.count() == 2)
    consumers.open("fixed")
    flu_command("replay", "--queue", queue, "--since", "1h")
    consumers.send(key="b")
    consumers.handled(1, key="b")
    assert (consumers.handled(key="a"), marks()) == ([1], [later.id])


@pytest.mark.soak
def test_retry_that_an_operator_parks_before_its_turn_keeps_its_mark(consumers, flu_command):
    consumers.queue()
    consumers.send(key="x", retries=1, after=9999)
    consumers.send(key="a")
    process = consumers.start()
    consumers.deferred(2)
    process.terminate()
    process.finish()
    flu_command("deferred", "park", "--all")
    ParkedEvent.objects.filter(key="x").delete()
    (later,) = consumers.send(key="a")
    consumers.send(key="y", retries=1, after=9999)
    flu_command("parked", "retry", "--all")
    consumers.start()
    consumers.deferred(2)
    flu_command("deferred", "park", "--all")
    assert list(ParkedEvent.with_retried.filter(key="a").values_list("overtaken_by", "retried_at")) == [
        (later.id, None)
    ]


def test_retry_that_never_has_its_turn_is_listed_again(each_database):
    lost, _, _ = rows.parked(), rows.parked(), (erased := rows.parked())
    ParkedEvent.objects.filter(pk=erased.pk).update(body=b"")
    ParkedEvent.objects.update(retried_at=timezone.now())
    ParkedEvent.with_retried.filter(pk__in=[lost.pk, erased.pk]).update(retried_at=timezone.now() - timedelta(days=99))
    late.prune()
    assert (ParkedEvent.objects.get(), ParkedEvent.with_retried.count()) == (lost, 2)
