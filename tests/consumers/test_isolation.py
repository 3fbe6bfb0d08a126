"""No key, message or queue holds up the others."""

import json

import pytest
from django.db import connection

from flu_django.conf import get_settings
from flu_django.events import wire
from flu_django.models import ParkedEvent
from tests.support.waiting import wait_until


def stranger(data, **meta):
    core = {"id": "6c1e", "name": "work", "emitter": "legacy", "kind": "entity_change", "status": "new"}
    return json.dumps({"meta": {**core, "timestamp": "2026-03-01T09:30:00Z", **meta}, "data": data})


def sessions():
    """Those of the test's database, apart from its own."""
    with connection.cursor() as cursor:
        cursor.execute(
            "SELECT count(*) - 1 FROM pg_stat_activity"
            " WHERE datname = current_database() AND backend_type = 'client backend'"
        )
        return cursor.fetchone()[0]


@pytest.mark.soak
@pytest.mark.parametrize("trouble", [{"fail_until": "go"}, {"wait_for": "go"}], ids=["failing", "slow"])
def test_key_with_more_events_than_the_prefetch_holds_up_no_other(consumers, trouble):
    consumers.queue(concurrency=4, max_attempts=1000, retry_delay=0.5)
    consumers.send(key="troubled", **trouble)
    consumers.send(300, key="troubled")
    consumers.send(key="healthy")
    consumers.start()
    assert consumers.handled(1, timeout=30) == [301]
    consumers.open("go")
    consumers.assert_once_and_in_order(302)


@pytest.mark.parametrize("name", [[], {}, ["order"], 7, False])
def test_entity_name_that_is_no_text_is_parked_and_is_no_outage(consumers, each_broker, name):
    queue = consumers.queue(concurrency=2)
    each_broker.send(stranger({"entityName": name, "number": 9}), queue)
    wait_until(lambda: consumers.ready(queue) == 1)
    consumers.send()
    process = consumers.start()
    assert consumers.handled(1, timeout=20) == [0]
    assert wait_until(ParkedEvent.objects.first).reason == "undecodable"
    assert "waits for the broker" not in process.output


def test_routing_key_that_is_not_utf_8_blocks_nothing(consumers, rabbit):
    queue = consumers.queue()
    rabbit.channel.queue_delete(rabbit.queue)
    rabbit.channel.queue_bind(queue, rabbit.exchange, "#")
    rabbit.send(wire.encode("work", "manual", "stranger", {"number": 7}, {}).body, b"caf\xe9", rabbit.exchange)
    process = consumers.start()
    assert consumers.handled(1, timeout=20) == [7]
    assert "waits for the broker" not in process.output


def test_queues_share_the_connections_of_djangos_pool(postgresql, consumers):
    for name in "abcde":
        consumers.queue(name, concurrency=2)
        consumers.send(10, name=name, key=str)
    pooled = {**postgresql.settings_dict, "OPTIONS": {"pool": True}}
    process = consumers.start(DATABASES={"default": pooled})
    assert sorted(consumers.handled(50, timeout=25)) == list(range(50))
    assert "migrate" not in process.output


@pytest.mark.soak
def test_many_queues_take_few_connections_and_give_them_back(postgresql, consumers, configure):
    names = [f"q{number}" for number in range(40)]
    for name in names:
        consumers.queue(name, type="classic")
        consumers.send(name=name, wait_for="go")
    configure()  # Stops this process's sender, whose session would count.
    consumers.start()
    wait_until(lambda: len(consumers.attempts()) >= 16)
    assert sessions() <= 20
    consumers.open("go")
    consumers.handled(40)
    wait_until(lambda: sessions() == 1 + get_settings().in_database)  # The heartbeat's, and the poller's.


def test_worker_with_many_empty_queues_opens_few_connections(postgresql, consumers, database_proxy):
    queues = [consumers.queue(f"q{number}", type="classic") for number in range(30)]
    consumers.start(DATABASES=database_proxy.databases)
    wait_until(lambda: all(map(consumers.subscribers, queues)))
    # The chores have up to four, and two find the tables empty. On a slow machine, those two close and open again.
    assert database_proxy.accepted <= 8


def test_pool_of_one_connection_is_refused(postgresql, consumers):
    consumers.queue()
    pooled = {**postgresql.settings_dict, "OPTIONS": {"pool": {"min_size": 1, "max_size": 1}}}
    assert "a max_size of 2 or more" in consumers.start(DATABASES={"default": pooled}).finish(1)


def test_busy_queue_does_not_keep_the_threads_from_another(consumers):
    busy, quiet = consumers.queue("busy", concurrency=4), consumers.queue("quiet", ["succeed"])
    consumers.send(60, name="busy", key=str, wait_for="go", work=0.05)
    consumers.send(5, name="quiet")
    consumers.start("--threads", "2")
    wait_until(lambda: consumers.attempts() and not (consumers.ready(busy) or consumers.ready(quiet)))
    assert len(consumers.attempts()) <= 2
    consumers.open("go")
    assert max(consumers.handled(65).index(number) for number in range(60, 65)) < 20


def test_default_pool_grows_to_the_largest_concurrency(consumers):
    consumers.queue(ordered=False, concurrency=18)
    consumers.send(19, wait_for="go")
    consumers.start()
    wait_until(lambda: len(consumers.attempts()) == 18)
