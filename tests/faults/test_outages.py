"""Sending through a link that is cut, refused or hung."""

import pytest
from django.db import transaction

import flu_django as flu
from flu_django.delivery import process, waiting
from flu_django.events.wire import decode
from flu_django.models import AbandonedEvent, OutboxEvent
from tests.support.waiting import run_in_threads, wait_until

pytestmark = pytest.mark.usefixtures("database")


def count(numbers):
    for number in numbers:
        flu.publish("counted", {"number": number})


def numbers(events):
    return [event.data["number"] for event in events]


def abandoned():
    return sorted(decode(bytes(row.body)).data["number"] for row in AbandonedEvent.objects.filter(reason="overflow"))


@pytest.fixture
def waits(monkeypatch):
    """How long each wait for the broker was prepared to block. No clock is read, so load cannot matter."""
    waits, wait = [], waiting.await_events
    monkeypatch.setattr(waiting, "await_events", lambda work, timeout: (waits.append(timeout), wait(work, timeout))[1])
    return waits


@pytest.mark.parametrize("fault", ["refuse", "hang"])
@pytest.mark.parametrize("connected", [True, False], ids=["connected", "at start-up"])
def test_outage_costs_no_wait_no_attempt_and_no_event(proxy, rabbit, configure, waits, fault, connected):
    configure(TIMEOUT=0.5, MAX_ATTEMPTS=1)
    count(range(connected))
    rabbit.take(connected)
    assert flu.flush(30) == 0
    getattr(proxy, fault)()
    waits.clear()
    with flu.scope():
        count(range(1, 10))
    count(range(10, 20))
    assert waits == []
    assert flu.flush(0.05) == 19
    proxy.heal()
    assert numbers(rabbit.take(19)) == list(range(1, 20))  # With no further commit.
    assert (flu.flush(30), AbandonedEvent.objects.count()) == (0, 0)


def test_only_the_end_of_the_outermost_scope_waits_if_asked(proxy, rabbit, configure, waits):
    configure(TIMEOUT=5, FLUSH_WAITS=True)
    proxy.hang()
    with flu.scope():
        with flu.scope():
            count(range(3))
        assert waits == []
        assert flu.flush(0) == 3
        proxy.heal()
    assert (waits, numbers(rabbit.take(3))) == ([0, 5], [0, 1, 2])


def test_links_cut_again_and_again_lose_nothing_and_keep_order(proxy, rabbit):
    with flu.scope():
        for start in range(0, 2000, 100):
            with transaction.atomic():
                count(range(start, start + 100))
            wait_until(lambda start=start: len(rabbit.arrived()) > start - 100)
            proxy.cut()
        assert flu.flush(60) == 0
    assert numbers(rabbit.take()) == list(range(2000))
    assert len({message.body for message in rabbit.messages}) == 2000
    assert proxy.accepted > 1


def test_connection_that_died_while_idle_is_replaced_without_an_outage(proxy, rabbit, caplog):
    count([0])
    rabbit.flushed()
    proxy.cut()
    count([1])
    assert (numbers(rabbit.flushed()), caplog.text) == ([1], "")


def test_hung_broker_is_left_for_the_next_url(proxy, rabbit, configure):
    configure(BROKER_URL=f"{proxy.url};{rabbit.url}", TIMEOUT=0.3)
    count([0])
    rabbit.flushed()
    proxy.hang()
    count([1])
    assert numbers(rabbit.take(1)) == [1]


@pytest.mark.soak
def test_heartbeats_keep_an_idle_connection(proxy, rabbit, configure):
    configure(BROKER_OPTIONS={"heartbeat": 2})
    count([0])
    assert flu.flush(30) == 0
    connection = process.running_senders(["default"])[0].sender.publisher._link.connection.connection
    frames = connection.bytes_sent
    wait_until(lambda: connection.bytes_sent >= frames + 4)  # Longer than the broker tolerates silence.
    count([1])
    assert (numbers(rabbit.take(2)), proxy.accepted) == ([0, 1], 1)


def test_overflow_gives_up_the_oldest(proxy, rabbit, configure):
    configure(MAX_PENDING_EVENTS=5)
    proxy.refuse()
    count(range(4))
    with transaction.atomic():
        count(range(4, 12))
    wait_until(lambda: flu.flush(0) == 5)
    assert abandoned() == list(range(7))
    proxy.heal()
    assert numbers(rabbit.take(5))[-5:] == list(range(7, 12))


def test_ended_threads_share_one_allowance(proxy, rabbit, configure):
    configure(MAX_PENDING_EVENTS=5)
    proxy.refuse()
    count([100])
    for number in range(12):
        run_in_threads(lambda number=number: count([number]))
    wait_until(lambda: abandoned() == list(range(7)))
    proxy.heal()
    assert numbers(rabbit.take(6)) == [100, *range(7, 12)]


def test_wrong_password_is_an_outage_that_names_no_password(rabbit, configure, caplog):
    configure(BROKER_URL=rabbit.url.replace("guest:guest", "guest:s3%2Fcret"), MAX_ATTEMPTS=1)
    count([0])
    wait_until(lambda: "ACCESS_REFUSED" in caplog.text)
    assert (OutboxEvent.objects.get().attempts, AbandonedEvent.objects.count()) == (0, 0)
    assert "cret" not in caplog.text


def test_exchange_of_another_kind_is_an_outage_that_says_why(rabbit, configure, caplog):
    configure(EXCHANGE_DURABLE=False, MAX_ATTEMPTS=1)
    count([0])
    wait_until(lambda: "inequivalent arg 'durable'" in caplog.text)
    assert flu.flush(0) == 1
