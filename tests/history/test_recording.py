"""Every committed event is recorded once, with the bytes that were sent."""

import contextlib
from datetime import timedelta

import pytest
from django.core.checks import run_checks
from django.db import transaction
from django.test import TestCase
from django.test.utils import CaptureQueriesContext

import flu_django as flu
from flu_django.delivery.recording.history import store
from flu_django.models import AbandonedEvent, OutboxEvent, RecordedEvent
from flu_django.workers import activity
from tests.app.models import Book, Country, Place, Restaurant, Seat
from tests.history import rows
from tests.outbox.test_survival import WRITER, active
from tests.support.waiting import wait_until


def test_change_is_recorded_but_no_rollback_or_export(each_database, rabbit, flu_command):
    with flu.scope({"user": "ada"}, request_id="r" * 300):
        book = Book.objects.create(title="Émile")
        Book.objects.update(pages=3)
        with transaction.atomic(each_database.alias):
            Book.objects.update(pages=4)
            transaction.set_rollback(True, each_database.alias)
    flu_command("export", "app.Book")
    created, updated, exported = rabbit.take(3)
    assert [bytes(row.body) for row in RecordedEvent.objects.of(book)] == [each.body for each in rabbit.messages[:2]]
    row = RecordedEvent.objects.of(book).last()
    assert (row.event, row.event_id, row.name, row.emitter) == (updated, updated.id, "update book", "shop")
    assert (row.key, row.occurred_at, row.causation_id) == (created.key, updated.timestamp, "")
    assert (RecordedEvent.objects.count(), exported.status) == (2, "replayed")
    assert flu_command("history", "--request", "r" * 300, "--json").count("\n") == 2


def test_raw_sql_under_triggers_is_recorded(postgresql, rabbit, use_triggers, flu_command):
    use_triggers(Book)
    book = Book.objects.create()
    with postgresql.cursor() as cursor:
        cursor.execute("UPDATE app_book SET pages = 7")
    assert "waits in the outbox" in flu_command("history", f"book:{book.pk}")
    flu_command("relay", "--once", "--database", "default")
    assert [row.event for row in RecordedEvent.objects.of(book)] == rabbit.take(2)


def test_nothing_is_recorded_by_default(database, rabbit, configure):
    configure(HISTORY_DAYS=0)
    Book.objects.create()
    assert (flu.flush(30), RecordedEvent.objects.count()) == (0, 0)


@pytest.mark.parametrize("days", [-1, "30", True])
def test_wrong_history_days_fails_check(configure, days):
    configure(HISTORY_DAYS=days)
    assert "None for ever" in run_checks(tags=["flu_django"])[0].hint
    configure(HISTORY_DAYS=0)


def test_with_no_broker_the_write_makes_no_query_for_the_history(each_database, events):
    with CaptureQueriesContext(each_database) as queries:
        Book.objects.bulk_create(Book(pk=pk) for pk in range(1, 1501))
        flu.flush(30)
    assert not [query for query in queries if "flu_django_" in query["sql"]]
    assert rows.ids() == [event.id for event in events.take(1500)]


def test_history_in_a_test_case_is_rolled_back_with_it(database, events):
    with (block := transaction.atomic()):
        block._from_testcase = True
        with TestCase.captureOnCommitCallbacks(execute=True):
            book = Book.objects.create()
        assert RecordedEvent.objects.of(book).count() == 1
        transaction.set_rollback(True)
    assert (flu.flush(30), rows.ids()) == (0, [])


@pytest.mark.parametrize("reader", [contextlib.nullcontext, transaction.atomic])
@pytest.mark.parametrize("keys", [{}, {"DELIVERY": "outbox"}], ids=["default", "with no relay"])
def test_code_that_has_committed_reads_its_events_at_once_in_an_outage(each_database, proxy, configure, keys, reader):
    configure(**keys)
    proxy.hang()
    book = Book.objects.create()
    events = RecordedEvent.objects.of(book)
    for pages in range(1, 6):
        Book.objects.update(pages=pages)
        with reader(each_database.alias):
            assert (events.count(), events.last().event.after("pages")) == (1 + pages, pages)
    proxy.close()


def test_reading_records_no_event_of_the_readers_own_open_transaction(postgresql, rabbit):
    first = flu.publish("committed", {})
    with transaction.atomic():
        Book.objects.bulk_create(Book() for _ in range(600))  # So many are in the outbox already.
        assert rows.ids() == [first.id]
        transaction.set_rollback(True)
    assert (flu.flush(30), rows.ids()) == (0, [first.id])


