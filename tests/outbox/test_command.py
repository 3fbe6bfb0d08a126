"""`flu relay`, as an operator runs it."""

import pytest
from django.core.management import CommandError
from django.db import connections

import flu_django as flu
from flu_django.models import AbandonedEvent, OutboxEvent
from flu_django.workers.registry import list_workers
from tests.app.models import Book
from tests.support import servers
from tests.support.waiting import wait_until
from tests.support.web import fetch


def test_relay_publishes_what_waits_and_what_follows_and_stops_cleanly(each_database, watched, configure, processes):
    configure(DELIVERY="outbox")
    book = Book.objects.create()
    relay = processes.manage("flu", "relay", "--priority", "3")
    assert watched.names(1) == ["create book"]
    assert [(worker.pid, worker.priority, worker.state) for worker in list_workers()] == [(relay.pid, 3, "active")]
    book.delete()
    assert watched.names(1) == ["destroy book"]
    relay.terminate()
    relay.finish()
    assert not OutboxEvent.objects.exists()
    assert not list_workers()


@pytest.mark.soak
def test_once_drains_and_exits_whoever_is_set_to_send(database, broker, processes):
    Book.objects.bulk_create(Book() for _ in range(2500))
    processes.manage("flu", "relay", "--once", flu={"DELIVERY": "direct"}).finish()
    assert len(broker.take(2500)) == len(broker.messages) == 2500
    assert not OutboxEvent.objects.exists()


def test_one_relay_serves_every_database(use_database, watched, configure, processes):
    configure(DELIVERY="outbox")
    aliases = [use_database(kind).alias for kind in ("sqlite", "default")]
    for alias in aliases:
        Book.objects.using(alias).create(title=alias)
    databases = {alias: connections[alias].settings_dict for alias in aliases}
    processes.manage("flu", "relay", "--once", DATABASES=databases).finish()
    assert sorted(event.after("title") for event in watched.take(2)) == sorted(aliases)


def test_once_fails_in_an_outage_and_keeps_the_events(database, broker, proxy, flu_command):
    Book.objects.create()
    proxy.refuse()
    with pytest.raises(CommandError, match="Events stay in the outbox"):
        flu_command("relay", "--once", "--database", "default")
    assert OutboxEvent.objects.get().attempts == 0


@pytest.mark.soak
def test_refused_event_holds_back_its_own_key_alone_until_it_is_abandoned(each_database, broker, processes):
    def publish(name, key):
        return flu.publish(name, {}, key=key, using=each_database.alias)

    broker.refuse("*.*.*.nacked")
    processes.manage("flu", "relay", flu={"MAX_ATTEMPTS": 3})
    guilty = publish("nacked", "a")
    wait_until(OutboxEvent.objects.filter(attempts__gt=0).exists)
    publish("same key", "a")
    publish("other key", "b")
    publish("no key", None)
    assert broker.names(4) == ["nacked", "other key", "no key", "same key"]
    row = AbandonedEvent.objects.get()
    assert (row.event_id, row.reason, row.attempts) == (guilty.id, "refused", 3)
    assert [message.body for message in broker.messages[:-1] if message.event.id == guilty.id] == [bytes(row.body)] * 3


def test_retry_goes_back_through_the_outbox_with_the_same_bytes(database, broker, configure, flu_command):
    configure(MAX_ATTEMPTS=1)
    full = broker.refuse()
    flu.publish("nacked", {})
    flu_command("relay", "--once", "--database", "default")
    broker.channel.queue_delete(full)
    assert "through the outbox" in flu_command("abandoned", "retry", "--all")
    flu_command("relay", "--once", "--database", "default")
    broker.take(1)
    assert (len(broker.messages), len({message.body for message in broker.messages})) == (2, 1)
    assert not AbandonedEvent.objects.exists()


def test_probe_answers_while_the_broker_is_away(database, broker, proxy, processes):
    proxy.refuse()
    Book.objects.create()
    port = servers.free_port()
    processes.manage("flu", "relay", "--probe", port).wait_for_output("Events wait in the outbox")
    assert fetch(port, "/") == ""
