"""Handlers that take a list of events."""

import signal

import pytest

from flu_django.models import ParkedEvent
from flu_django.models.consumers import HandledEvent
from tests.support.waiting import wait_until


@pytest.mark.parametrize("handler", ["record_batch", "record_batch_async"])
def test_batches_fill_past_the_prefetch_and_the_last_does_not_wait_to(consumers, handler):
    consumers.queue(handlers=[handler], subscribe={"batch": 200})
    consumers.send(650, key=str)
    consumers.start()
    assert consumers.handled(650) == list(range(650))
    assert max(map(len, consumers.notes("batch"))) == 200
    assert HandledEvent.objects.count() == 650
    consumers.send()
    assert consumers.handled(651) and consumers.notes("batch")[-1] == [650]


def test_batch_leaves_out_what_was_handled_and_what_it_holds_twice(each_database, each_broker, make_consumers):
    consumers = make_consumers(each_broker)
    each_broker.watch()
    queue = consumers.queue(handlers=["record_batch"], subscribe={"batch": 4})
    consumers.send(3)
    each_broker.take(3)
    for message in each_broker.messages:
        each_broker.send(message.body, queue)
    wait_until(lambda: consumers.ready(queue) == 6)
    consumers.send(2)
    consumers.start()
    assert consumers.handled(5) == consumers.attempts() == [0, 1, 2, 3, 4]


def test_failing_batch_is_split_and_only_the_guilty_event_spends_attempts(consumers):
    consumers.queue(handlers=["record_batch"], subscribe={"batch": 64}, max_attempts=2)
    consumers.send(40)
    (guilty,) = consumers.send(fail_until="never")
    consumers.send(23)
    consumers.start()
    assert consumers.handled(63) == [*range(40), *range(41, 64)]
    row = ParkedEvent.objects.get()
    assert (row.event_id, row.attempts, HandledEvent.objects.count()) == (guilty.id, 2, 63)
    assert [number for number, attempt in consumers.notes("record") if attempt > 1] == [40]
    assert consumers.notes("batch").count([40]) == 2 and len(consumers.notes("batch")) < 20


def test_guilty_event_holds_up_its_own_key_alone(consumers, flu_command):
    consumers.queue(handlers=["record_batch"], subscribe={"batch": 50}, concurrency=2)
    consumers.send(10, key=lambda number: f"k{number % 5}")
    consumers.send(key="k0", retries=1, after=86400)
    consumers.send(89, key=lambda number: f"k{number % 5}")
    consumers.start()
    consumers.handled(82)
    assert (len(consumers.deferred(18)), consumers.handled(key="k0")) == (18, [0, 5])
    flu_command("deferred", "run", "--all")
    consumers.assert_once_and_in_order(100)


def test_batch_does_not_pass_an_event_of_another_handler(consumers, flu_command):
    queue = consumers.queue(handlers=["record_batch"], subscribe={"batch": 50})
    consumers.subscribe(queue, "refund", name="refund")
    flu_command("declare")
    for name in ("work", "refund", "work"):
        consumers.send(3, name=name)
    consumers.start()
    assert consumers.handled(9) == list(range(9))


def test_single_handler_beside_a_batch_handler_sees_each_event_once_and_in_order(consumers):
    queue = consumers.queue(handlers=["succeed_batch"], subscribe={"batch": 50, "atomic": False})
    consumers.subscribe(queue, "record", name="work")
    consumers.send(5)
    consumers.send(retries=2)
    consumers.send(14)
    consumers.start()
    assert consumers.handled(20, handler="record") == consumers.handled(20, handler="succeed") == list(range(20))


@pytest.mark.soak
def test_event_that_kills_its_worker_is_found_in_a_batch(consumers, expire_leases):
    consumers.queue(handlers=["record_batch"], subscribe={"batch": 50}, max_attempts=1)
    consumers.send(5)
    (poison,) = consumers.send(crash=True)
    consumers.send(5)
    for _ in range(3):
        consumers.start().finish(-signal.SIGKILL)
        expire_leases()
    consumers.start()
    assert consumers.handled(10) == [*range(5), *range(6, 11)]
    assert (ParkedEvent.objects.get().event_id, ParkedEvent.objects.get().reason) == (poison.id, "crashed")
