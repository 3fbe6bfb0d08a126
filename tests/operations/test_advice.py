"""The commands that `flu status` advises are whole: run as they are printed, they end the problem."""

import contextlib
import json
import re
import shlex
from datetime import timedelta

import pytest
from django.core.management import CommandError
from django.db.models import F

import flu_django as flu
from flu_django.consumers.handlers import subscriptions
from flu_django.consumers.queue import pausing
from flu_django.models import OutboxEvent
from flu_django.models.consumers import PausedQueue
from flu_django.models.workers import WorkerRecord
from flu_django.operations import failures
from flu_django.workers.registry import Worker
from tests.app.models import Book
from tests.operations import rows
from tests.support.waiting import wait_until

pytestmark = pytest.mark.usefixtures("database")


def commands_in(advice):
    """The arguments of each. Whatever else mentions `flu` could not be pasted."""
    quoted = [shlex.split(text) for text in re.findall("`([^`]+)`", advice)]
    commands = [words[3:] for words in quoted if words[:3] == ["python", "manage.py", "flu"]]
    assert len(commands) == len(re.findall(r"\bflu\b(?![-_.])", advice)), advice
    return commands


@pytest.fixture
def problems(flu_command):
    def read(*arguments):
        with contextlib.suppress(CommandError):
            flu_command("status", "--json", *arguments)
        return json.loads(flu_command.out.getvalue())["problems"]

    return read


@pytest.fixture
def follow(problems, flu_command):
    """Runs each command of the advice on this problem, and returns what they printed."""

    def follow(code, *arguments):
        advice = " ".join(each["advice"] for each in problems(*arguments) if each["code"] == code)
        commands = commands_in(advice)
        assert commands, advice
        return "".join(flu_command(*command) for command in commands)

    return follow


def serve(queue, ready=0, age=0):
    Worker("consumer", [queue]).beat(lambda: {"lag": {queue: {"ready": ready, "held": 0, "age": age, "staleness": 0}}})


def test_failed_events_are_listed_and_retried(rabbit, follow, problems):
    abandoned, parked = rows.abandoned(), rows.parked(rabbit.bind("billing"))
    assert abandoned.event_id in follow("abandoned") and parked.event_id in follow("parked")
    assert problems() == []


def test_advice_on_each_reason_runs(rabbit, flu_command):
    for command in commands_in(" ".join(failures.ADVICE.values())):
        flu_command(*command)


def test_backlog_is_sent(rabbit, configure, processes, problems):
    configure(DELIVERY="outbox")
    Book.objects.create()
    configure(DELIVERY="direct")
    (problem,) = problems("--max-backlog-age=0")
    (command,) = commands_in(problem["advice"])
    processes.manage("flu", *command).finish()
    assert problems("--max-backlog-age=0") == []


def test_backlog_of_an_outage_asks_for_no_relay(proxy, configure, problems):
    configure(DELIVERY="outbox")
    Book.objects.create()
    configure(DELIVERY="direct")
    proxy.refuse()
    down, backlog = problems("--max-backlog-age=0")
    assert (commands_in(down["advice"]), commands_in(backlog["advice"])) == ([["doctor"]], [])


def test_missing_workers_are_started(rabbit, configure, processes, problems):
    configure(DELIVERY="outbox")
    queues = [rabbit.name("two words"), rabbit.name("other")]
    for queue in queues:
        flu.subscribe(queue, id="handle")(print)
    found = problems()
    assert [each["code"] for each in found] == ["no_relay", "no_consumer"]
    for (command,) in (commands_in(each["advice"]) for each in found):
        processes.script(f"""
            from django.core.management import call_command
            for queue in {queues!r}:
                flu.subscribe(queue, id="handle")(print)
            call_command("flu", *{command!r})
        """)
    wait_until(lambda: not problems())


def test_queue_whose_handler_was_removed_is_cleared(rabbit, follow, problems):
    flu.subscribe("old queue", id="gone")(print)
    rows.deferred("old queue", wait=60)
    subscriptions.registry.clear()
    follow("no_consumer")
    assert [each["code"] for each in problems()] == ["parked"]


@pytest.mark.parametrize(("age", "code"), [(None, "paused"), (600, "lag")])
def test_pause_is_a_problem_only_once_it_has_lasted_and_is_resumed(rabbit, follow, problems, age, code):
    flu.subscribe(queue := "it's late", id="bill")(print)
    pausing.pause(queue)
    serve(queue, ready=3, age=age and 1)
    assert problems() == []
    PausedQueue.objects.update(paused_at=F("paused_at") - timedelta(minutes=10))
    WorkerRecord.objects.all().delete()
    serve(queue, ready=3, age=age)
    assert "Resumed" in follow(code)


def test_deferred_events_of_a_late_queue_are_listed(rabbit, follow):
    for queue in ("late queue", "other"):
        flu.subscribe(queue, id="bill")(print)
    late, other = rows.deferred("late queue", wait=60), rows.deferred("other", wait=60)
    serve("late queue")
    assert late.event_id in (listed := follow("lag", "--max-lag-age=0")) and other.event_id not in listed


@pytest.mark.parametrize(("status", "exported"), [(["new", "replayed"], True), ("new", False)])
def test_gap_with_no_history_is_filled_with_the_rows_that_the_queue_takes(rabbit, follow, problems, status, exported):
    flu.subscribe(queue := rabbit.name("search"), entity="book", status=status, id="index")(print)
    Book.objects.create()
    assert flu.flush(30) == 0
    rabbit.channel.exchange_delete(rabbit.exchange)
    Book.objects.create()
    assert flu.flush(30) == 0
    serve(queue)
    assert re.findall("Exported (.*)", follow("routing_lost")) == (["2 of 2 rows of app.Book."] if exported else [])
    assert problems() == []


def test_missing_trigger_is_installed_and_its_rows_are_sent(rabbit, use_triggers, configure, follow, problems):
    Book.objects.create()
    configure(DELIVERY="outbox", MODELS={"app.Book": {"capture": "triggers"}})
    assert "Exported 1 of 1" in follow("trigger")
    assert OutboxEvent.objects.exists() and [each["code"] for each in problems()] == ["no_relay"]


def test_memory_with_handlers_fails_unless_this_very_process_consumes(problems, flu_command):
    assert problems() == []
    flu.subscribe("billing", id="bill")(print)
    serve("billing")
    assert problems() == []
    WorkerRecord.objects.update(pid=F("pid") + 1)
    for _ in ("with a consumer in another process", "with none"):
        (problem,) = problems()
        assert problem["code"] == "in_memory" and "Leave BROKER_URL out" in problem["advice"]
        with pytest.raises(CommandError, match="1 check failed"):
            flu_command("doctor")
        WorkerRecord.objects.all().delete()
