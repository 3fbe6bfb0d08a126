"""What other threads, slow handlers and a dead sender can do to a writer: nothing."""

import ctypes
import logging
import threading

import pytest
from asgiref.sync import async_to_sync
from django.core.cache import cache
from django.test import AsyncClient, Client

import flu_django as flu
from flu_django import signals
from flu_django.delivery import errands
from tests.support.waiting import run_in_threads, wait_until

pytestmark = pytest.mark.usefixtures("database")


@pytest.mark.parametrize("client", [Client, AsyncClient])
def test_cached_page_holds_nothing_of_ours_and_each_request_still_waits(rabbit, settings, configure, caplog, client):
    configure(TRACK_REQUESTS=True, FLUSH_WAITS=True, TIMEOUT=10)
    update, fetch = (f"django.middleware.cache.{name}CacheMiddleware" for name in ("Update", "FetchFrom"))
    settings.MIDDLEWARE = [update, "flu_django.middleware.FluMiddleware", fetch]
    settings.CACHES = {"default": {"BACKEND": "django.core.cache.backends.locmem.LocMemCache", "LOCATION": str(client)}}
    get = async_to_sync(client().get) if client is AsyncClient else client().get
    for number in range(3):
        assert [get(f"/write/?title={number}").content for _ in range(2)] == [b"written"] * 2
        assert rabbit.names().count("create book") == 1
    assert cache._cache and not any(b"flu_django" in pickled for pickled in cache._cache.values())
    assert caplog.text == ""


@pytest.mark.parametrize("fault", ["outage", "refusal", "recovery"])
def test_slow_log_handler_stalls_no_writer(proxy, rabbit, configure, fault, caplog):
    configure(TIMEOUT=0.3)
    caplog.set_level(logging.INFO, "flu_django")
    entered, release = threading.Event(), threading.Event()

    class Slow(logging.Handler):
        def handle(self, record):
            if fault != "recovery" or "answers again" in record.msg:
                entered.set()
                release.wait(60)

    def write():
        with flu.scope():
            flu.publish("first", {})
            committed.set()

    committed = threading.Event()
    rabbit.refuse() if fault == "refusal" else proxy.refuse()
    logging.getLogger("flu_django").addHandler(handler := Slow())
    try:
        threading.Thread(target=run_in_threads, args=[write], daemon=True).start()
        if fault == "recovery":
            wait_until(lambda: "Events wait" in caplog.text)
            proxy.heal()
        assert entered.wait(30)
        committed.clear()
        threading.Thread(target=run_in_threads, args=[write], daemon=True).start()
        assert committed.wait(10)
    finally:
        release.set()
        logging.getLogger("flu_django").removeHandler(handler)


def test_sender_is_replaced_after_a_listener_ends_it(rabbit, caplog):
    def leave(**kwargs):
        signals.batch_published.disconnect(leave)
        raise SystemExit

    signals.batch_published.connect(leave)
    flu.publish("first", {})
    assert flu.flush(30) == 0  # With no further commit.
    flu.publish("second", {})
    assert rabbit.names(2) == ["first", "second"]
    assert "flu-sender" in caplog.text


@pytest.mark.parametrize("name", ["flu-sender", "flu-announcer"])
def test_thread_that_is_killed_from_outside_is_replaced(rabbit, configure, monkeypatch, name):
    monkeypatch.setattr(errands, "_LINGER_SECONDS", 10)
    heard = []
    configure(MAX_EVENT_BYTES=1000, ON_PUBLICATION_FAILURE=lambda event, error: heard.append(event))
    earlier = set(threading.enumerate())
    for round in range(2):
        flu.publish("small", {})
        flu.publish("large", {"text": "x" * 1000})
        assert flu.flush(20) == 0
        if not round:
            (thread,) = (each for each in set(threading.enumerate()) - earlier if each.name == name)
            ctypes.pythonapi.PyThreadState_SetAsyncExc(ctypes.c_ulong(thread.ident), ctypes.py_object(SystemExit))
    assert (rabbit.names(2), len({event.id for event in heard})) == (["small"] * 2, 2)
