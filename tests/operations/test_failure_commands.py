import json
import socket
import threading
import time
from datetime import timedelta

import pytest
from django.core.management import CommandError
from django.utils import timezone

import flu_django as flu
from flu_django.broker import publisher
from flu_django.broker.publisher import Publisher
from flu_django.consumers.queue import parking
from flu_django.delivery.abandonment import describe_error
from flu_django.delivery.rows import to_message
from flu_django.events import wire
from flu_django.models import AbandonedEvent, OutboxEvent, ParkedEvent
from flu_django.operations import failures, retrying
from flu_django.operations.publishing import TimedPublisher
from flu_django.operations.readable import gist
from tests.operations.rows import CONTROLS, abandoned, has_controls, message, parked
from tests.support import servers


def left(model=AbandonedEvent):
    return list(model.objects.order_by("pk"))


def test_refused_event_is_listed_and_its_retry_has_the_same_id_and_bytes(database, rabbit, configure, flu_command):
    configure(MAX_ATTEMPTS=1)
    full = rabbit.refuse()
    event = flu.publish("invoice sent", {"total": "9.50"}, key="invoice:1")
    assert flu.flush(30) == 0
    assert event.id in flu_command("abandoned", "list")

    flu_command("abandoned", "retry", event.id)
    assert (flu.flush(30), len(left())) == (0, 1)

    rabbit.channel.queue_delete(full)
    assert (
        flu_command("abandoned", "retry", f" {event.id.upper()}\r") == "Retried 1 abandoned event through the outbox.\n"
    )
    rabbit.flushed()
    assert len(rabbit.messages) == 3
    assert {(sent.properties["message_id"], sent.body) for sent in rabbit.messages} == {
        (event.id, rabbit.messages[0].body)
    }
    assert left() == []


def test_retry_keeps_order_across_batches(each_database, watched, flu_command, monkeypatch):
    monkeypatch.setattr(retrying, "_READ_TOGETHER", 4)
    monkeypatch.setattr(publisher, "WINDOW_BYTES", 500)
    rows = [abandoned() for _ in range(11)]
    flu_command("abandoned", "retry", "--all")
    assert [event.id for event in watched.take(11)] == [row.event_id for row in rows]
    assert left() == []


def test_oversized_event_is_sent_only_once_the_limit_allows(database, events, configure, flu_command):
    large, small = abandoned(data={"text": "x" * 2000}, reason="oversized"), abandoned()
    configure(MAX_EVENT_BYTES=1000)
    with pytest.raises(CommandError):
        flu_command("abandoned", "retry", "--all")
    assert "MAX_EVENT_BYTES" in flu_command.err.getvalue()
    assert (events.one().id, left()) == (small.event_id, [large])
    configure(MAX_EVENT_BYTES=5000)
    flu_command("abandoned", "retry", "--all")
    assert events.one().id == large.event_id


@pytest.mark.parametrize("fault", ["refuse", "hang"])
def test_retry_in_an_outage_keeps_the_rows(database, proxy, configure, flu_command, fault):
    configure(TIMEOUT=0.3)
    rows = [parked(), parked()]
    getattr(proxy, fault)()
    with pytest.raises(CommandError, match="retry once the broker is back") as raised:
        flu_command("parked", "retry", "--all")
    assert "guest:guest" not in str(raised.value)
    assert left(ParkedEvent) == rows


def test_retry_does_not_wait_for_a_name_that_never_resolves(database, configure, flu_command, monkeypatch):
    parked()
    configure(BROKER_URL=f"amqp://127.0.0.1:{servers.free_port()}//", TIMEOUT=0.1)
    answer, resolve = threading.Event(), socket.getaddrinfo
    monkeypatch.setattr(socket, "getaddrinfo", lambda *args, **kwargs: answer.wait(60) and resolve(*args, **kwargs))
    started = time.monotonic()
    with pytest.raises(CommandError, match="confirmed nothing"):
        flu_command("parked", "retry", "--all")
    assert time.monotonic() - started < 30
    answer.set()


def test_row_that_fails_again_during_its_retry_is_kept(database, events, flu_command, monkeypatch):
    row, publish = parked(events.queue), TimedPublisher.publish

    def publish_and_fail_again(courier, messages):
        parking.park(row.queue, bytes(row.body), wire.decode(bytes(row.body)), "failed", ValueError())
        parked(events.queue, "a newcomer")
        return publish(courier, messages)

    monkeypatch.setattr(TimedPublisher, "publish", publish_and_fail_again)
    flu_command("parked", "retry", "--all")
    assert [kept.name for kept in left(ParkedEvent)] == [row.name, "a newcomer"]


def test_retry_of_an_abandoned_event_needs_no_broker(each_database, configure, flu_command, monkeypatch):
    configure(BROKER_URL=f"amqp://127.0.0.1:{servers.free_port()}//", DELIVERY="outbox")
    monkeypatch.delattr(Publisher, "publish")
    row = abandoned(key="invoice:1")
    assert "through the outbox" in flu_command("abandoned", "retry", "--all")
    waiting = to_message(OutboxEvent.objects.get())
    assert (waiting.id, waiting.body, waiting.key, left()) == (row.event_id, bytes(row.body), "invoice:1", [])


def test_parked_retry_reaches_its_queue_only_whatever_its_bytes(each_database, watched, flu_command):
    queue = watched.bind("billing", "nothing")
    bodies = [b"\xff\x00not json", b"", bytes(parked(queue, event_id="é" * 255).body)]
    rows = [parked(queue, "", event_id="", routing_key="", body=body, reason="undecodable") for body in bodies[:2]]
    assert f"row:{rows[0].pk} " in flu_command("parked", "list")
    flu_command("parked", "retry", f"row:{rows[0].pk}", f"ROW:{rows[1].pk}")
    flu_command("parked", "retry", "--queue", queue)
    assert [sent.body or b"" for sent in watched.drain(queue)] == bodies
    assert (watched.arrived(), left(ParkedEvent)) == ([], [])


