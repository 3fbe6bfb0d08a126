import logging
import threading

import pytest

import flu_django as flu
from flu_django.events.wire import decode
from flu_django.models import AbandonedEvent, OutboxEvent
from flu_django.signals import event_abandoned
from tests.app.models import Book
from tests.history.rows import missing
from tests.support.waiting import wait_until

pytestmark = pytest.mark.usefixtures("database")

heard = []


def remember(event, error, **kwargs):
    heard.append((event, error))


def fail(*args, **kwargs):
    raise RuntimeError("the callback failed")


def publish_too_much(*args, **kwargs):
    return flu.publish("too much", {"text": "x" * 2000}, key="k")


@pytest.fixture(autouse=True, params=["events", "rabbit"])
def broker(request, database, configure):
    """On the thread that commits, and on the sender's."""
    heard.clear()
    configure(MAX_EVENT_BYTES=1000)
    return request.getfixturevalue(request.param)


@pytest.fixture
def on_signal():
    connected = []
    yield lambda receiver: (connected.append(receiver), event_abandoned.connect(receiver))
    for receiver in connected:
        event_abandoned.disconnect(receiver)


def test_log_row_callback_and_signal(configure, on_signal, caplog):
    configure(ON_PUBLICATION_FAILURE=f"{__name__}.remember")
    on_signal(remember)
    event = publish_too_much()
    assert flu.flush(30) == 0
    row = AbandonedEvent.objects.get()
    assert (row.event_id, row.routing_key, row.key) == (event.id, event.routing_key, "k")
    assert (row.reason, row.attempts, decode(bytes(row.body))) == ("oversized", 0, event)
    assert [(told, str(error)) for told, error in heard] == [(event, row.error)] * 2
    (record,) = caplog.records
    assert (record.levelno, record.event_id) == (logging.ERROR, event.id)
    assert "xxx" not in caplog.text


def test_body_over_one_packet_is_stored_whole(use_database, configure):
    with use_database("mariadb").cursor() as cursor:
        cursor.execute("SELECT @@max_allowed_packet")
        text = '"' * (cursor.fetchone()[0] // 3)  # JSON doubles each, and so does the driver.
    flu.publish("too much", {"text": text}, using="mariadb")
    assert flu.flush(60) == 0
    assert decode(bytes(AbandonedEvent.objects.get().body)).data["text"] == text


def test_storing_can_be_turned_off(configure):
    configure(STORE_ABANDONED_EVENTS=False, ON_PUBLICATION_FAILURE=remember)
    publish_too_much()
    flu.flush(30)
    assert (AbandonedEvent.objects.count(), len(heard)) == (0, 1)


def test_callback_or_receiver_that_fails_stops_no_other(configure, on_signal, broker, caplog):
    configure(ON_PUBLICATION_FAILURE=fail)
    on_signal(fail)
    on_signal(remember)
    publish_too_much()
    flu.publish("next", {})
    assert (flu.flush(30), len(heard), broker.names()) == (0, 1, ["next"])
    assert "the callback failed" in caplog.text


def test_event_stays_in_the_outbox_until_it_can_be_stored(configure, database, broker, caplog):
    configure(ON_PUBLICATION_FAILURE=remember)
    with missing(database, AbandonedEvent._meta.db_table):
        publish_too_much()
        flu.publish("next", {})
        assert broker.names(1) == ["next"]
        wait_until(OutboxEvent.objects.exclude(retry_at=None).exists)
    assert "Storing abandoned event" in caplog.text
    OutboxEvent.objects.update(retry_at=None)
    flu.publish("last", {})
    assert (flu.flush(30), len(heard), AbandonedEvent.objects.count()) == (0, 1, 1)


def test_callback_may_save_a_tracked_model(configure, broker):
    configure(ON_PUBLICATION_FAILURE=lambda event, error: Book.objects.create(title=event.name))
    publish_too_much()
    assert broker.one().after("title") == "too much"


def test_events_of_the_callback_never_trigger_it_again(configure):
    configure(ON_PUBLICATION_FAILURE=lambda event, error: (remember(event, error), publish_too_much()))
    publish_too_much()
    wait_until(lambda: AbandonedEvent.objects.count() == 2)
    configure(ENABLED=False)  # Waits for all abandonment to end.
    assert (len(heard), AbandonedEvent.objects.count()) == (1, 2)


def test_receiver_that_publishes_does_not_loop(on_signal, configure):
    on_signal(publish_too_much)
    publish_too_much()
    wait_until(lambda: AbandonedEvent.objects.count() == 3)
    configure(ENABLED=False)
    assert AbandonedEvent.objects.count() == 3


@pytest.mark.parametrize("broker", ["rabbit"], indirect=True)
def test_slow_callback_stalls_no_delivery(configure, broker):
    release = threading.Event()
    configure(ON_PUBLICATION_FAILURE=lambda event, error: release.wait(60))
    publish_too_much()
    flu.publish("next", {})
    assert broker.names(1) == ["next"]
    wait_until(lambda: flu.flush(0) == 1)
    release.set()
    assert flu.flush(30) == 0
