"""Consumers on Redis, and on the other transports that kombu emulates."""

import pytest

from flu_django.consumers.queue.lag import list_queues
from flu_django.models import ParkedEvent
from flu_django.workers.registry import list_workers
from tests.support import servers
from tests.support.waiting import wait_until


def stop(process):
    process.terminate()
    return process.finish()


@pytest.mark.parametrize("transport", ["filesystem", "redis"])
def test_other_transports_handle_retry_and_park(database, use_broker, make_consumers, configure, tmp_path, transport):
    broker = use_broker(servers.require("redis") if transport == "redis" else "memory://")
    consumers = make_consumers(broker)
    if transport == "filesystem":
        broker.url = f"filesystem://{tmp_path}"
        configure(BROKER_URL=broker.url)
    consumers.queue(max_attempts=2)
    broker.url = "memory://" if transport == "filesystem" else broker.url
    consumers.send(5)
    consumers.send(fail_until="never")
    consumers.send(5)
    process = consumers.start()
    assert consumers.handled(10) == [0, 1, 2, 3, 4, 6, 7, 8, 9, 10]
    assert ParkedEvent.objects.get().attempts == 2
    wait_until(lambda: list_queues()[0].waiting == 0)
    assert "waits for the broker" not in stop(process)


def test_event_that_a_killed_consumer_held_on_redis_comes_back(database, use_broker, make_consumers, configure):
    consumers = make_consumers(use_broker(servers.require("redis")))
    configure(BROKER_OPTIONS={"transport_options": {"visibility_timeout": 2}})
    consumers.queue(ordered=False)
    consumers.send(wait_for="go")
    process = consumers.start()
    wait_until(consumers.attempts)
    process.kill()
    process.wait()
    consumers.open("go")
    consumers.start()
    assert consumers.handled(1) == [0]


def test_redis_defers_and_retries_one_handler_too(database, use_broker, make_consumers, flu_command):
    consumers = make_consumers(use_broker(servers.require("redis")))
    consumers.queue(handlers=["record", "refund"], concurrency=2, max_attempts=1)
    consumers.send(key="a", fail_until="fixed")
    consumers.start()
    wait_until(lambda: ParkedEvent.objects.count() == 2)
    consumers.open("fixed")
    flu_command("parked", "retry", "--handler", "tests.consumers.handlers.record")
    consumers.send(key="a")
    assert (consumers.handled(1, handler="refund"), consumers.handled(handler="record")) == ([1], [0, 1])


def test_age_is_unknown_where_the_broker_cannot_show_it(database, use_broker, make_consumers, flu_command, status):
    consumers = make_consumers(use_broker(servers.require("redis")))
    flu_command("pause", consumers.queue())
    consumers.send(3)
    consumers.start()
    wait_until(lambda: any(worker.report["lag"] for worker in list_workers()))
    shown = status("--json")
    assert (shown["queues"][0]["waiting"], shown["queues"][0]["age"], shown["ok"]) == (3, None, False)
