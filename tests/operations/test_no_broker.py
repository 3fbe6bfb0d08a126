"""What an operator reads when the queues are in the database."""

import json
import re
from datetime import timedelta

import pytest
from django.contrib.auth.models import User
from django.core.management import CommandError
from django.db.models import F
from django.utils.html import strip_tags

import flu_django as flu
from flu_django.broker.database import rows as queue_table
from flu_django.consumers.queue import pausing
from flu_django.models.consumers import PausedQueue
from flu_django.operations import failures
from tests.app.models import Book
from tests.operations import rows

pytestmark = pytest.mark.usefixtures("database", "no_broker")

_OF_A_SERVER = "RabbitMQ|AMQP|amqp|TLS|[Ee]xchange|Logged in|firewall|\\bport\\b|[Tt]he broker"


def assert_speaks_of_no_server(text):
    assert re.findall(_OF_A_SERVER, text) == []


def test_doctor_is_content_with_two_lines_of_settings(each_database, settings, flu_command):
    settings.MIDDLEWARE = []
    flu.subscribe("mail", id="welcome")(print)  # No event has been sent yet, so nothing has bound the queue.
    output = flu_command("doctor")
    assert "The queues are rows in" in output and "An event was confirmed and received" in output
    (warning,) = re.findall("^warning.*", output, re.MULTILINE)
    assert "No consumer serves queue 'mail'" in warning
    assert_speaks_of_no_server(output)


@pytest.mark.parametrize(("days", "level"), [(0, "warning"), (30, "note")])
def test_doctor_warns_of_unwanted_events_unless_the_history_keeps_them(configure, flu_command, days, level):
    configure(HISTORY_DAYS=days)
    flu.subscribe("mail", entity="book", id="welcome")(print)
    (line,) = re.findall(f"^{level} +routing.*", output := flu_command("doctor"), re.MULTILINE)
    assert "app.Author" in line and not re.search(r"app\.Book\b", line)
    assert_speaks_of_no_server(output)


def test_doctor_asks_only_for_the_migrations_of_a_new_database(processes, tmp_path):
    empty = {"DATABASES": {"default": {"ENGINE": "django.db.backends.sqlite3", "NAME": str(tmp_path / "new.sqlite3")}}}
    output = processes.manage("flu", "doctor", **empty).finish(1)
    assert "1 check failed" in output and "python manage.py migrate flu_django" in output
    assert_speaks_of_no_server(output)


def test_doctor_blames_the_database_if_the_round_trip_fails(flu_command, monkeypatch):
    monkeypatch.setattr(queue_table, "insert", lambda targets: Book.objects.extra(where=["no such column"]).count())
    with pytest.raises(CommandError, match="1 check failed"):
        flu_command("doctor")
    assert_speaks_of_no_server(output := flu_command.out.getvalue())
    assert "DATABASES['default']" in output


def test_status_and_overview_say_where_the_queues_are(flu_command, client):
    flu.subscribe("mail", id="welcome")(print)
    Book.objects.create()
    assert flu.flush(30) == 0
    for reason in ("refused", "overflow", "shutdown"):
        rows.abandoned(reason=reason)
    client.force_login(User.objects.create(is_staff=True, is_superuser=True))
    with pytest.raises(CommandError):
        flu_command("status")
    for text in (flu_command.out.getvalue(), strip_tags(client.get("/admin/flu_django/overview/").text)):
        assert "The queues are rows in PostgreSQL" in text and "unknown" not in text
        assert_speaks_of_no_server(text)
    assert_speaks_of_no_server(" ".join(failures.ADVICE.values()))


def test_long_pause_with_no_worker_is_no_problem_while_its_events_are_young(flu_command):
    flu.subscribe("mail", id="welcome")(print)
    pausing.pause("mail")
    PausedQueue.objects.update(paused_at=F("paused_at") - timedelta(hours=1))
    Book.objects.create()
    assert flu.flush(30) == 0
    (queue,) = json.loads(flu_command("status", "--json"))["queues"]
    assert (queue["state"], queue["waiting"]) == ("paused", 1) and queue["age"] < 60
