"""Order, retries, priority and hand-overs."""

import random
import signal

import pytest

from flu_django.models import ParkedEvent
from flu_django.models.workers import WorkerRecord
from flu_django.workers.registry import list_workers
from tests.support.private_rabbitmq import PrivateRabbitMQ
from tests.support.waiting import wait_until


def five_keys(number):
    return f"key:{number % 5}"


def states():
    return {worker.pid: worker.state for worker in list_workers()}


def test_keys_run_side_by_side_and_a_failing_one_is_retried_in_place(consumers):
    consumers.queue(concurrency=3, max_attempts=1000, retry_delay=0.001)
    consumers.send(key="slow", wait_for="go")
    consumers.send(key="failing", fail_until="go")
    consumers.send(key="slow")
    consumers.send(key="failing")
    consumers.send(20, key="free")
    consumers.start()
    assert consumers.handled(20) == list(range(4, 24))
    wait_until(lambda: consumers.attempts().count(1) > 1)
    consumers.open("go")
    consumers.assert_once_and_in_order(24)


def test_single_handler_thread_keeps_the_whole_queues_order_through_a_retry(consumers):
    consumers.queue(max_attempts=1000)
    consumers.send(key="first", fail_until="go")
    consumers.send(5, key=five_keys)
    consumers.start()
    wait_until(lambda: len(consumers.attempts()) > 2)
    consumers.open("go")
    assert consumers.handled(6) == list(range(6))


@pytest.mark.soak
@pytest.mark.parametrize("queue_type", ["quorum", "classic"])
def test_look_at_a_paused_queues_first_event_keeps_the_order_of_those_given_back(
    rabbit, consumers, flu_command, queue_type
):
    queue = consumers.queue(type=queue_type)
    consumers.send(6, wait_for="go")
    process = consumers.start()
    wait_until(consumers.attempts)
    flu_command("pause", queue)
    process.wait_for_output("is paused")
    consumers.open("go")

    def has_looked():
        reading = consumers.reading(process, queue)
        return reading and (reading["ready"], reading["held"], reading["age"] is None) == (5, 0, False)

    wait_until(has_looked)
    flu_command("resume", queue)
    assert consumers.handled(6) == list(range(6))


def test_retries_on_an_unordered_queue_hold_up_nothing_even_past_the_prefetch(consumers):
    consumers.queue(ordered=False, prefetch=4, retry_delay=300)
    consumers.send(20, fail_until="never")
    consumers.send(3)
    consumers.start()
    assert consumers.handled(3) == [20, 21, 22]


@pytest.mark.soak
@pytest.mark.parametrize("queue_type", ["quorum", "classic"])
def test_order_holds_through_hand_overs_by_priority(consumers, queue_type):
    consumers.queue(type=queue_type, concurrency=3)
    consumers.send(1500, key=five_keys, work=0.03)
    low = consumers.start()
    consumers.handled(10)
    high = consumers.start("--priority", "5")
    consumers.handled(10, pid=high.pid)
    wait_until(lambda: states() == {high.pid: "active", low.pid: "standby"})
    before = len(consumers.handled(pid=low.pid))
    high.terminate()
    high.finish()
    consumers.send(10, key=five_keys)
    consumers.assert_once_and_in_order(1510)
    assert len(consumers.handled(pid=low.pid)) > before


@pytest.mark.soak
def test_lower_priority_on_an_unordered_queue_gets_only_the_overflow(consumers):
    queue = consumers.queue(ordered=False, prefetch=2, concurrency=2)
    high = consumers.start("--priority", "5")
    wait_until(lambda: consumers.subscribers(queue) == 1)  # A worker takes seconds to notice one that starts later.
    low = consumers.start()
    wait_until(lambda: consumers.subscribers(queue) == 2)
    consumers.send(2, wait_for="go")
    wait_until(lambda: len(consumers.attempts()) == 2)
    consumers.send()
    assert consumers.handled(1, pid=low.pid) == [2]
    consumers.open("go")
    assert sorted(consumers.handled(2, pid=high.pid)) == [0, 1]


@pytest.mark.soak
def test_successor_does_not_pass_the_events_of_a_frozen_worker(consumers):
    consumers.queue(prefetch=10)
    frozen = consumers.start()
    consumers.send(300, key="one", work=0.01)
    consumers.handled(5)
    frozen.send_signal(signal.SIGSTOP)
    successor = consumers.start()
    wait_until(lambda: states().get(successor.pid) == "active")
    heartbeat = WorkerRecord.objects.filter(pid=successor.pid).values_list("heartbeat_at")
    first = heartbeat.get()
    wait_until(lambda: heartbeat.get() != first)  # It has had its chance to take events.
    frozen.send_signal(signal.SIGCONT)
    consumers.assert_once_and_in_order(300)


@pytest.mark.soak
def test_kills_in_mid_handler_leave_each_effect_once_and_in_order(consumers, kill):
    consumers.queue(concurrency=3)
    consumers.send(400, key=five_keys, work=0.002)
    chance = random.Random(1)
    for _ in range(4):
        process = consumers.start()
        consumers.handled(len(consumers.handled()) + chance.randint(1, 40))
        kill(process)
    consumers.start()
    consumers.assert_once_and_in_order(400)
    assert not ParkedEvent.objects.exists()


@pytest.mark.soak
def test_broker_restart_leaves_each_effect_once_and_in_order(database, use_broker, make_consumers, tmp_path):
    with PrivateRabbitMQ(tmp_path / "rabbitmq") as group:
        node = group.node().start()
        consumers = make_consumers(broker := use_broker(node.url, removed=False))
        queue = consumers.queue(concurrency=3)
        consumers.send(600, key=five_keys, work=0.005)
        wait_until(lambda: node.has_saved(queue))
        process = consumers.start()
        consumers.handled(50)
        broker.connection.release()
        node.kill()
        process.wait_for_output("waits for the broker")
        node.start()
        consumers.assert_once_and_in_order(600)


def test_consumer_comes_back_after_a_cut_link_and_a_deleted_queue(consumers, rabbit, proxy):
    queue = consumers.queue()
    process = consumers.start()
    consumers.send()
    consumers.handled(1)
    proxy.cut()
    consumers.send()
    consumers.handled(2)
    rabbit.channel.queue_delete(queue)
    wait_until(lambda: process.output.count("Serving queue") == 3)
    consumers.send()
    assert consumers.handled(3) == [0, 1, 2]


@pytest.mark.soak
def test_heartbeats_go_on_during_a_long_handler(rabbit, consumers):
    consumers.queue()
    process = consumers.start(flu={"BROKER_OPTIONS": {"heartbeat": 1}})
    consumers.send(work=4)
    consumers.send()
    assert consumers.handled(2) == consumers.attempts() == [0, 1]
    assert "waits for the broker" not in process.output
