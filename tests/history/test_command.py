"""`flu history`, and pruning."""

import json
from datetime import timedelta

import pytest
from django.core.management import CommandError

import flu_django as flu
from flu_django.delivery.recording.history import store
from flu_django.history import pruning
from flu_django.models import RecordedEvent
from tests.app.models import Book
from tests.history import rows
from tests.operations import rows as failed
from tests.support.waiting import wait_until


def test_story_of_a_row_has_who_did_what_and_what_has_not_left(each_database, events, configure, flu_command):
    flu.subscribe("billing", entity="book", id="bill", using=each_database.alias)(print)
    with flu.scope({"ip": "::1", "user": failed.CONTROLS + "ada"}, request_id="first"):
        book = Book.objects.create(title="Emma")
    store([bytes(failed.abandoned("cover drawn", key=f"book:{book.pk}").body)])
    Book.objects.update(title="Persuasion")
    flu.flush(30)
    configure(DELIVERY="outbox", BROKER_URL="amqp://127.0.0.1:1//")
    key = f"book:{book.pk}"
    book.delete()
    text = flu_command("history", f" {key} ")
    told = ["create book", '+ title: "Emma"', "ada, ip: ::1; request first", "pending in queue billing (bill)"]
    told += ["cover drawn", "was abandoned", '~ title: "Emma" -> "Persuasion"', "destroy book", "waits in the outbox"]
    places = [text.index(words) for words in told]
    assert places == sorted(places) and not failed.has_controls(text)
    assert flu_command("history", key.upper()) == text


def test_filters_choose_and_the_limit_keeps_the_latest(database, flu_command):
    old = rows.recorded("order paid", "order:1", age=timedelta(days=3), requestId="one")
    middle = rows.recorded("order sent", "order:1", age=timedelta(hours=2), emitter="depot")
    new = rows.recorded("order paid", "order:10")

    def found(*arguments):
        return [json.loads(line)["meta"]["id"] for line in flu_command("history", "--json", *arguments).splitlines()]

    expected = {
        (): [old, middle, new],
        ("order:1",): [old, middle],
        ("--name", "Order Paid"): [old, new],
        ("--request", "one"): [old],
        ("--emitter", "depot"): [middle],
        ("--since", "1d", "--before", "1h"): [middle],
        ("",): [],
        ("--limit", "2"): [middle, new],
    }
    assert {flags: found(*flags) for flags in expected} == {
        flags: [row.event_id for row in wanted] for flags, wanted in expected.items()
    }
    assert "These are the latest 2" in flu_command.err.getvalue()


def test_prune_removes_what_has_expired_in_batches(each_database, flu_command, monkeypatch):
    monkeypatch.setattr(pruning, "PRUNED_TOGETHER", 3)
    store([rows.body(age=timedelta(days=31)) for _ in range(10)])
    kept = rows.recorded(age=timedelta(days=29))
    assert "Would remove 10 events" in flu_command("history", "--prune", "--dry-run")
    assert "Removed 10 events" in flu_command("history", "--prune")
    assert RecordedEvent.objects.get() == kept


@pytest.mark.parametrize(("age", "complaint"), [("6M", "minutes or months"), ("6mo", "no time"), ("6ms", "no time")])
def test_ambiguous_unit_removes_nothing(database, flu_command, age, complaint):
    rows.recorded(age=timedelta(days=1))
    with pytest.raises(CommandError, match=complaint):
        flu_command("history", "--prune", "--before", age)
    assert RecordedEvent.objects.count() == 1


@pytest.mark.parametrize("age", ["120m", "120 Min", "2H", "2 hours"])
def test_unit_may_be_spelled_out(database, flu_command, age):
    store([rows.body(age=timedelta(hours=hours)) for hours in (1, 3)])
    assert "Would remove 1 event " in flu_command("history", "--prune", "--before", age, "--dry-run")


@pytest.mark.parametrize("days", [0, None, 10**9])
def test_nothing_expires_with_history_off_or_kept_for_ever(database, configure, flu_command, days):
    configure(HISTORY_DAYS=days)
    rows.recorded(age=timedelta(days=4000))
    flu_command("history", "--prune")
    with pytest.raises(CommandError, match="flu forget"):
        flu_command("history", "order:1", "--prune", "--before", "1d")
    assert RecordedEvent.objects.count() == 1
    assert "Removed 1 event " in flu_command("history", "--prune", "--before", "1d")


@pytest.mark.parametrize("worker", ["relay", "consumer"])
def test_workers_prune(consumers, processes, worker):
    rows.recorded(age=timedelta(days=31))
    kept = rows.recorded()
    consumers.queue()
    process = consumers.start() if worker == "consumer" else processes.manage("flu", "relay")
    wait_until(lambda: rows.ids() == [kept.event_id])
    process.terminate()
    process.finish()
