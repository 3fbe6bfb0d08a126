"""Workers whose handlers are older or newer than the events and rows that they meet."""

import pytest

from flu_django.consumers.handlers import subscriptions
from flu_django.models import ParkedEvent
from flu_django.models.deferred import DeferredEvent
from flu_django.workers.registry import list_workers
from tests.support.waiting import wait_until


def test_events_for_a_handler_that_is_not_deployed_yet_wait_for_it_in_order(consumers, flu_command):
    queue = consumers.queue(concurrency=2)
    old = consumers.start()
    wait_until(list_workers)
    consumers.subscribe(queue, "refund", name="refund")
    flu_command("declare")
    consumers.send(name="refund", key="order:1")
    consumers.send(key="order:1")
    consumers.send(key="order:2")
    assert 2 in wait_until(lambda: consumers.handled(1, key="order:2"))
    old.terminate()
    old.finish()
    consumers.start()
    assert (consumers.handled(2, key="order:1", timeout=20), ParkedEvent.objects.count()) == ([0, 1], 0)


@pytest.mark.parametrize("end", ["hour", "prune"])
def test_event_that_no_worker_comes_for_is_parked(consumers, flu_command, status, end):
    queue = consumers.queue()
    consumers.subscribe(queue, "refund", name="refund")
    flu_command("declare")
    consumers.unsubscribe("refund")
    subscriptions.registry[queue].pop()
    consumers.send(name="refund")
    consumers.send()
    process = consumers.start(constants={"queue.outcomes.DEPLOY_SECONDS": 3 if end == "hour" else 3600})
    process.wait_for_output("waits up to an hour for a newer worker")
    if end == "prune":
        assert [row.reason for row in consumers.deferred(2)] == ["deploy", "behind"]
        assert "keeps 1 event for a newer worker" in status()
        flu_command("declare", "--prune")
    assert (consumers.handled(1), ParkedEvent.objects.get().reason) == ([1], "unmatched")
    if end == "hour":  # Nobody waits for that binding again.
        consumers.send(name="refund")
        wait_until(lambda: ParkedEvent.objects.count() == 2)
        assert process.output.count("waits up to an hour") == 1


@pytest.mark.soak
def test_older_worker_keeps_a_retry_whose_handler_it_lacks(consumers, flu_command):
    queue = consumers.queue(handlers=["succeed", "record"])
    consumers.send(retries=1, after=86400)
    newer = consumers.start()
    consumers.deferred(1)
    newer.terminate()
    newer.finish()
    flu_command("deferred", "run", "--all")
    consumers.unsubscribe("record")
    older = consumers.start()
    wait_until(DeferredEvent.objects.filter(reason="deploy").exists)
    older.terminate()
    older.finish()
    consumers.subscribe(queue, "record", name="work")
    consumers.start()
    assert (consumers.handled(1, handler="record"), consumers.attempt_numbers()) == ([0], [1, 2])


@pytest.mark.soak
def test_retry_of_a_handler_that_is_gone_runs_no_other(consumers, flu_command):
    consumers.queue(handlers=["record", "refund"], max_attempts=1)
    consumers.send(fail_until="fixed")
    process = consumers.start()
    wait_until(lambda: ParkedEvent.objects.count() == 2)
    process.terminate()
    process.finish()
    consumers.open("fixed")
    consumers.unsubscribe("record")
    flu_command("parked", "retry", "--handler", "tests.consumers.handlers.record")
    consumers.start()
    row = wait_until(ParkedEvent.objects.filter(reason="unmatched").first)
    assert (row.handler[-6:], "pass that as its id=" in row.error, consumers.handled()) == ("record", True, [])
