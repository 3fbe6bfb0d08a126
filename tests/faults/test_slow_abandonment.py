"""Events are abandoned faster than the failure callback takes them. It hears of them all, and holds up none."""

import gc
import threading

import pytest
from django.db import transaction

import flu_django as flu
from flu_django.events.message import Message
from flu_django.models import AbandonedEvent, OutboxEvent
from tests.support.waiting import wait_until

pytestmark = pytest.mark.usefixtures("database")

HANGING = """
    import threading

    def on_failure(event, error):
        print("Called.", flush=True)
        threading.Event().wait()
"""
KEYS = {"ON_PUBLICATION_FAILURE": "__main__.on_failure", "MAX_EVENT_BYTES": 1000, "TIMEOUT": 0.5}


def bodies_in_memory():
    return sum(type(each) is Message and b'"counted"' in each.body for each in gc.get_objects())


@pytest.mark.soak
@pytest.mark.parametrize("stored", [True, False])
def test_callback_that_hangs_holds_up_no_event_fills_no_memory_and_misses_none(proxy, rabbit, configure, stored):
    release, heard = threading.Event(), []
    configure(MAX_PENDING_EVENTS=20, STORE_ABANDONED_EVENTS=stored)
    configure(ON_PUBLICATION_FAILURE=lambda event, error: (release.wait(100), heard.append(event.data["number"])))
    proxy.refuse()
    try:
        with transaction.atomic():
            for number in range(1200):
                flu.publish("counted", {"number": number})
        wait_until(lambda: OutboxEvent.objects.filter(state=OutboxEvent.State.ABANDONED).count() == 1180)
        assert AbandonedEvent.objects.count() == 1180 * stored
        proxy.heal()
        assert [event.data["number"] for event in rabbit.take(20)] == list(range(1180, 1200))
        wait_until(lambda: (gc.collect(), bodies_in_memory())[1] <= 1000 + 20)
    finally:
        release.set()
    assert (flu.flush(120), heard) == (0, list(range(1180)))
    wait_until(lambda: not OutboxEvent.objects.exists())


@pytest.mark.parametrize("end", ["exit", "kill"])
def test_next_process_passes_on_what_a_hung_callback_never_finished(rabbit, configure, processes, expire_leases, end):
    script = f"""{HANGING}
    from flu_django.models import AbandonedEvent
    from tests.support.waiting import wait_until

    for number in range(3):
        flu.publish("counted", {{"number": number, "text": "x" * 1000}})
    wait_until(lambda: AbandonedEvent.objects.count() == 3)
    flu.flush({100 if end == "kill" else 1})
    """
    process = processes.script(script, flu=KEYS)
    process.wait_for_output("Called.")
    process.kill() if end == "kill" else process.finish()
    process.wait()
    expire_leases()
    heard = []
    configure(ON_PUBLICATION_FAILURE=lambda event, error: heard.append((event.data["number"], "MAX_" in str(error))))
    flu.publish("next", {})
    wait_until(lambda: not OutboxEvent.objects.exists())
    assert len(heard) == AbandonedEvent.objects.count() > 0
    assert heard == [(number, True) for number in range(len(heard))]


def test_relay_goes_on_beside_a_callback_that_hangs(rabbit, configure, processes):
    configure(DELIVERY="outbox", MAX_EVENT_BYTES=1000)
    flu.publish("counted", {"text": "x" * 1000})
    script = f"{HANGING}\n    django.core.management.call_command('flu', 'relay')"
    relay = processes.script(script, flu={**KEYS, "TIMEOUT": 10})
    relay.wait_for_output("Called.")
    flu.publish("next", {})
    assert rabbit.names(1) == ["next"]
    relay.terminate()
    relay.finish()
    assert OutboxEvent.objects.get().state == OutboxEvent.State.ABANDONED


@pytest.mark.soak
def test_exit_is_bounded_where_no_thread_can_start_any_more(rabbit, processes):
    """As on Python 3.12."""
    script = f"""{HANGING}
    def refuse(thread):
        raise RuntimeError("can't create new thread at interpreter shutdown")

    flu.publish("first", {{}})
    flu.flush(30)
    threading.Thread.start = refuse
    flu.publish("counted", {{"text": "x" * 1000}})
    """
    processes.script(script, flu={**KEYS, "TIMEOUT": 3}).finish(timeout=30)
    assert (AbandonedEvent.objects.get().reason, OutboxEvent.objects.count()) == ("oversized", 1)
