"""Consumers on Redis, and on the other transports that kombu emulates."""

import signal
import time

import kombu
import pytest
import redis

from flu_django.broker.families import open_queue
from flu_django.broker.virtual import holding
from flu_django.conf import get_settings
from flu_django.consumers.queue.lag import list_queues
from flu_django.events import wire
from flu_django.exceptions import OutageError
from flu_django.models import ParkedEvent
from tests.support import servers
from tests.support.waiting import wait_until


def stop(process):
    process.terminate()
    return process.finish()


@pytest.fixture
def server(start_redis):
    with redis.Redis("127.0.0.1", port := start_redis('save ""').port) as client:
        client.port = port
        yield client


@pytest.fixture
def consumers(database, server, use_broker, make_consumers):
    return make_consumers(use_broker(f"redis://127.0.0.1:{server.port}/0", removed=False))


@pytest.fixture
def connect():
    """Gives a link to a queue, as a worker has one. With a `batch`, it consumes."""
    links = []

    def run(queue, batch=0):
        links.append(link := open_queue(get_settings().broker_urls, get_settings(), queue))
        if batch:
            link.consume(priority=0, prefetch=1, batch=batch)
        return link

    yield run
    for link in links:
        link.drop()


def numbers(deliveries):
    return [wire.decode(delivery.body).data["number"] for delivery in deliveries]


def flags(deliveries):
    return [delivery.redelivered for delivery in deliveries]


@pytest.mark.soak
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


def test_redis_defers_and_retries_one_handler_too(consumers, flu_command):
    consumers.queue(handlers=["record", "refund"], concurrency=2, max_attempts=1)
    consumers.send(key="a", fail_until="fixed")
    consumers.start()
    wait_until(lambda: ParkedEvent.objects.count() == 2)
    consumers.open("fixed")
    flu_command("parked", "retry", "--handler", "tests.consumers.handlers.record")
    consumers.send(key="a")
    assert (consumers.handled(1, handler="refund"), consumers.handled(handler="record")) == ([1], [0, 1])


@pytest.mark.parametrize("ending", ["kill", "stop", "freeze"])
def test_successor_goes_on_in_order(consumers, server, kill, expire_leases, ending):
    queue = consumers.queue(concurrency=4)
    consumers.send(key="a", wait_for="go")
    consumers.send(11, key="a")
    first = consumers.start(constants={"worker.schedule.CROWDING_SECONDS": 1000})
    wait_until(consumers.attempts)
    if ending == "kill":
        kill(first)
    else:
        first.send_signal(signal.SIGTERM if ending == "stop" else signal.SIGSTOP)
    if ending == "stop":
        wait_until(lambda: consumers.ready(queue) == 12)
    consumers.open("go")
    expire_leases()
    (holder,) = server.zrange(f"flu_holders.{queue}", 0, -1) or [None]
    consumers.start()
    if ending == "freeze":  # Its successor waits for the open transaction of the first event.
        wait_until(lambda: server.zrange(f"flu_holders.{queue}", 0, -1) not in ([], [holder]))
        first.send_signal(signal.SIGCONT)
    consumers.assert_once_and_in_order(12)
    wait_until(lambda: not server.exists(queue, f"flu_held.{queue}"))


@pytest.mark.soak
def test_event_that_kills_its_worker_is_parked(consumers, kill):
    consumers.queue(max_attempts=3)
    consumers.send(crash=True)
    consumers.send()
    for _ in range(3):
        (process := consumers.start()).finish(-signal.SIGKILL)
        kill(process)
    consumers.start()
    assert (consumers.handled(1), ParkedEvent.objects.get().reason) == ([1], "crashed")


@pytest.mark.soak
def test_pause_keeps_order_and_gives_the_true_age(consumers, flu_command, status, monkeypatch):
    queue = consumers.queue(concurrency=4)
    with monkeypatch.context() as patch:
        patch.setattr(time, "time_ns", lambda real=time.time_ns: real() - 77 * 10**9)
        consumers.send(key="a", wait_for="go")
        consumers.send(key="a")
    consumers.send(8, key="a")
    process = consumers.start(constants={"worker.schedule.CROWDING_SECONDS": 1000})
    wait_until(consumers.attempts)
    flu_command("pause", queue)
    process.wait_for_output("is paused")
    consumers.open("go")
    wait_until(lambda: consumers.reading(process, queue).get("ready") == 9)
    (shown,) = status("--json")["queues"]
    assert shown["waiting"] == 9 and 77 <= shown["age"] < 177
    flu_command("resume", queue)
    consumers.assert_once_and_in_order(10)


