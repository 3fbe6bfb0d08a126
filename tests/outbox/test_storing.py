"""The application's side of the outbox."""

import re
from unittest import mock

import pytest
from django.db import OperationalError, connection, transaction
from django.test.utils import CaptureQueriesContext

import flu_django as flu
from flu_django.capture.orm import tables
from flu_django.delivery import storing
from flu_django.events import wire
from flu_django.models import AbandonedEvent, OutboxEvent
from tests.app.models import Book, Label, Note
from tests.transparency import sessions
from tests.transparency.twins import run


@pytest.fixture
def without_outbox_table(each_database):
    with each_database.schema_editor() as editor:
        editor.alter_db_table(OutboxEvent, OutboxEvent._meta.db_table, "elsewhere")
    yield
    with each_database.schema_editor() as editor:
        editor.alter_db_table(OutboxEvent, "elsewhere", OutboxEvent._meta.db_table)


def test_application_opens_no_broker_connection_and_a_rollback_leaves_no_row(each_database, broker, proxy):
    Book.objects.create()
    with transaction.atomic(each_database.alias):
        Book.objects.create()
        flu.publish("rolled back", {}, using=each_database.alias)
        transaction.set_rollback(True, each_database.alias)
    assert (OutboxEvent.objects.count(), flu.flush(0), proxy.accepted) == (1, 1, 0)


@pytest.mark.parametrize(
    "write",
    [
        lambda book: Book.objects.create(),
        lambda book: Book(pk=book.pk, pages=1).save(),
        lambda book: Book.objects.update(pages=1),
        lambda book: Book.objects.bulk_create([Book()]),
        lambda book: Book.objects.bulk_create(Book() for _ in range(50)),
        lambda book: book.labels.add(Label.objects.create()),
        lambda book: book.delete(),
    ],
    ids=["create", "save", "update", "bulk_create", "large bulk_create", "link", "delete"],
)
def test_write_in_autocommit_fails_with_its_outbox_row(without_outbox_table, broker, write):
    with flu.muted():
        book = Book.objects.create()
    before = list(Book.objects.values("pk", "pages", "labels"))
    with pytest.raises(flu.FluError, match=r"run `python manage\.py migrate flu_django"):
        write(book)
    assert list(Book.objects.values("pk", "pages", "labels")) == before


def test_query_log_shows_the_applications_statements_alone(each_database, broker):
    with CaptureQueriesContext(each_database) as queries:
        Book.objects.bulk_create(Book() for _ in range(1000))
    assert OutboxEvent.objects.count() == 1000
    assert queries and not any("outboxevent" in query["sql"] for query in queries)


@pytest.fixture
def round_trips(postgresql, tmp_path, monkeypatch):
    """Runs a function, and gives the first word of each statement that libpq sent, by round trip."""
    monkeypatch.setattr(tables, "FRESH_SECONDS", 1000)

    def run(function):
        libpq = postgresql.connection.pgconn
        with (tmp_path / "trace").open("w") as trace:
            libpq.trace(trace.fileno())
            function()
            libpq.untrace()
        sent = re.findall(r'\tF\t\d+\tQuery\t "(.*)"', (tmp_path / "trace").read_text())
        return [[statement.split()[0] for statement in each.split("; ")] for each in sent]

    return run


def test_storing_adds_one_round_trip_in_autocommit_and_none_to_a_transaction(broker, round_trips):
    book = Book.objects.create()
    tables.table_of(Book, connection, fresh=True)
    book.pages = 1
    assert round_trips(Book.objects.create) == [["BEGIN", "INSERT"], ["INSERT", "COMMIT"]]
    assert round_trips(book.save) == [["BEGIN", "UPDATE"], ["INSERT", "COMMIT"]]
    two_creates = transaction.atomic(lambda: (Book.objects.create(), Book.objects.create()))
    assert round_trips(two_creates) == [["BEGIN"], ["INSERT"], ["INSERT"], ["INSERT", "COMMIT"]]
    assert OutboxEvent.objects.count() == 5


