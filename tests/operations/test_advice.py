"""The commands that the package advises are whole: run as they are printed, they end the problem."""

import ast
import contextlib
import html
import json
import re
import shlex
from datetime import timedelta

import pytest
from django.contrib.auth.models import User
from django.core.management import CommandError, load_command_class
from django.db.models import F

import flu_django as flu
from flu_django.consumers.handlers import subscriptions
from flu_django.consumers.queue import parking, pausing
from flu_django.models import OutboxEvent, ParkedEvent, RecordedEvent
from flu_django.models.consumers import PausedQueue
from flu_django.models.workers import WorkerRecord
from flu_django.operations import failures
from flu_django.workers.registry import Worker
from tests.app.models import Book
from tests.operations import rows
from tests.support.processes import ROOT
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


def test_failed_events_are_listed_and_retried(each_broker, follow, problems):
    abandoned, parked = rows.abandoned(), rows.parked(each_broker.bind("billing"))
    assert abandoned.event_id in follow("abandoned") and parked.event_id in follow("parked")
    assert not {"abandoned", "parked"} & {each["code"] for each in problems()}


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


@pytest.mark.soak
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


def test_embedded_worker_is_advised_only_while_it_is_off(no_broker, configure, problems):
    flu.subscribe("mail", id="welcome")(print)
    assert "set EMBEDDED_WORKER" in problems()[0]["advice"]
    configure(EMBEDDED_WORKER=True)
    assert "Start a web process" in problems()[0]["advice"]


def test_queue_whose_handler_was_removed_is_cleared(rabbit, follow, problems):
    flu.subscribe("old queue", id="gone")(print)
    rows.deferred("old queue", wait=60)
    subscriptions.registry.clear()
    follow("no_consumer")
    assert [each["code"] for each in problems()] == ["parked"]


def test_queue_in_the_database_whose_handler_was_removed_is_cleared(no_broker, follow, problems):
    flu.subscribe("old queue", id="gone")(print)
    Book.objects.create()
    assert flu.flush(30) == 0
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


@pytest.mark.parametrize("arguments", [["tail"], ["relay"], ["verify", "app.Book", "--queue", "copies"]])
def test_command_that_memory_cannot_serve_advises_no_broker(flu_command, arguments):
    with pytest.raises(CommandError, match="Leave BROKER_URL out"):
        flu_command(*arguments)


def test_log_of_a_parked_event_says_how_to_retry_just_that_one(rabbit, flu_command, caplog):
    row, other = (rows.parked(rabbit.bind("it's parked")) for _ in range(2))
    parking.announce(row, None, ValueError())
    (command,) = commands_in(caplog.messages[-1])
    flu_command(*command)
    assert ParkedEvent.objects.get() == other


def test_page_that_cuts_a_body_says_how_to_print_it(configure, client, flu_command):
    configure(HISTORY_DAYS=1)
    client.force_login(User.objects.create(is_staff=True, is_superuser=True))
    data = {"text": "word " * 40_000 + "end"}
    events = [flu.publish("long", data, key=key) for key in ("two words", "two words", None)]
    assert flu.flush(30) == 0
    wait_until(lambda: RecordedEvent.objects.count() == len(events))
    for row in (
        rows.abandoned(data=data),
        rows.parked(body=RecordedEvent.objects.first().body),
        *RecordedEvent.objects.all(),
    ):
        page = client.get(f"/admin/flu_django/{row._meta.model_name}/{row.pk}/change/").text
        advice = html.unescape(re.search("<code>([^<]+)</code> prints it all", page)[1])
        (command,) = commands_in(f"`{advice}`")
        assert row.event_id in (printed := flu_command(*command)) and data["text"] in printed


def source_nodes():
    """Without docstrings, which describe a command and advise none."""
    for path in (ROOT / "flu_django").rglob("*.py"):
        nodes = list(ast.walk(ast.parse(path.read_text())))
        docstrings = {node.value for node in nodes if isinstance(node, ast.Expr)}
        if path.name != "advice.py":
            yield from (
                (f"{path.name}:{node.lineno}", node) for node in {*nodes} - docstrings if isinstance(node, ast.expr)
            )


def test_every_message_gives_its_command_whole():
    """It covers the messages that no test above provokes, as far as the source spells their arguments out."""
    parser, parsed = load_command_class("flu_django", "flu").create_parser("manage.py", "flu"), 0
    for place, node in source_nodes():
        if isinstance(node, ast.Constant):
            assert not re.search(r"manage\.py|\b([Rr]un|[Uu]se|with):? `?flu ", str(node.value)), place
        elif isinstance(node, ast.Call) and ast.unparse(node.func) in ("command", "advice.command"):
            given = node.args[:2] + [each for each in node.args[2:] if not isinstance(each, ast.Starred)]
            words = [each.value if isinstance(each, ast.Constant) else "default" for each in given]
            if words and words[0] != "default" and "--help" not in words:
                parser.parse_args(re.sub("(--since|--before) default", r"\1 1h", " ".join(words)).split())
                parsed += 1
    assert parsed > 30
