"""The application's own process sends to a healthy broker."""

import time

import kombu
import pytest
from django.db import transaction

import flu_django as flu
from flu_django.broker.families import broker_at
from flu_django.conf import get_settings
from flu_django.delivery import lease
from flu_django.models import AbandonedEvent
from tests.app.models import Book
from tests.support import servers
from tests.support.waiting import run_in_threads

pytestmark = pytest.mark.usefixtures("database")


def test_commit_is_sent_with_no_relay_and_no_flush(rabbit):
    Book.objects.create(title="Dune")
    event = rabbit.one()
    assert event.sequence
    (message,) = rabbit.messages
    assert message.delivery_info["routing_key"] == "new.shop.entity_change.create book"
    assert message.properties == {
        "content_type": "application/json",
        "content_encoding": "utf-8",
        "delivery_mode": 2,
        "message_id": event.id,
    }


def test_end_of_a_scope_waits_for_its_events_if_asked_and_gives_up_the_lease(rabbit, configure):
    configure(FLUSH_WAITS=True, TIMEOUT=30)
    with flu.scope():
        for number in range(50):
            flu.publish("counted", {"number": number})
    assert [event.data["number"] for event in rabbit.take()] == list(range(50))
    assert not lease.is_any_held("default")


@pytest.mark.soak
def test_transaction_of_five_thousand_events_abandons_none(rabbit):
    with transaction.atomic():
        for number in range(5000):
            flu.publish("counted", {"number": number})
    assert [event.data["number"] for event in rabbit.flushed()] == list(range(5000))
    assert len(rabbit.messages) == 5000
    assert not AbandonedEvent.objects.exists()


def test_each_thread_keeps_its_order_and_no_limit_applies_without_an_outage(rabbit, configure):
    configure(MAX_PENDING_EVENTS=5)

    def count(name):
        with flu.scope():
            for number in range(200):
                flu.publish(name, {"number": number})

    run_in_threads(*(lambda name=name: count(name) for name in "abcd"))
    events = rabbit.take(800)
    for name in "abcd":
        assert [event.data["number"] for event in events if event.name == name] == list(range(200))


def test_event_of_many_frames_arrives_whole(rabbit):
    text = "é" * 500_000
    flu.publish("large é", {"text": text})
    assert rabbit.one().data == {"text": text}


def test_next_url_is_used_when_the_first_is_down(rabbit, configure):
    configure(BROKER_URL=[f"amqp://127.0.0.1:{servers.free_port()}//"] * 2 + [rabbit.url])
    flu.publish("failed over", {})
    assert rabbit.names(1) == ["failed over"]


def test_redis_works_as_a_broker(use_broker):
    broker = use_broker(servers.require("redis"))
    Book.objects.create(title="Dune")
    assert broker.one().after("title") == "Dune"


@pytest.fixture
def folder_queue(tmp_path, configure):
    configure(BROKER_URL=(url := f"filesystem://{tmp_path}/a broker"))
    with broker_at(url, get_settings()).connected() as connection:
        # kombu remembers a queue's bindings for the whole process, so a name used before would get none in this folder.
        queue = kombu.Queue(tmp_path.name, kombu.Exchange("events", "topic"), "#")(connection.channel())
        queue.declare()
        yield queue


def test_filesystem_broker_keeps_order(folder_queue):
    with transaction.atomic():
        for number in range(30):
            flu.publish("counted", {"number": number})
    assert flu.flush(30) == 0
    assert [folder_queue.get(no_ack=True).payload["data"]["number"] for _ in range(30)] == list(range(30))


def test_filesystem_broker_shows_a_reader_no_half_written_event(folder_queue):
    numbers, deadline = [], time.monotonic() + 30

    def read():
        while len(numbers) < 100 and time.monotonic() < deadline:  # Without a pause, to meet the writer.
            if message := folder_queue.get(no_ack=True):
                numbers.append(message.payload["data"]["number"])

    run_in_threads(read, lambda: [flu.publish("counted", {"number": number}) for number in range(100)])
    assert numbers == list(range(100))
