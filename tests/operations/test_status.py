"""`flu status` and `flu doctor`."""

import contextlib
import json
from datetime import timedelta

import pytest
from django.core.management import CommandError
from django.db.models import F

import flu_django as flu
from flu_django.consumers.queue import pausing
from flu_django.delivery import backlog
from flu_django.models import OutboxEvent
from flu_django.models.workers import WorkerRecord
from flu_django.workers.registry import Worker
from tests.app.models import Book
from tests.operations import rows
from tests.support import servers

pytestmark = pytest.mark.usefixtures("database")


@pytest.fixture
def status(flu_command):
    def read(*arguments):
        failed = True
        with contextlib.suppress(CommandError):
            flu_command("status", "--json", *arguments)
            failed = False
        shown = json.loads(flu_command.out.getvalue())
        assert failed == (not shown["ok"]) == bool(shown["problems"])
        return shown | {"codes": [problem["code"] for problem in shown["problems"]]}

    return read


def test_healthy_system_needs_nobody(rabbit, status, flu_command):
    shown = status()
    assert (shown["ok"], shown["outboxes"][0]["events"], shown["brokers"][0]["detail"][:8]) == (True, 0, "RabbitMQ")
    assert "Nothing needs an operator" in flu_command("status")


@pytest.mark.parametrize("fault", ["refuse", "hang"])
def test_broker_that_is_away_is_a_problem(proxy, configure, status, fault):
    configure(TIMEOUT=0.2)
    getattr(proxy, fault)()
    assert (shown := status())["codes"] == ["broker_down"]
    assert "guest:guest" not in json.dumps(shown)


def test_backlog_needs_a_relay_and_then_a_young_oldest_event(each_database, rabbit, configure, status):
    configure(DELIVERY="outbox")
    Book.objects.bulk_create([Book(), Book()])
    assert status()["codes"] == ["no_relay"]
    Worker("relay", [each_database.alias]).beat()
    assert status()["codes"] == []
    OutboxEvent.objects.update(created_at=F("created_at") - timedelta(seconds=100))
    shown = status()
    assert (shown["codes"], shown["outboxes"][0]["events"], shown["workers"][0]["state"]) == (["backlog"], 2, "active")
    assert status("--max-backlog-age", "inf")["ok"]
    WorkerRecord.objects.update(heartbeat_at=F("heartbeat_at") - timedelta(seconds=11))
    assert status()["codes"] == ["no_relay"]


def test_large_backlog_is_bounded_instead_of_counted(rabbit, configure, status, monkeypatch):
    monkeypatch.setattr(backlog, "COUNTED_UP_TO", 3)
    configure(DELIVERY="outbox")
    Book.objects.bulk_create(Book() for _ in range(10))
    configure(DELIVERY="direct")
    shown = status("--max-backlog-age", "0")
    assert (shown["outboxes"][0]["events"], shown["outboxes"][0]["exact"]) == (10, False)
    assert "--once" in shown["problems"][0]["advice"]


def test_queue_without_a_consumer_has_unknown_lag(rabbit, status):
    flu.subscribe("billing", id="bill")(print)
    assert ((shown := status())["codes"], shown["queues"][0]["waiting"]) == (["no_consumer"], None)
    pausing.pause("billing")
    assert status()["ok"]
    Worker("consumer", ["billing"]).beat(
        lambda: {"lag": {"billing": {"ready": 7, "held": 0, "age": 9, "staleness": 0}}}
    )
    assert [status(*flag)["codes"] for flag in ([], ["--max-lag=6"], ["--max-lag-age=8"])] == [[], ["lag"], ["lag"]]


def test_queue_is_not_called_running_while_its_workers_have_no_broker(proxy, status):
    def state():
        return status()["queues"][0]["state"]

    Worker("consumer", ["billing"]).beat()
    assert state() == "running"
    WorkerRecord.objects.update(report={"outage": "Login was refused."})
    assert state() == "disconnected"
    WorkerRecord.objects.update(report={})
    proxy.refuse()
    assert state() == "disconnected"


