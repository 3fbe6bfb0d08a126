"""What the package reads of its own tables depends on the clock, or on writes that no cache hears of."""

import json

import pytest
import redis
from django.conf import settings
from django.contrib.auth.models import Group
from django.test.utils import CaptureQueriesContext

import flu_django as flu
from flu_django.models import AbandonedEvent
from tests.support import servers
from tests.support.waiting import wait_until


@pytest.fixture(autouse=True)
def shared_cache():
    client = redis.from_url(servers.require("redis"))
    yield
    for key in client.scan_iter(f"{settings.PREFIX}*"):
        client.delete(key)


@pytest.fixture
def manage(postgresql, rabbit, configure, processes):
    configure(DELIVERY="outbox", TIMEOUT=10)
    return lambda *arguments: processes.manage(
        "flu", *arguments, env={"DJANGO_SETTINGS_MODULE": __package__ + ".settings"}
    )


def status(manage):
    process = manage("status", "--json")
    process.wait(60)
    return json.JSONDecoder().raw_decode(process.output[process.output.index("{") :])[0]


def test_other_reads_are_cached(postgresql):
    with CaptureQueriesContext(postgresql) as queries:
        assert Group.objects.count() == Group.objects.count()
    assert len(queries) == 1


def test_killed_relay_shows_as_dead_and_is_taken_over_from(manage, rabbit):
    (first := manage("relay")).wait_for_output("now active")
    second = manage("relay")
    wait_until(lambda: len(status(manage)["workers"]) == 2)
    first.kill()
    flu.publish("after the kill", {})
    assert rabbit.names(1) == ["after the kill"]

    second.kill()  # Nobody writes to the registry any more.
    wait_until(lambda: {worker["state"] for worker in status(manage)["workers"]} == {"dead"}, 40)


def test_refused_event_is_tried_again(manage, rabbit, configure):
    configure(MAX_ATTEMPTS=3)
    rabbit.refuse()
    flu.publish("refused", {})
    manage("relay").wait_for_output("Abandoned event")
    assert AbandonedEvent.objects.nocache().get().attempts == 3
    wait_until(lambda: status(manage)["outboxes"][0]["events"] == 0)
