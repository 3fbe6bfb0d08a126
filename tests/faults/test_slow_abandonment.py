"""A long outage, in which events overflow faster than the failure callback takes them."""

import gc
import threading

import pytest

import flu_django as flu
from flu_django.events.message import Message
from flu_django.models import AbandonedEvent
from tests.support.waiting import wait_until

pytestmark = pytest.mark.usefixtures("database")


@pytest.fixture(autouse=True)
def outage(proxy, configure):
    configure(MAX_PENDING_EVENTS=20, TIMEOUT=10)
    proxy.refuse()
    yield
    configure(TIMEOUT=0.1)


def count(numbers):
    for number in numbers:
        flu.publish("counted", {"number": number})


def bodies_in_memory():
    return sum(type(each) is Message and b'"counted"' in each.body for each in gc.get_objects())


def test_stored_events_wait_for_the_callback_without_their_bodies(configure):
    release, heard = threading.Event(), []
    configure(ON_PUBLICATION_FAILURE=lambda event, error: (release.wait(60), heard.append(event.data["number"])))
    gc.collect()
    before = bodies_in_memory()
    try:
        count(range(1000))
        wait_until(lambda: AbandonedEvent.objects.count() == 980, 10)
        wait_until(lambda: bodies_in_memory() - before < 100, 10)
    finally:
        release.set()
    wait_until(lambda: flu.flush(0) == 20)
    assert heard == list(range(980))


def test_callback_that_is_the_only_record_slows_writers_and_misses_nothing(configure):
    heard, behind = [], []
    configure(
        STORE_ABANDONED_EVENTS=False,
        ON_PUBLICATION_FAILURE=lambda event, error: (threading.Event().wait(0.005), heard.append(event.data["number"])),
    )
    for number in range(300):
        count([number])
        behind.append(number - len(heard))
    assert max(behind) <= 20 + 20
    wait_until(lambda: len(heard) == 280)
    assert heard == list(range(280))


@pytest.mark.parametrize("stored", [True, False])
def test_callback_that_hangs_neither_holds_writers_nor_fills_memory(configure, monkeypatch, caplog, stored):
    monkeypatch.setattr("flu_django.delivery.direct.abandoner.MAX_WAITING", 50)
    release = threading.Event()
    configure(TIMEOUT=0.5, STORE_ABANDONED_EVENTS=stored, ON_PUBLICATION_FAILURE=lambda *_: release.wait(100))
    try:
        count(range(500))
        wait_until(lambda: caplog.text.count("Abandoned event") == 480)
        count([500])
        wait_until(lambda: flu.flush(0) <= 20 + 50 + 2, 10)
        wait_until(lambda: AbandonedEvent.objects.count() == (481 if stored else 0))
        assert "ON_PUBLICATION_FAILURE" in caplog.text
    finally:
        release.set()


@pytest.mark.parametrize("seconds", [0.1, 1000])
def test_exit_does_not_wait_for_every_callback_and_stores_every_event(processes, seconds):
    code = f"""
        import time
        from django.conf import settings
        from django.test import override_settings

        override_settings(FLU={{**settings.FLU, "ON_PUBLICATION_FAILURE": lambda *_: time.sleep({seconds})}}).enable()
        for number in range(2000):
            flu.publish("counted", {{"number": number}})
    """
    output = processes.script(code, flu={"TIMEOUT": 0.5}).finish(timeout=60)
    assert AbandonedEvent.objects.count() == 2000
    assert "ON_PUBLICATION_FAILURE" in output


def test_refused_events_that_wait_for_a_hung_callback_are_bounded_too(proxy, rabbit, configure, monkeypatch, caplog):
    monkeypatch.setattr("flu_django.delivery.direct.abandoner.MAX_WAITING", 50)
    release = threading.Event()
    configure(TIMEOUT=0.5, MAX_ATTEMPTS=1, STORE_ABANDONED_EVENTS=False)
    configure(ON_PUBLICATION_FAILURE=lambda *_: release.wait(100))
    proxy.heal()
    rabbit.refuse()
    try:
        wait_until(lambda: count(range(10)) or "has been stuck" in caplog.text, 20)
        count(range(100))
        wait_until(lambda: count([0]) or flu.flush(0) < 60, 20)
    finally:
        release.set()


def test_exit_is_bounded_where_no_thread_can_start_any_more(processes):
    """As on Python 3.12."""
    code = """
        import threading

        def on_failure(event, error):
            threading.Event().wait()

        def refuse(thread):
            raise RuntimeError("can't create new thread at interpreter shutdown")

        flu.publish("counted", {})
        threading.Thread.start = refuse
    """
    processes.script(code, flu={"ON_PUBLICATION_FAILURE": "__main__.on_failure", "TIMEOUT": 0.5}).finish(timeout=30)
    assert AbandonedEvent.objects.get().reason == "shutdown"
