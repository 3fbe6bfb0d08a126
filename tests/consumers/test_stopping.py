"""Drain, pause and lag."""

import json
import re
from datetime import datetime

import pytest

from flu_django.conf import get_settings
from flu_django.consumers.queue.lag import list_queues
from flu_django.workers.registry import list_workers
from tests.support.waiting import wait_until


def status(queue):
    return next(each for each in list_queues() if each.name == queue)


@pytest.mark.parametrize("ordered", [True, False])
def test_unstarted_events_go_back_at_once_and_the_running_one_finishes(consumers, ordered):
    queue, in_database = consumers.queue(ordered=ordered), get_settings().in_database
    consumers.send(wait_for="go")
    consumers.send(9)
    process = consumers.start()
    # From the table, a worker that competes takes only what it can start.
    wait_until(lambda: consumers.attempts() and consumers.ready(queue) == (9 if in_database and not ordered else 0))
    process.terminate()
    process.wait_for_output("Stopping")
    # To keep its place in a broker, the running one goes too.
    wait_until(lambda: consumers.ready(queue) == 9 + (ordered and not in_database))
    consumers.open("go")
    process.finish()
    assert (consumers.handled(), list_workers()) == ([0], [])
    consumers.start()
    assert sorted(consumers.handled(10)) == sorted(consumers.attempts()) == list(range(10))


@pytest.mark.soak
def test_three_stuck_queues_share_one_deadline_and_their_events_come_round_again(consumers):
    queues = [consumers.queue(name) for name in "abc"]
    for name in "abc":
        consumers.send(name=name, key=name, wait_for="go")
        consumers.send(name=name, key="other " + name)
        consumers.send(name=name, key=name)
    process = consumers.start(flu={"SHUTDOWN_TIMEOUT": 3})
    wait_until(lambda: len(consumers.attempts()) == 3)
    process.terminate()
    output = process.finish(1)
    assert all(f"Stranded in {queue!r}: 1." in output for queue in queues)
    # By the process's own log: had the queues been drained in turn, their leases would go 3 s apart.
    moments = [
        datetime.fromisoformat(text) for text in re.findall(r"^(\S+ \S+) INFO The consumer gives up", output, re.M)
    ]
    assert len(moments) == 3 and (max(moments) - min(moments)).total_seconds() < 3
    consumers.open("go")
    consumers.start()
    consumers.assert_once_and_in_order(9)


@pytest.mark.soak
def test_hung_broker_does_not_keep_a_consumer_from_stopping(consumers, proxy):
    queue = consumers.queue()
    # The shortest deadline that keeps the usual time for giving up leases.
    process = consumers.start(flu={"SHUTDOWN_TIMEOUT": 4, "TIMEOUT": 600})
    wait_until(lambda: consumers.subscribers(queue))
    proxy.hang()
    process.terminate()
    process.finish()
    assert list_workers() == []


def test_pause_outlives_a_restart_and_lag_rises_through_it(consumers, flu_command):
    queue = consumers.queue()
    process = consumers.start()
    consumers.send()
    consumers.handled(1)
    assert "Paused" in flu_command("pause", queue)
    wait_until(lambda: consumers.subscribers(queue) == 0)
    process.terminate()
    process.finish()

    process = consumers.start()
    consumers.send(5, wait_for="go")
    first = wait_until(lambda: (seen := status(queue)).waiting == 5 and seen)
    consumers.send(5)
    later = wait_until(lambda: (seen := status(queue)).waiting == 10 and seen.age > first.age + 1 and seen)
    assert (later.paused, consumers.attempts()) == (True, [0])

    assert "Resumed" in flu_command("resume", queue)
    # An earlier reading may miss an event that is on its way from the broker.
    wait_until(lambda: consumers.held(process, queue) == 10)
    stuck = wait_until(lambda: (seen := status(queue)).age > later.age and seen)  # In the long handler now.
    assert stuck.waiting == 10
    (shown,) = json.loads(flu_command("status", "--json"))["queues"]
    assert (shown["name"], shown["waiting"], shown["paused"]) == (queue, 10, False)

    consumers.open("go")
    wait_until(lambda: (status(queue).waiting, status(queue).age) == (0, 0))
    assert consumers.handled() == list(range(11))


def test_stuck_async_handler_does_not_keep_the_process_alive(consumers):
    consumers.queue(handlers=["record_async"])
    consumers.send(wait_for="never")
    process = consumers.start(flu={"SHUTDOWN_TIMEOUT": 1})
    wait_until(consumers.attempts)
    process.terminate()
    assert "Stranded" in process.finish(1)


def test_standby_takes_a_released_queue_while_another_still_drains(consumers):
    for name in "ab":
        consumers.queue(name)
    consumers.send(name="a", wait_for="go")
    preferred = consumers.start("--priority", "5", flu={"SHUTDOWN_TIMEOUT": 600})
    wait_until(consumers.attempts)
    standby = consumers.start()
    wait_until(lambda: len(list_workers()) == 2)
    preferred.terminate()
    preferred.wait_for_output("gives up")
    consumers.send(name="b")
    assert (consumers.handled(1, pid=standby.pid), preferred.poll()) == ([1], None)
