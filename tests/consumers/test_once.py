"""`flu consume --once`."""

import pytest
from django.core.management import CommandError

from flu_django.models.outbox import OutboxEvent
from tests.support import servers
from tests.support.waiting import wait_until


@pytest.mark.soak
def test_it_handles_what_waits_and_what_that_causes(each_database, each_broker, make_consumers):
    consumers = make_consumers(each_broker)
    consumers.queue("count down", ["count_down"])
    consumers.queue()
    consumers.send(200)
    consumers.send(name="count down", left=20)
    consumers.start("--once").finish()
    assert sorted(consumers.handled()) == [*range(200), *[200] * 21]
    assert not OutboxEvent.objects.exists()


@pytest.mark.soak
def test_it_sends_what_a_dead_process_left_in_the_outbox(consumers, configure):
    consumers.queue()
    configure(DELIVERY="outbox")
    consumers.send(3)
    consumers.start("--once").finish()
    assert consumers.handled() == []  # Those are a relay's to send.
    consumers.start("--once", flu={"DELIVERY": "direct"}).finish()
    assert consumers.handled() == [0, 1, 2]


def test_it_leaves_later_retries_and_paused_queues_and_says_so(consumers, flu_command):
    queue, paused = consumers.queue(concurrency=2), consumers.queue("paused")
    flu_command("pause", paused)
    consumers.send(key="a", retries=1, after=3600)
    consumers.send(2, key=lambda number: "ab"[number - 1])
    consumers.send(name="paused")
    output = consumers.start("--once").finish()
    assert consumers.handled() == [2]
    assert f"Deferred in {queue!r}, and not due yet: 2." in output and f"Queue {paused!r} is paused" in output


@pytest.mark.soak
def test_it_takes_over_from_a_killed_worker(consumers, expire_leases):
    consumers.queue()
    consumers.send(3, wait_for="go")
    killed = consumers.start()
    wait_until(consumers.attempts)
    killed.kill()
    consumers.open("go")
    once = consumers.start("--once")
    once.wait_for_output("Serving queue")
    expire_leases()
    once.finish()
    assert sorted(set(consumers.handled())) == [0, 1, 2]


@pytest.mark.soak
def test_it_fails_without_its_broker(rabbit, consumers):
    consumers.queue()
    url = f"amqp://127.0.0.1:{servers.free_port()}//"
    assert "Traceback" not in consumers.start("--once", flu={"BROKER_URL": url}).finish(1)


@pytest.mark.soak
def test_it_fails_without_its_database(postgresql, no_broker, consumers, database_proxy):
    consumers.queue()
    consumers.send(wait_for="go")
    process = consumers.start("--once", DATABASES=database_proxy.databases)
    wait_until(consumers.attempts)
    database_proxy.refuse()
    consumers.open("go")
    process.finish(1)


def test_it_does_not_go_with_reload(flu_command):
    with pytest.raises(CommandError, match="not allowed with"):
        flu_command("consume", "--once", "--reload")
