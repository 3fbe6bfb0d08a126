"""This project's queues come before its events, come back by themselves, and a gap is reported."""

import contextlib
import json
import re
import shlex
import signal

import pytest
import redis
from django.core.management import CommandError

import flu_django as flu
from flu_django.delivery import routing
from flu_django.events.wire import decode
from flu_django.models.consumers import QueueBinding, Route
from tests.support import servers
from tests.support.waiting import wait_until

pytestmark = pytest.mark.usefixtures("database")

CONSUMER = """
    from flu_django.delivery import routing
    routing.CHECK_SECONDS = 0.2

    @flu.subscribe({queue!r}, kind="manual")
    def handle(event):
        print("Handled", event.name + ".", flush=True)

    django.core.management.call_command("flu", "consume")
"""


def subscribe(broker):
    flu.subscribe(queue := broker.name("own"), kind="manual", id="__main__.handle")(print)
    return queue


def names_in(broker, queue):
    """Through a consumer, since a queue with a single active one refuses basic.get."""
    assert flu.flush(30) == 0
    found, channel = [], broker.connection.channel()
    count = channel.queue_declare(queue, passive=True).message_count
    channel.basic_consume(queue, no_ack=True, callback=lambda message: found.append(decode(message.body).name))
    while len(found) < count:
        broker.connection.drain_events(timeout=30)
    channel.close()
    return found


@pytest.fixture
def gaps(flu_command):
    def read():
        with contextlib.suppress(CommandError):
            flu_command("status", "--json")
        return [each for each in json.loads(flu_command.out.getvalue())["problems"] if each["code"] == "routing_lost"]

    return read


@pytest.mark.parametrize("sender", ["the application", "a relay"])
def test_broker_that_comes_up_late_gets_the_queues_first(proxy, rabbit, configure, flu_command, gaps, sender):
    configure(DELIVERY="outbox" if sender == "a relay" else "direct")
    queue = subscribe(rabbit)
    proxy.refuse()
    flu.publish("early", {})
    proxy.heal()
    if sender == "a relay":
        flu_command("relay", "--once", "--database", "default")
    assert (names_in(rabbit, queue), gaps()) == (["early"], [])
    assert QueueBinding.objects.get().queue == queue


def test_sender_binds_again_before_it_sends_to_a_deleted_exchange(rabbit, gaps, flu_command, caplog):
    queue = subscribe(rabbit)
    flu.publish("before", {})
    assert flu.flush(30) == 0
    rabbit.channel.exchange_delete(rabbit.exchange)
    flu.publish("after", {})
    assert names_in(rabbit, queue) == ["before", "after"]
    (gap,) = gaps()
    assert "lost the exchange" in gap["text"] and "--accept-gaps" in gap["advice"]
    assert "had lost the exchange" in caplog.text
    with pytest.raises(CommandError):
        flu_command("doctor")
    assert "lost the exchange" in flu_command.out.getvalue()
    flu_command("declare")
    assert gaps()
    assert "Accepted 1 gap" in flu_command("declare", "--accept-gaps")
    assert not gaps()


def test_project_with_no_queue_reports_a_lost_exchange_too(rabbit, configure, gaps, flu_command):
    flu.publish("before", {})
    assert flu.flush(30) == 0
    configure()
    rabbit.channel.exchange_delete(rabbit.exchange)
    with pytest.raises(CommandError):
        flu_command("doctor")  # Its own trial makes the exchange again.
    assert "Other services' queues" in gaps()[0]["advice"]


def test_loss_is_reported_although_a_stranger_has_made_the_exchange_again(rabbit, configure, gaps):
    queue = subscribe(rabbit)
    flu.publish("before", {})
    assert (flu.flush(30), gaps()) == (0, [])
    configure()
    rabbit.channel.exchange_delete(rabbit.exchange)
    rabbit.bind("stranger")
    flu.publish("after", {})
    assert names_in(rabbit, queue) == ["before", "after"]
    assert ["lost the exchange" in gap["text"] for gap in wait_until(gaps)] == [True]


def test_sender_alone_makes_a_deleted_queue_again(rabbit, gaps, monkeypatch):
    monkeypatch.setattr(routing, "CHECK_SECONDS", 0)
    queue = subscribe(rabbit)
    flu.publish("before", {})
    assert flu.flush(30) == 0
    rabbit.channel.queue_delete(queue)
    assert f"lost the queue {queue!r}" in wait_until(gaps)[0]["text"]
    flu.publish("after", {})
    assert names_in(rabbit, queue) == ["after"]


def clear_redis(broker, queue):
    """As `cache.clear()` does, but sparing the keys of other tests."""
    with redis.Redis.from_url(broker.url) as client:
        client.delete(*client.keys(f"*{broker.exchange}*"))


LOSSES = {
    "exchange": ("rabbitmq", lambda broker, queue: broker.channel.exchange_delete(broker.exchange)),
    "queue": ("rabbitmq", lambda broker, queue: broker.channel.queue_delete(queue)),
    "redis": ("redis", clear_redis),
}


@pytest.mark.parametrize("loss", LOSSES)
def test_consumer_binds_again_and_the_advised_command_fills_the_gap(
    use_broker, configure, processes, gaps, flu_command, loss
):
    server, lose = LOSSES[loss]
    broker = use_broker(servers.require(server))
    configure(HISTORY_DAYS=1)
    queue = broker.name("own")
    consumer = processes.script(CONSUMER.format(queue=queue))
    wait_until(Route.objects.filter(queue=queue).exists)
    flu.publish("before", {})  # This process knows of no queue, as another service's would not.
    consumer.wait_for_output("Handled before.")
    assert flu.flush(30) == 0
    consumer.send_signal(signal.SIGSTOP)
    lose(broker, queue)
    flu.publish("in the gap", {})
    assert flu.flush(30) == 0
    consumer.send_signal(signal.SIGCONT)
    (gap,) = wait_until(gaps)
    wait_until(lambda: flu.publish("after", {}) and "Handled after." in consumer.output)
    assert "in the gap" not in consumer.output

    flu_command("replay", "--queue", queue, "--name", "before")
    assert gaps()
    flu_command(*shlex.split(re.search("`python manage.py flu (replay .*?)`", gap["advice"])[1]))
    consumer.wait_for_output("Handled in the gap.")
    assert (gaps(), consumer.output.count("Handled before.")) == ([], 1)


@pytest.mark.soak
def test_binding_that_was_removed_comes_back(rabbit, processes):
    queue = rabbit.name("own")
    consumer = processes.script(CONSUMER.format(queue=queue))
    consumer.wait_for_output("Serving queue")
    rabbit.channel.queue_unbind(queue, rabbit.exchange, "new.*.manual.#")
    wait_until(lambda: flu.publish("after", {}) and "Handled after." in consumer.output)
