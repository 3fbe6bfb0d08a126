"""Direct delivery through a link that is cut, refused or hung."""

import threading

import pytest
from django.db import transaction

import flu_django as flu
from flu_django.delivery.direct import process
from flu_django.events.wire import decode
from flu_django.models import AbandonedEvent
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
    """How long the test's thread has been prepared to block each time. No clock is read, so load cannot matter."""
    waits, wait = [], threading.Condition.wait

    def record(condition, timeout=None):
        sender = process.running_sender()
        if threading.current_thread() is threading.main_thread() and sender and condition is sender._settled:
            waits.append(timeout)
        return wait(condition, timeout)

    monkeypatch.setattr(threading.Condition, "wait", record)
    return waits


@pytest.mark.parametrize("fault", ["refuse", "hang"])
@pytest.mark.parametrize("connected", [True, False], ids=["connected", "at start-up"])
def test_outage_costs_one_wait_no_attempt_and_no_event(proxy, rabbit, configure, waits, fault, connected):
    configure(TIMEOUT=0.5, MAX_ATTEMPTS=1)
    count(range(connected))
    rabbit.take(connected)
    getattr(proxy, fault)()
    waits.clear()
    count([1])
    assert sum(waits) <= 0.5 + 0.01
    waits.clear()
    with flu.scope():
        count(range(2, 10))
    count(range(10, 20))
    assert waits == []
    assert flu.flush(0.05) == 19
    proxy.heal()
    assert numbers(rabbit.take(19)) == list(range(1, 20))  # With no further commit.
    assert (flu.flush(30), AbandonedEvent.objects.count()) == (0, 0)


def test_commits_in_a_scope_do_not_wait_and_its_end_does(proxy, rabbit, configure, waits):
    configure(TIMEOUT=0.3)
    proxy.hang()
    with flu.scope():
        with flu.scope():
            count(range(3))
        assert waits == []
        assert flu.flush(0) == 3
    assert waits
    proxy.heal()
    assert numbers(rabbit.take(3)) == [0, 1, 2]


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
    proxy.cut()
    count([1])
    assert (numbers(rabbit.take()), caplog.text) == ([0, 1], "")


def test_hung_broker_is_left_for_the_next_url(proxy, rabbit, configure):
    configure(BROKER_URL=f"{proxy.url};{rabbit.url}", TIMEOUT=0.3)
    count([0])
    proxy.hang()
    count([1])
    assert numbers(rabbit.take(2)) == [0, 1]


def test_heartbeats_keep_an_idle_connection(proxy, rabbit, configure):
    configure(BROKER_OPTIONS={"heartbeat": 2})
    count([0])
    connection = process.running_sender()._publisher._link.connection.connection
    frames = connection.bytes_sent
    wait_until(lambda: connection.bytes_sent >= frames + 4)  # Longer than the broker tolerates silence.
    count([1])
    assert (numbers(rabbit.take()), proxy.accepted) == ([0, 1], 1)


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
    assert flu.flush(0.2) == 1
    configure(ENABLED=False)
    row = AbandonedEvent.objects.get()
    assert (row.reason, row.attempts) == ("shutdown", 0)
    assert "ACCESS_REFUSED" in row.error
    assert "cret" not in row.error + caplog.text


def test_exchange_of_another_kind_is_an_outage_that_says_why(rabbit, configure, caplog):
    configure(EXCHANGE_DURABLE=False, MAX_ATTEMPTS=1)
    count([0])
    assert flu.flush(0.2) == 1
    assert "inequivalent arg 'durable'" in caplog.text
