"""`meta.sequence`: it never falls, and it orders each field and each link."""

import contextlib
from unittest.mock import Mock

import pytest
from django.apps import apps
from django.core.management import call_command
from django.core.management.color import no_style
from django.db import OperationalError, transaction
from django.db.models import QuerySet

import flu_django as flu
from flu_django.broker.publisher import WINDOW_BYTES
from flu_django.conf import get_settings
from flu_django.db import floor
from flu_django.delivery.sender import Sender
from flu_django.delivery.sequences import Sequences
from flu_django.events import wire
from flu_django.models import OutboxEvent
from flu_django.models.outbox import HighestSequence
from tests.app.models import Book, Label
from tests.support.marks import across_databases
from tests.support.waiting import run_in_threads, wait_until


def truncate(connection):
    statements = connection.ops.sql_flush(no_style(), [OutboxEvent._meta.db_table], reset_sequences=True)
    connection.ops.execute_sql_flush(statements)


def reset_sequences(connection):
    """What `manage.py sqlsequencereset flu_django` prints."""
    with connection.cursor() as cursor:
        for statement in connection.ops.sequence_reset_sql(no_style(), apps.get_app_config("flu_django").get_models()):
            cursor.execute(statement)


def recreate(connection):
    with connection.schema_editor() as editor:
        editor.delete_model(OutboxEvent)
        editor.create_model(OutboxEvent)


@pytest.fixture
def drain(broker, flu_command):
    def drain(count=0):
        with transaction.atomic(OutboxEvent.objects.db):
            for _ in range(count):
                flu.publish("counted", {}, key="k", using=OutboxEvent.objects.db)
        flu_command("relay", "--once", "--database", OutboxEvent.objects.db)
        return [event.sequence for event in broker.take(count)]

    return drain


@across_databases("reset", [truncate, reset_sequences, recreate])
def test_sequence_rises_through_resets(each_database, drain, reset):
    sequences = []
    for count in (3, 1, 5, 1, 1):
        sequences += drain(count)
        reset(each_database)
    assert sequences == sorted(set(sequences)) and len(sequences) == 11


@pytest.mark.soak
def test_running_relay_follows_a_reset(postgresql, broker, processes):
    processes.manage("flu", "relay")
    for reset in (reset_sequences, truncate, lambda connection: None):
        Book.objects.bulk_create(Book() for _ in range(2500))
        broker.take(2500)
        wait_until(lambda: not OutboxEvent.objects.exists())
        flu.publish("last", {})
        broker.take(1)
        wait_until(lambda: not OutboxEvent.objects.exists())
        reset(postgresql)
    sequences = [event.sequence for event in broker.arrived()]
    assert sequences == sorted(set(sequences))


def drain_with(sender):
    with contextlib.closing(sender.publisher):
        while sender.send_next():
            pass
        sender.send_next()


def test_reset_whose_ids_pass_the_old_ones_between_two_polls(postgresql, broker, monkeypatch):
    monkeypatch.setattr(floor, "_CHECK_SECONDS", 1000)
    truncate(postgresql)
    sender = Sender("default", get_settings())
    for count in (1100, 1300):
        Book.objects.bulk_create(Book() for _ in range(count))
        drain_with(sender)
        reset_sequences(postgresql)
    events = broker.take(2400, timeout=10)
    assert [event.entity_id for event in events] == sorted(event.entity_id for event in events)
    assert [event.sequence for event in events] == sorted({event.sequence for event in events})


def test_relay_that_was_replaced_deletes_no_new_row_for_an_old_id(postgresql, broker, monkeypatch):
    truncate(postgresql)
    first, second = (Sender("default", get_settings()) for _ in range(2))
    flu.publish("old", {})
    with monkeypatch.context() as patch, pytest.raises(OperationalError):
        patch.setattr(first.table, "delete", Mock(side_effect=OperationalError))
        drain_with(first)
    drain_with(second)
    truncate(postgresql)
    flu.publish("new", {})
    first.forget()
    drain_with(first)
    assert broker.names() == ["old", "new"]


def test_reset_in_the_hour_that_local_time_repeats(postgresql, broker, drain, settings):
    settings.USE_TZ, settings.TIME_ZONE = False, "Europe/Berlin"
    truncate(postgresql)
    before = drain(2)
    truncate(postgresql)
    flu.publish("after the reset", {})
    with postgresql.cursor() as cursor:
        cursor.execute("UPDATE flu_django_highestsequence SET reached_at = '2020-10-25 00:10Z'")
        cursor.execute("UPDATE flu_django_outboxevent SET created_at = '2020-10-25 00:20Z'")
    assert drain()[0] > max(before)