def test_failed_events_are_counted_by_cause(rabbit, status):
    for reason in ("refused", "overflow", "overflow"):
        rows.abandoned(reason=reason)
    rows.parked()
    shown = status("--max-parked", "1")
    assert (shown["abandoned"], shown["parked"]) == ({"overflow": 2, "refused": 1}, {"failed": 1})
    assert shown["codes"] == ["abandoned"]


def test_control_characters_of_a_worker_do_not_reach_the_terminal(rabbit, flu_command):
    Worker("consumer", [rows.CONTROLS]).beat(lambda: {"outage": rows.CONTROLS})
    with pytest.raises(CommandError):
        flu_command("status")
    assert "reports" in (output := flu_command.out.getvalue())
    assert not rows.has_controls(output)


def test_doctor_makes_a_round_trip_that_nobody_else_sees(rabbit, flu_command):
    flu.subscribe("billing", name="create book", id="bill")(print)
    output = flu_command("doctor")
    assert "An event was confirmed and received" in output
    assert "app.Author" in output and "app.Book," not in output
    assert rabbit.take() == []


def test_doctor_knows_the_bindings_of_other_transports(use_broker, flu_command):
    broker = use_broker(servers.require("redis"))
    assert "Each tracked model has a queue" in flu_command("doctor")
    broker.channel.queue_delete(broker.queue)
    assert "No queue takes the events of" in flu_command("doctor")


@pytest.mark.parametrize(
    ("change", "fix"),
    [
        (lambda url: {"TIMEOT": 1}, "Did you mean 'TIMEOUT'"),
        (lambda url: {"BROKER_URL": url.replace(":guest", ":s3cret")}, "Check the user and password"),
        (lambda url: {"BROKER_URL": url[:-1] + "absent"}, "Check the virtual host"),
        (lambda url: {"BROKER_URL": url.replace("amqp", "amqps")}, "TLS"),
        (lambda url: {"BROKER_URL": [url, f"amqp://u:s3cret@127.0.0.1:{servers.free_port()}//"]}, "Start the broker"),
        (lambda url: {"BROKER_URL": "rabbit://127.0.0.1"}, "Its scheme is one of: database, amqp"),
        (lambda url: {"EXCHANGE_DURABLE": False}, "Match them with FLU['EXCHANGE_DURABLE']"),
        (lambda url: {"DELIVERY": "outbox"}, "Run `python manage.py flu relay`"),
    ],
)
def test_doctor_says_how_to_fix(rabbit, settings, flu_command, change, fix):
    sound, settings.FLU = settings.FLU, {**settings.FLU, **change(rabbit.url)}
    try:
        with pytest.raises(CommandError, match="1 check failed"):
            flu_command("doctor")
    finally:
        settings.FLU = sound
    assert fix in (output := flu_command.out.getvalue())
    assert "s3cret" not in output


def test_doctor_finds_missing_migrations_and_middleware_and_a_hung_broker(proxy, processes, tmp_path):
    proxy.hang()
    empty = {"default": {"ENGINE": "django.db.backends.sqlite3", "NAME": str(tmp_path / "empty.sqlite3")}}
    output = processes.manage("flu", "doctor", DATABASES=empty, MIDDLEWARE=[], flu={"TIMEOUT": 0.2}).finish(1)
    assert all(fix in output for fix in ("manage.py migrate flu_django", "to MIDDLEWARE", "any firewall"))


def test_doctor_finds_a_queue_that_is_missing_or_differs(rabbit, flu_command):
    flu.subscribe(rabbit.name("missing"), id="first")(print)
    flu.subscribe(rabbit.bind("classic"), id="second")(print)
    with pytest.raises(CommandError, match="1 check failed"):
        flu_command("doctor")
    assert all(text in flu_command.out.getvalue() for text in ("does not exist", "exists with other arguments"))
