"""Workers of one ordered queue that take different numbers of events ahead."""

import pytest

from flu_django.conf import get_settings
from flu_django.consumers.intake import prefetch
from tests.support.waiting import wait_until


@pytest.fixture
def set_prefetch(configure):
    """For the workers that start from now on."""
    return lambda queue, number: configure(QUEUES={queue: {**get_settings().queues[queue], "prefetch": number}})


@pytest.fixture
def crash(consumers, kill):
    """Starts a worker, and kills it once it has begun a call."""

    def run(queue):
        before, process = len(consumers.attempts()), consumers.start()
        wait_until(lambda: len(consumers.attempts()) > before)
        kill(process)
        wait_until(lambda: consumers.subscribers(queue) == 0)

    return run


def held_by(consumers, process, queue):
    return wait_until(lambda: consumers.reading(process, queue).get("held"))


@pytest.mark.soak
@pytest.mark.parametrize("queue_type", ["quorum", "classic"])
def test_order_survives_the_death_of_a_worker_with_a_lower_prefetch(rabbit, consumers, crash, set_prefetch, queue_type):
    queue = consumers.queue(type=queue_type, prefetch=6)
    consumers.send(8, wait_for="go")
    crash(queue)
    set_prefetch(queue, 3)
    crash(queue)
    consumers.open("go")
    consumers.start()
    assert consumers.handled(8) == list(range(8))


@pytest.mark.soak
def test_order_survives_the_removal_of_a_batch_handler(rabbit, consumers, crash):
    queue = consumers.queue(prefetch=2)
    consumers.subscribe(queue, "succeed_batch", name="other", batch=3)
    consumers.send(8, wait_for="go")
    crash(queue)
    consumers.unsubscribe("succeed_batch")
    crash(queue)
    consumers.open("go")
    consumers.start()
    assert consumers.handled(8) == list(range(8))


@pytest.mark.soak
def test_order_survives_a_look_at_a_paused_queue_with_a_lower_prefetch(
    rabbit, consumers, crash, set_prefetch, flu_command
):
    queue = consumers.queue(prefetch=6)
    consumers.send(8, wait_for="go")
    crash(queue)
    set_prefetch(queue, 3)
    flu_command("pause", queue)
    process = consumers.start()
    wait_until(lambda: (reading := consumers.reading(process, queue)) and reading["age"] is not None)
    consumers.open("go")
    flu_command("resume", queue)
    assert consumers.handled(8) == list(range(8))


@pytest.mark.soak
def test_lower_prefetch_applies_once_the_queue_has_been_empty_and_to_later_workers(
    rabbit, consumers, crash, set_prefetch
):
    queue = consumers.queue(prefetch=6)
    consumers.send(8, wait_for="first")
    crash(queue)
    set_prefetch(queue, 3)
    process = consumers.start()
    process.wait_for_output("takes 6 events ahead instead of 3")
    assert held_by(consumers, process, queue) == 6
    consumers.open("first")
    process.wait_for_output("now takes 3 events ahead")
    consumers.send(8, wait_for="second")
    wait_until(lambda: 8 in consumers.attempts() and consumers.ready(queue) == 5)
    consumers.open("second")
    assert consumers.handled(16) == list(range(16))
    process.terminate()
    process.finish()
    consumers.send(8, wait_for="never")
    assert held_by(consumers, consumers.start(), queue) == 3


@pytest.mark.soak
def test_operator_can_lower_the_prefetch_of_a_queue_with_a_backlog(rabbit, consumers, crash, set_prefetch, flu_command):
    queue = consumers.queue(prefetch=6)
    consumers.send(8, wait_for="never")
    crash(queue)
    assert "Lowered" not in flu_command("declare", "--lower-prefetch")
    set_prefetch(queue, 3)
    assert "Lowered" not in flu_command("declare")
    assert f"Lowered the prefetch of {queue!r} to 3." in flu_command("declare", "--lower-prefetch")
    assert held_by(consumers, consumers.start(), queue) == 3


@pytest.mark.soak
@pytest.mark.parametrize("options", [{"type": "classic"}, {"ordered": False}], ids=["classic", "unordered"])
def test_lower_prefetch_applies_at_once_where_order_is_not_at_stake(rabbit, consumers, crash, set_prefetch, options):
    queue = consumers.queue(prefetch=6, **options)
    consumers.send(8, wait_for="never")
    crash(queue)
    set_prefetch(queue, 3)
    assert held_by(consumers, consumers.start(), queue) == 3


def test_worker_that_was_replaced_cannot_lower_what_its_successor_recorded(each_database, configure, set_prefetch):
    configure(QUEUES={(queue := "work"): {"prefetch": 6}})
    assert prefetch.claim(queue, "first") == prefetch.claim(queue, "second") == 6
    set_prefetch(queue, 3)
    assert not prefetch.lower(queue, "first")
    assert prefetch.claim(queue, "third") == 6
    assert prefetch.lower(queue, "third")
    assert prefetch.claim(queue, "fourth") == 3


def test_recorded_prefetch_rises_at_once(each_database, configure):
    for number, expected in [(3, 3), (65_535, 65_535), (64, 65_535)]:
        configure(QUEUES={"work": {"prefetch": number}})
        assert prefetch.claim("work", "worker") == expected