def test_transaction_fails_with_its_outbox_rows(without_outbox_table, each_database, broker):
    with pytest.raises(flu.FluError, match="migrate flu_django"), transaction.atomic(each_database.alias):
        Book.objects.create()
    assert not Book.objects.exists()


def test_event_of_the_largest_size_passes_through_every_database(each_database, broker, flu_command):
    event = flu.publish("large", {"text": '"' * (4 * 1024 * 1024 - 500)}, using=each_database.alias)
    flu_command("relay", "--once", "--database", each_database.alias)
    assert broker.one().data == event.data


def test_memory_broker_needs_no_relay(each_database, events, configure):
    configure(DELIVERY="outbox", MAX_EVENT_BYTES=1000)
    with transaction.atomic(each_database.alias):
        book = Book.objects.create()
        flu.publish("too much", {"text": "x" * 2000}, using=each_database.alias)
        book.delete()
        assert events.take() == []
    created, destroyed = events.take()
    assert created.sequence < destroyed.sequence
    assert (OutboxEvent.objects.count(), AbandonedEvent.objects.get().reason) == (0, "oversized")


def test_rows_are_stored_across_a_reconnection(postgresql, broker):
    for _ in range(3):
        Book.objects.create()
        postgresql.close()
    assert OutboxEvent.objects.count() == 3


def stored_in_bulk(count=50):
    """Whether the rows came by COPY. They are checked against what was written."""
    with mock.patch.object(storing, "copy_rows", wraps=storing.copy_rows) as copy_rows:
        books = Book.objects.bulk_create(Book(title=f"é\\\t{number}") for number in range(count))
    rows = OutboxEvent.objects.order_by("id")
    assert [(row.key, row.size, row.notes) for row in rows] == [
        (f"book:{book.pk}", len(row.body), None) for book, row in zip(books, rows, strict=True)
    ]
    assert [wire.decode(bytes(row.body)).after("title") for row in rows] == [book.title for book in books]
    return copy_rows.called


def test_many_rows_are_stored_by_copy(postgresql, broker):
    assert stored_in_bulk()


def test_copy_keeps_what_the_relay_must_know_of_a_row(postgresql, broker, configure):
    configure(MAX_EVENT_BYTES=2000)
    Note.objects.bulk_create(Note(details="x" * 2000 * (number == 7)) for number in range(30))
    notes = OutboxEvent.objects.order_by("id").values_list("notes", flat=True)
    assert [(place, each["reason"]) for place, each in enumerate(notes) if each] == [(7, "oversized")]


def test_outbox_under_row_security_takes_many_rows(postgresql, broker):
    table = OutboxEvent._meta.db_table
    run(postgresql, f"ALTER TABLE {table} ENABLE ROW LEVEL SECURITY", f"CREATE POLICY open ON {table} USING (true)")
    try:
        with sessions.role(postgresql):
            assert not stored_in_bulk()
    finally:
        run(postgresql, f"DROP POLICY open ON {table}", f"ALTER TABLE {table} DISABLE ROW LEVEL SECURITY")


def test_many_rows_are_stored_in_the_drivers_pipeline_mode(postgresql, broker):
    with transaction.atomic(), postgresql.connection.pipeline():
        storing.store(postgresql, [wire.encode("sent", "manual", "shop", {}, {}) for _ in range(50)])
    assert OutboxEvent.objects.count() == 50


def test_failed_copy_fails_its_write_with_an_error_that_callers_retry_on(postgresql, broker):
    table = OutboxEvent._meta.db_table
    fail = "BEGIN RAISE EXCEPTION 'try again' USING ERRCODE = 'deadlock_detected'; END"
    run(
        postgresql,
        f"CREATE FUNCTION refuse() RETURNS trigger LANGUAGE plpgsql AS $$ {fail} $$",
        f"CREATE TRIGGER refuse BEFORE INSERT ON {table} FOR EACH ROW EXECUTE FUNCTION refuse()",
    )
    try:
        with pytest.raises(OperationalError, match="try again"):
            stored_in_bulk()
    finally:
        run(postgresql, "DROP FUNCTION refuse CASCADE")
    assert Book.objects.count() == 0
