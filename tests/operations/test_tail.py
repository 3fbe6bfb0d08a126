import json
import signal

import kombu
import pytest
from django.core.management import CommandError

import flu_django as flu
from flu_django.broker.database import rows
from flu_django.broker.protocol import TAP_PREFIX
from flu_django.events import wire
from flu_django.models.clock import UtcNow
from flu_django.models.consumers import QueueBinding
from flu_django.models.deferred import DeferredEvent
from flu_django.models.workers import LeaseRecord
from flu_django.operations.readable import format_event, gist
from testproject.shop.models import Product, Tag
from tests.operations.rows import CONTROLS, has_controls, message
from tests.support import servers
from tests.support.databases import Router
from tests.support.marks import first_database
from tests.support.waiting import wait_until


@pytest.fixture
def tail(processes):
    def start(*arguments):
        process = processes.manage("flu", "tail", *arguments)
        process.wait_for_output("Listening")
        return process

    return start


def test_changes_are_printed_as_diffs_and_taken_from_no_queue(database, watched, tail):
    process = tail("PRODUCT", "--limit", "4")
    flu.publish("invoice sent", {})
    product = Product.objects.create(name=f"Tea{CONTROLS}", price="9.50")
    Product.objects.update(price=12)
    product.tags.add(tag := Tag.objects.create(label="green"))
    number = product.pk
    Product.objects.filter(pk=number).delete()
    printed = process.finish()
    assert f"new.shop.entity_change.create product  product:{number}\n" in printed
    assert '    + price: "9.50"\n' in printed
    assert '    ~ price: "9.50" -> "12.00"\n' in printed
    assert f"    + tags: [{tag.pk}]\n" in printed
    assert "invoice" not in printed
    assert not has_controls(printed)
    assert len(watched.take(5)) >= 5


def test_json_follows_a_topic_pattern_past_junk_and_an_outage(database, rabbit, proxy, tail):
    process = tail("new.*.manual.wanted", "--json")
    kombu.Producer(rabbit.channel).publish(b"\xff", exchange=rabbit.exchange, routing_key="new.x.manual.wanted")
    process.wait_for_output("Skipped 1 bytes")
    proxy.cut()
    wait_until(lambda: process.output.count("Listening") == 2)
    flu.publish("unwanted", {})
    event = flu.publish("wanted", {"text": CONTROLS})
    process.wait_for_output(event.id)
    process.send_signal(signal.SIGINT)
    printed = process.finish()
    assert [json.loads(line)["data"] for line in printed.splitlines() if line.startswith("{")] == [event.data]
    assert not has_controls(printed)
    assert "guest:guest" not in printed


def test_terminated_tail_leaves_no_queue_to_fill(database, configure, tail, tmp_path):
    configure(BROKER_URL=f"filesystem://{tmp_path}/broker")
    process = tail("#.seen")
    flu.publish("unseen", {})
    flu.publish("seen", {"total": 3})
    process.wait_for_output("total: 3")
    process.terminate()
    assert "unseen" not in process.finish()
    flu.publish("seen", {})
    assert list((tmp_path / "broker" / "messages").iterdir()) == []


def leftovers():
    leases = LeaseRecord.objects.filter(pk__startswith=TAP_PREFIX)
    return [*DeferredEvent.with_queued.all(), *QueueBinding.objects.all(), *leases]


def publish(name):
    event = flu.publish(name, {}, using=Router.alias)
    assert flu.flush(30) == 0
    return event


@first_database
def test_killed_tails_rows_are_removed_once_its_lease_is_over(each_database, no_broker, tail, expire_leases):
    process = tail()
    process.kill()
    process.wait()
    publish("unread")
    assert DeferredEvent.with_queued.count() == 1
    expire_leases()
    publish("later")
    assert leftovers() == []


def test_tail_that_ends_while_an_event_is_sent_to_it_leaves_no_row(database, no_broker, tail, monkeypatch):
    process, insert = tail(), rows.insert

    def insert_late(targets):
        process.terminate()
        process.finish()
        insert(targets)

    monkeypatch.setattr(rows, "insert", insert_late)
    publish("too late")
    assert leftovers() == []


def test_tail_that_was_stopped_for_too_long_says_that_it_missed_events(database, no_broker, processes):
    process = processes.script("""
        from flu_django.broker.database import taps
        taps._RENEW_SECONDS = 0.2
        django.core.management.call_command("flu", "tail")
    """)
    process.wait_for_output("Listening")
    process.send_signal(signal.SIGSTOP)
    wait_until(lambda: LeaseRecord.objects.update(expires_at=UtcNow()) and publish("missed") and not leftovers())
    process.send_signal(signal.SIGCONT)
    process.wait_for_output("events until then are not shown", timeout=10)
    wait_until(lambda: process.output.count("Listening") == 2)
    publish("seen again")
    process.wait_for_output("seen again")


@pytest.mark.parametrize(
    ("pattern", "complaint"),
    [("shop.order", "matches no"), ("new.shop.#.create*", "matches no"), ("x" * 256, "255"), ("#", "flu doctor")],
)
def test_tail_that_could_show_nothing_says_why(configure, flu_command, pattern, complaint):
    configure(BROKER_URL=f"amqp://127.0.0.1:{servers.free_port()}//")
    with pytest.raises(CommandError, match=complaint):
        flu_command("tail", pattern)


def test_foreign_event_of_an_odd_shape_is_still_readable():
    data = {"actionName": ["destroy"], "changes": {"id": [7, None]}, "relations": {"tags": 3}}
    event = wire.decode(message("destroy order", data, kind="entity_change").body)
    assert format_event(event).splitlines()[1:] == ["    ~ id: 7 -> null"]


def test_gist_of_a_traceback_is_its_exception():
    traceback = 'Traceback (most recent call last):\n  File "a.py", line 1, in f\n    g()\nKeyError: 7\nA note.\n'
    assert (gist(traceback), gist("Nacked.\nMore."), gist("")) == ("KeyError: 7", "Nacked.", "")