def test_repeat_keeps_its_bytes_through_a_reset(postgresql, broker, drain):
    kept = flu.publish("kept", {}, key="other")
    row = OutboxEvent.objects.get()
    before = drain(3)
    row.save()  # As if the relay had been killed before it deleted this one.
    reset_sequences(postgresql)
    flu.publish("after", {}, key="k")
    assert OutboxEvent.objects.latest("id").id == row.id + 1
    assert drain()[0] > max(before)
    first, repeat = (message.body for message in broker.messages if message.event.id == kept.id)
    assert first == repeat


def test_refused_event_keeps_its_bytes_when_the_next_batch_shows_a_reset(postgresql, broker, drain):
    full = broker.refuse("*.*.*.nacked")
    flu.publish("nacked", {"text": "x" * WINDOW_BYTES})  # A window by itself.
    row = OutboxEvent.objects.get()
    OutboxEvent.objects.all().delete()
    drain(3)
    row.save()
    reset_sequences(postgresql)
    flu.publish("after", {})
    drain_with(Sender("default", get_settings()))
    broker.channel.queue_delete(full)
    drain()
    first, *repeats = (message.event.sequence for message in broker.messages if message.event.name == "nacked")
    assert set(repeats) == {first}


def store_as_the_first_release(connection):
    message = wire.encode("stored", "manual", "shop", {}, {})
    with connection.cursor() as cursor:
        sql = "INSERT INTO flu_django_outboxevent (event_id, routing_key, body) VALUES (%s, %s, %s)"
        cursor.execute(sql, [message.id, message.routing_key, message.body])


def test_upgrade_keeps_sequences_and_remembers_where_they_were(each_database, broker, drain):
    alias = each_database.alias
    call_command("migrate", "flu_django", "0001", database=alias, verbosity=0)
    try:
        for _ in range(3):
            store_as_the_first_release(each_database)
        *sent, waiting = OutboxEvent.objects.order_by("id").values_list("id", flat=True)
        OutboxEvent.objects.filter(id__in=sent)._raw_delete(alias)
    finally:
        call_command("migrate", "flu_django", database=alias, verbosity=0)
    assert drain() == [waiting]

    flu.publish("sent by the first release", {}, using=alias)
    last = OutboxEvent.objects.get().id
    OutboxEvent.objects.all().delete()
    call_command("migrate", "flu_django", "0001", database=alias, verbosity=0)
    call_command("migrate", "flu_django", database=alias, verbosity=0)
    truncate(each_database)
    assert drain(1)[0] > last


def test_link_that_commits_late_is_kept_by_the_manuals_rule(postgresql, broker, drain):
    with flu.muted():
        book, label = Book.objects.create(title="old"), Label.objects.create()
    with transaction.atomic():
        book.labels.add(label)
        postgresql.savepoint()  # The event is stored now, and not with the COMMIT.
        run_in_threads(lambda: (Book.objects.update(title="new"), drain()))
    drain()
    update, link = broker.arrived()
    assert link.sequence < update.sequence

    for events in ([update, link], [link, update, link]):
        copy = {}
        for event in events:
            values = {field: after for field, (_, after) in event.changes.items()}
            for field, links in event.data.get("relations", {}).items():
                values |= {(field, pk): side == "added" for side in links for pk in links[side]}
            copy |= {name: max(copy.get(name, ()), (event.sequence, value)) for name, value in values.items()}
        assert {name: value for name, (_, value) in copy.items()} == {"title": "new", ("labels", label.pk): True}


def test_two_senders_make_the_record_of_a_flushed_database_at_once(each_database, configure, monkeypatch):
    configure(DELIVERY="outbox", BROKER_URL="amqp://127.0.0.1:1//")
    Book.objects.create()
    HighestSequence.objects.all().delete()
    alias, ids, create = each_database.alias, [OutboxEvent.objects.get().pk], QuerySet.bulk_create

    def let_the_other_go_first(*args, **kwargs):
        monkeypatch.setattr(QuerySet, "bulk_create", create)
        assert Sequences(alias).reserve(ids) == 0
        return create(*args, **kwargs)

    monkeypatch.setattr(QuerySet, "bulk_create", let_the_other_go_first)
    assert Sequences(alias).reserve(ids) == 0