def test_parked_event_whose_queue_is_gone_stays_parked_there_alone(database, watched, flu_command):
    lost = parked(watched.name("gone"))
    parked(watched.queue, event_id=lost.event_id, body=lost.body)
    with pytest.raises(CommandError, match="Kept 1 parked event"):
        flu_command("parked", "retry", lost.event_id)
    assert (watched.one().id, left(ParkedEvent)) == (lost.event_id, [lost])


@pytest.mark.parametrize(
    ("arguments", "kept"),
    [
        (["--reason", "Overflow "], ["old", "new"]),
        (["--name", "old "], ["new", "spilled"]),
        (["--before", "1d"], ["new", "spilled"]),
        (["--since", "2H", "--reason", "refused"], ["old", "spilled"]),
        (["--since", "2000-01-01", "--before", "2000-01-02t10:00z"], ["old", "new", "spilled"]),
        (["--key", ""], ["old", "new", "spilled"]),
        (["--name", "\x00\udcff"], ["old", "new", "spilled"]),
        (["--all", "--dry-run"], ["old", "new", "spilled"]),
        (["--all"], []),
    ],
)
def test_purge_takes_what_the_filters_match(database, flu_command, monkeypatch, arguments, kept):
    monkeypatch.setattr(failures, "_DELETED_TOGETHER", 2)
    abandoned("old", abandoned_at=timezone.now() - timedelta(days=2))
    abandoned("new")
    abandoned("spilled", reason="overflow")
    flu_command("abandoned", "purge", *arguments)
    assert [row.name for row in left()] == kept


@pytest.mark.parametrize("action", ["retry", "purge"])
@pytest.mark.parametrize(
    ("arguments", "complaint"),
    [
        ([], "or --all"),
        ([""], "No abandoned event has the id"),
        (["row:99999999999999999999999"], "No abandoned event has the id"),
        (["--since", "yesterday"], "Give an age"),
        (["--before", "99999999999d"], "Give an age"),
        (["--before", "0001-01-01T00:00+14:00"], "Give an age"),
        (["--reason", "tired"], "invalid choice"),
    ],
)
def test_unclear_selection_changes_nothing(database, flu_command, action, arguments, complaint):
    row = abandoned()
    with pytest.raises(CommandError, match=complaint):
        flu_command("abandoned", action, *arguments)
    assert left() == [row]


@pytest.mark.parametrize("key", ["customer:ann", "customer:" + "n" * 300], ids=["short", "long"])
def test_purge_by_key_erases_one_entity_from_both_tables(each_database, flu_command, key):
    others = [abandoned(key=other) for other in (key.upper(), key + "2", None)]
    abandoned(key=key)
    parked(key=key)
    assert f"flu parked purge --key {key}" in flu_command("abandoned", "purge", "--key", key)
    assert flu_command("parked", "purge", "--key", f"{key} ") == "Purged 1 parked event.\n"
    assert (left(), left(ParkedEvent)) == (others, [])


def test_ids_and_keys_are_found_as_they_are_pasted(database, flu_command):
    first, second, _ = abandoned(), abandoned(), abandoned(key="tag:a\nb\u202e")
    assert "Purged 2" in flu_command("abandoned", "purge", f"{first.event_id},", f"{second.event_id}, {first.event_id}")
    shown = flu_command("abandoned", "list").split()[-2]
    assert "Purged 1" in flu_command("abandoned", "purge", "--key", shown)


def test_group_of_errors_shows_its_members(database, flu_command):
    def fail():
        raise ExceptionGroup("two calls", [ValueError("first"), ExceptionGroup("inner", [KeyError("k")])])

    with pytest.raises(ExceptionGroup) as raised:
        fail()
    parked(error=parking.describe(raised.value))
    assert "ExceptionGroup: two calls (2 sub-exceptions): ValueError: first; " in flu_command("parked", "list")
    assert "KeyError: 'k'" in gist(ParkedEvent.objects.get().error, 200) and "KeyError" in describe_error(raised.value)


@pytest.mark.soak
def test_retries_that_meet_report_nothing_as_kept(database, rabbit, processes, configure):
    configure(DELIVERY="outbox")
    ParkedEvent.objects.bulk_create(
        ParkedEvent(queue=rabbit.queue, event_id=each.id, body=each.body) for each in (message() for _ in range(2000))
    )
    reports = [each.finish() for each in [processes.manage("flu", "parked", "retry", "--all") for _ in range(2)]]
    assert sum(int(report.split()[1].replace(",", "")) for report in reports) == 2000
    assert (len(rabbit.take(2000)), len(rabbit.messages), "Kept" in "".join(reports)) == (2000, 2000, False)


def test_list_is_newest_first_and_says_what_it_leaves_out(database, flu_command):
    assert flu_command("abandoned", "list") == "No abandoned events.\n"
    rows = [abandoned() for _ in range(3)]
    _, *lines, footer = flu_command("abandoned", "list", "--limit", "2").splitlines()
    assert [line.split()[0] for line in lines] == [rows[2].event_id, rows[1].event_id]
    assert footer == "These are the newest 2 of 3."


def test_control_characters_never_reach_the_terminal(database, flu_command):
    row = parked(CONTROLS, CONTROLS, {"text": CONTROLS}, key=CONTROLS, event_id=CONTROLS, error=f"a{CONTROLS}")
    assert not has_controls(flu_command("parked", "list"))
    assert not has_controls(printed := flu_command("parked", "list", "--json"))
    assert json.loads(printed)["body"].encode() == row.body
