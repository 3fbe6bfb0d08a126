"""What the broker will not take costs only the guilty event."""

import kombu
import pytest
from django.db import transaction

import flu_django as flu
from flu_django.broker.amqp import frames
from flu_django.models import AbandonedEvent, OutboxEvent
from tests.support.private_rabbitmq import PrivateRabbitMQ
from tests.support.waiting import wait_until

pytestmark = pytest.mark.usefixtures("database")


def publish_around(name, data=None):
    with transaction.atomic():
        flu.publish("before", {})
        guilty = flu.publish(name, data or {})
        flu.publish("after", {})
    return guilty


def test_nacked_event_is_abandoned_after_three_attempts(rabbit):
    rabbit.refuse("*.*.*.nacked")
    guilty = publish_around("nacked")
    assert flu.flush(30) == 0
    row = AbandonedEvent.objects.get()
    assert (row.event_id, row.reason, row.attempts) == (guilty.id, "refused", 3)
    assert rabbit.names() == ["before", "nacked", "after"]
    # The queue that did have room got every attempt, and the same bytes each time.
    assert [message.body for message in rabbit.messages if message.event == guilty] == [bytes(row.body)] * 3


def test_refused_event_goes_out_once_the_broker_takes_it(rabbit):
    full = rabbit.refuse()
    flu.publish("nacked", {})
    wait_until(OutboxEvent.objects.filter(attempts=1).exists)
    rabbit.channel.queue_delete(full)
    assert (flu.flush(30), AbandonedEvent.objects.count()) == (0, 0)


@pytest.mark.soak
@pytest.mark.timeout(600)
def test_event_that_is_nacked_while_a_queue_has_no_leader_reaches_the_next_one(use_broker, configure, tmp_path):
    with PrivateRabbitMQ(tmp_path / "rabbitmq") as group:
        leader, survivor, voter = group.cluster(3)
        broker = use_broker(leader.url, removed=False)
        broker.channel.queue_delete(broker.queue)
        queue = broker.bind("quorum", **{"x-queue-type": "quorum"})
        broker.connection.release()
        configure(BROKER_URL=survivor.url, MAX_ATTEMPTS=6)
        voter.freeze()  # So that the election cannot end before the first attempt.
        leader.kill()
        event = flu.publish("early", {})
        flu.flush(2)
        voter.thaw()
        assert (flu.flush(90), AbandonedEvent.objects.count()) == (0, 0)
        with kombu.Connection(survivor.url) as connection:
            assert connection.channel().basic_get(queue).message_id == event.id


def test_unroutable_event_is_refused_only_under_mandatory(rabbit, configure):
    rabbit.channel.queue_unbind(rabbit.queue, rabbit.exchange, "#")
    for name in ("before", "after"):
        rabbit.channel.queue_bind(rabbit.queue, rabbit.exchange, f"*.*.*.{name}")
    publish_around("unwanted")
    assert flu.flush(30) == 0
    configure(MANDATORY=True, MAX_ATTEMPTS=1)
    guilty = publish_around("unwanted")
    flu.flush(30)
    assert AbandonedEvent.objects.get().event_id == guilty.id
    assert rabbit.names() == ["before", "after"] * 2


def test_deleted_exchange_is_declared_again_and_costs_nothing(rabbit, configure):
    configure(MAX_ATTEMPTS=1)
    flu.publish("first", {})
    assert flu.flush(30) == 0
    rabbit.channel.exchange_delete(rabbit.exchange)
    publish_around("second")
    assert (flu.flush(30), AbandonedEvent.objects.count()) == (0, 0)
    rabbit.channel.queue_bind(rabbit.queue, rabbit.exchange, "#")
    flu.publish("third", {})
    assert rabbit.names(2) == ["first", "third"]


@pytest.mark.soak
def test_event_that_closes_the_channel_is_found_and_alone_abandoned(rabbit, configure):
    configure(MAX_ATTEMPTS=1, MAX_EVENT_BYTES=2**28, TIMEOUT=30)
    guilty = publish_around("past the brokers limit", {"text": "x" * (2**27 + 1)})
    assert flu.flush(240) == 0
    assert AbandonedEvent.objects.values_list("event_id", "reason").get() == (guilty.id, "refused")
    assert rabbit.names() == ["before", "after"]


def test_batch_on_a_closed_channel_is_sent_again_singly(rabbit, configure, monkeypatch):
    configure(MAX_ATTEMPTS=1)
    publish_frame = frames._publish_frame

    def misdirect(channel, exchange, routing_key, mandatory):
        # No small event of ours offends the broker, so this one is pointed at an exchange that is closed to clients.
        exchange = "amq.rabbitmq.trace" if routing_key.endswith("offending") else exchange
        return publish_frame(channel, exchange, routing_key, mandatory)

    monkeypatch.setattr(frames, "_publish_frame", misdirect)
    guilty = publish_around("offending")
    assert flu.flush(30) == 0
    row = AbandonedEvent.objects.get()
    assert (row.event_id, row.attempts, rabbit.names()) == (guilty.id, 1, ["before", "after"])
    assert "closed the channel" in row.error
