"""What an operator is told of a queue: the truth, or that it is unknown."""

import contextlib
import re
import time

import pytest

from flu_django.broker.families import open_queue
from flu_django.conf import get_settings
from flu_django.workers.registry import list_workers
from tests.support.waiting import wait_until


def send_old(consumers, monkeypatch, count, seconds, **data):
    with monkeypatch.context() as patch:
        patch.setattr(time, "time_ns", lambda real=time.time_ns: real() - seconds * 10**9)
        consumers.send(count, **data)


@pytest.mark.soak
def test_consumer_that_starts_during_a_pause_gives_the_events_age(rabbit, consumers, flu_command, status, monkeypatch):
    queue = consumers.queue()
    send_old(consumers, monkeypatch, 3, seconds=77)
    flu_command("pause", queue)
    consumers.start()
    wait_until(lambda: any(worker.report["lag"] for worker in list_workers()))
    (shown,) = status("--json")["queues"]
    assert shown["waiting"] == 3 and 77 <= shown["age"] < 177
    flu_command("resume", queue)
    assert consumers.handled(3) == [0, 1, 2]


@pytest.mark.soak
def test_look_that_showed_no_event_is_taken_again(rabbit, consumers, flu_command, status, monkeypatch):
    queue = consumers.queue(type="classic")  # It also counts a subscriber that waits for its turn.
    send_old(consumers, monkeypatch, 3, seconds=77)
    flu_command("pause", queue)
    with contextlib.closing(open_queue([consumers.broker.url], get_settings(), queue)) as frozen:
        frozen.consume(priority=0, prefetch=1, batch=1)  # The broker gives events to nobody else meanwhile.
        consumers.start()
        wait_until(lambda: consumers.subscribers(queue) == 2)
        wait_until(lambda: consumers.subscribers(queue) == 1)
    assert wait_until(lambda: status("--json")["queues"][0]["age"]) >= 77


def test_paused_queue_without_a_consumer_is_shown_with_its_depth(consumers, flu_command, status):
    queue = consumers.queue()
    consumers.send(3)
    flu_command("pause", queue)
    assert "Nothing needs an operator" not in status()
    shown = status("--json")
    assert ([problem["code"] for problem in shown["problems"]], shown["queues"][0]["waiting"]) == ([], 3)
    (problem,) = status("--json", "--max-lag-age=0")["problems"]
    assert problem["code"] == ("paused" if shown["queues"][0]["age"] is None else "lag")  # Only the database knows it.
    assert 0 <= shown["queues"][0]["paused_for"] < 60
    assert re.search(r"has been paused for \d+ s, and holds 3 events", status())


def test_paused_queue_is_shown_also_where_nothing_is_wrong(consumers, flu_command):
    flu_command("pause", consumers.queue())
    assert "and holds 0 events" in (printed := flu_command("status")) and "Nothing needs" not in printed


def test_standby_does_not_lower_the_age(rabbit, consumers, status, monkeypatch):
    consumers.queue(prefetch=1)
    send_old(consumers, monkeypatch, 3, seconds=77, wait_for="go")
    consumers.start()
    consumers.start()
    wait_until(lambda: sum(bool(worker.report["lag"]) for worker in list_workers()) == 2)
    assert wait_until(lambda: status("--json")["queues"][0]["age"]) >= 77
    (standby,) = (worker for worker in list_workers() if worker.state == "standby")
    assert [reading["age"] for reading in standby.report["lag"].values()] == [None]