@pytest.mark.parametrize("way", ["plain", "prefix", "sentinel"])
def test_former_holder_can_neither_take_nor_ack(consumers, server, connect, configure, start_redis, way):
    options = {} if way == "plain" else {"global_keyprefix": "shop:"}
    if way == "sentinel":
        sentinel = start_redis(f"sentinel monitor main 127.0.0.1 {server.port} 1", "--sentinel")
        consumers.broker.url, options["master_name"] = f"sentinel://127.0.0.1:{sentinel.port}/0", "main"
    configure(BROKER_URL=consumers.broker.url, BROKER_OPTIONS={"transport_options": options})
    server.flushall()
    queue = consumers.queue()
    consumers.send(15)
    held = (former := connect(queue, batch=12)).receive(0)
    taken = connect(queue, batch=13).receive(0)
    assert (numbers(taken), flags(held), flags(taken)) == (list(range(13)), [False] * 12, [True] * 12 + [False])
    assert taken[0].routing_key == held[0].routing_key != ""
    former.ack(held[:5])
    former.give_back(held[5:7])
    with pytest.raises(OutageError, match="no longer counts this worker"):
        former.receive(0)
    former.close()
    assert connect(queue).depth() == 2
    assert numbers(connect(queue, batch=99).receive(0)) == list(range(15))
    assert all(key.startswith(options.get("global_keyprefix", "").encode()) for key in server.scan_iter())


def test_unordered_queue_takes_from_the_dead_and_not_from_the_slow(consumers, connect, monkeypatch):
    monkeypatch.setattr(holding, "SILENCE_SECONDS", 1)
    queue = consumers.queue(ordered=False)
    consumers.send(3)
    slow, dead = connect(queue, batch=1), connect(queue, batch=2)
    held = slow.receive(0)
    assert (numbers(held), numbers(dead.receive(0))) == ([0], [1, 2])
    slow.cancel()  # As a worker does that is told to stop.
    other = connect(queue, batch=9)
    returned = wait_until(lambda: slow.receive(0) or other.receive(0))
    assert (numbers(returned), flags(returned)) == ([1, 2], [True, True])
    slow.ack(held)
    other.give_back(returned)
    assert numbers(other.receive(0)) == [1, 2]


def test_what_the_last_consumer_held_is_counted_and_seen(consumers, connect, monkeypatch):
    monkeypatch.setattr(holding, "SILENCE_SECONDS", 1)
    queue = consumers.queue(ordered=False)
    consumers.send(3)
    first, _ = connect(queue, batch=2).receive(0)
    link = connect(queue)
    wait_until(lambda: link.depth() == 3)
    assert link.peek(1) == link.peek(1) == first.body


def test_priority_lists_are_read_and_keep_their_order(consumers, connect):
    queue = consumers.queue()
    for priority in (9, 3, 0):
        kombu.Producer(consumers.broker.channel).publish(str(priority), queue, priority=priority)
    assert [each.body for each in connect(queue, batch=2).receive(0)] == [b"0", b"3"]
    assert [each.body for each in connect(queue, batch=9).receive(0)] == [b"0", b"3", b"9"]


def test_what_an_earlier_release_held_comes_back_first(consumers, server, connect):
    queue, other = consumers.queue(), consumers.queue("other")
    consumers.send(4)
    consumers.send(name="other")
    for name in (queue, queue, queue, other):
        connect(name)._channel.basic_get(name)  # So did that release take a message.
    taken = connect(queue, batch=9).receive(0)
    assert (numbers(taken), flags(taken)) == ([0, 1, 2, 3], [True, True, True, False])
    assert server.hlen("flu_unacked") == 1


def test_call_that_is_sent_twice_takes_its_messages_once(consumers, connect):
    queue = consumers.queue()
    consumers.send(4)
    link = connect(queue, batch=2)
    link._holder._run("take", 0, 2)
    assert (numbers(link.receive(0)), link.depth()) == ([0, 1], 2)


def test_full_redis_is_drained_and_what_is_no_message_is_parked(consumers, server):
    queue = consumers.queue()
    server.lpush(queue, b"\xff", "{}", '{"properties": 1}')
    consumers.send(2)
    server.config_set("maxmemory", 1)
    consumers.start()
    assert (consumers.handled(2), ParkedEvent.objects.count()) == ([0, 1], 3)