def test_sender_records_in_an_outage_the_bytes_that_it_sends_later(each_database, proxy, rabbit, processes):
    proxy.refuse()
    writer = processes.script("""
        from tests.app.models import Book
        Book.objects.bulk_create(Book(pk=pk) for pk in range(1, 1501))
        flu.flush(100)
    """)
    wait_until(lambda: RecordedEvent.objects.count() == 1500)
    proxy.heal()
    rabbit.take(1500)
    writer.finish()
    assert {bytes(row.body) for row in RecordedEvent.objects.all()} == {message.body for message in rabbit.messages}
    assert not OutboxEvent.objects.exists()


def test_abandoned_event_is_recorded_once(database, rabbit, configure, flu_command):
    configure(MAX_ATTEMPTS=1)
    full = rabbit.refuse()
    event = flu.publish("invoice sent", {})
    assert (flu.flush(30), AbandonedEvent.objects.count(), rows.ids()) == (0, 1, [event.id])
    rabbit.channel.queue_delete(full)
    flu_command("abandoned", "retry", "--all")
    assert (flu.flush(30), AbandonedEvent.objects.count(), rows.ids()) == (0, 0, [event.id])


def test_largest_event_is_recorded_whole(each_database, events):
    event = flu.publish("large", {"text": "'" * 8_000_000})
    assert wait_until(RecordedEvent.objects.first).event == event


def test_of_tells_apart_emitters_letter_cases_and_shapes_of_key(each_database, events, configure):
    configure(MODELS={"app.Country": {"emitter": lambda country: country.name}})
    made = [Country.objects.create(code="de", name="north"), Seat.objects.create(row=1, letter="a")]
    made.append(Restaurant.objects.create())
    rows.recorded(key="country:de", emitter="south")
    rows.recorded(key="country:DE", emitter="north")
    flu.flush(30)
    found = [[row.name for row in RecordedEvent.objects.of(each)] for each in (*made, Place.objects.get())]
    assert found == [["create country"], ["create seat"], ["create restaurant"], ["create restaurant"]]


def test_slow_clock_does_not_turn_a_rows_events_round(each_database):
    def event(sequence, seconds_ago):
        return rows.body(f"change {sequence}", "order:1", age=timedelta(seconds=seconds_ago), sequence=sequence)

    store([event(2, 10), event(3, 20)])
    store([event(4, 30), event(1, 40), event(5, 0)])  # The second is the retry of an abandoned event.
    assert [row.sequence for row in RecordedEvent.objects.order_by("occurred_at", "id")] == [1, 2, 3, 4, 5]


def test_history_works_without_time_zones(each_database, events, settings, flu_command):
    settings.USE_TZ, settings.TIME_ZONE = False, "Asia/Tokyo"
    Book.objects.create()
    flu.flush(30)
    assert "create book" in flu_command("history", "--since", "1m")
    assert "No recorded event" in flu_command("history", "--before", "1m")


def test_process_that_ends_at_once_has_recorded_and_counted_its_events(database, rabbit, processes):
    processes.script("[flu.publish('job done', {}) for _ in range(3)]").finish()
    assert rows.ids() == [event.id for event in rabbit.take(3)]
    assert activity.read()["published"].past_hour == 3


@pytest.mark.soak
def test_kills_of_the_relay_leave_each_confirmed_event_recorded_once(
    each_database, rabbit, configure, processes, expire_leases, flu_command
):
    configure(DELIVERY="outbox", TIMEOUT=10)
    Book.objects.bulk_create(Book(pk=pk) for pk in range(1, 6))
    writer = processes.script(WRITER.format(seed=1))
    # Each is killed at another step: with a batch confirmed, with it recorded, and wherever it happens to be.
    for step in ("recorder.Recorder.finish", "table.OutboxTable.delete", None):
        relay = processes.script(f"""
            import os
            from django.core.management import call_command
            from flu_django.delivery import table
            from flu_django.delivery.recording import recorder
            {f"{step} = lambda *arguments: os.kill(os.getpid(), 9)" if step else ""}
            call_command("flu", "relay")
        """)
        if not step:
            wait_until(lambda: relay.pid in active() and len(rows.ids()) > 200)  # noqa: B023
            relay.kill()
        relay.finish(-9)
        tables = OutboxEvent, RecordedEvent
        kept = {each for table in tables for each in table.objects.values_list("event_id", flat=True)}
        assert {event.id for event in rabbit.arrived()} <= kept
        expire_leases()
    writer.kill()
    writer.wait()
    flu_command("relay", "--once", "--database", each_database.alias)
    assert sorted(rows.ids()) == sorted(event.id for event in rabbit.arrived())
    assert len(rabbit.messages) > len(rows.ids())
