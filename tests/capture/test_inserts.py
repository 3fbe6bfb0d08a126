from dataclasses import replace

import pytest
from asgiref.sync import async_to_sync
from django.db import IntegrityError
from django.test.utils import CaptureQueriesContext

import flu_django as flu
from flu_django.capture.meta import lineage
from flu_django.capture.orm import tables
from tests.app.models import Bistro, Book, Mailbox, Novel, Sample, Seat, Ticket
from tests.support.waiting import run_in_threads

pytestmark = pytest.mark.usefixtures("each_database")


@pytest.fixture
def upsert(each_database):
    def upsert(instances, unique_fields, update_fields):
        named = each_database.features.supports_update_conflicts_with_target
        return type(instances[0]).objects.bulk_create(
            instances,
            update_conflicts=True,
            update_fields=update_fields,
            unique_fields=unique_fields if named else None,
        )

    return upsert


@pytest.fixture
def returns_keys(each_database):
    if not each_database.features.can_return_rows_from_bulk_insert:
        pytest.skip("MySQL tells Django nothing of the rows of a bulk_create")


@pytest.fixture
def stored(each_database):
    with flu.muted():
        return [Book.objects.create(isbn=isbn, pages=1) for isbn in "ab"]


def summary(events):
    return [(event.action, event.after("pages"), event.before("pages")) for event in events.take()]


def test_bulk_create_reports_each_row_and_sets_the_keys(returns_keys, events):
    books = Novel.objects.bulk_create([Novel(pages=1), Novel(pk=900, pages=2), Novel(pages=3)], batch_size=1)
    reported = {event.entity_id: (event.name, event.after("pages")) for event in events.take()}
    assert reported == {book.pk: ("create book", book.pages) for book in books}
    assert set(reported) == set(Book.objects.values_list("pk", flat=True))


def test_values_that_the_database_fills_in_are_reported_and_returned(returns_keys, events):
    (sample,) = async_to_sync(Sample.objects.all().abulk_create)([Sample(integer=4)])
    assert (sample.preset, sample.doubled) == (42, 8)
    event = events.one()
    assert (event.after("preset"), event.after("doubled")) == (42, 8)


def test_ignored_conflicts_are_no_events(stored, events):
    books = Book.objects.bulk_create([Book(isbn=isbn, pages=2) for isbn in "acc"], ignore_conflicts=True)
    assert [book.pk for book in books] == [None] * 3
    assert events.one().after("isbn") == "c"


def test_lone_ignored_conflict_is_no_event(events):
    with flu.muted():
        ticket = Ticket.objects.create()
    Ticket.objects.bulk_create([Ticket(pk=ticket.pk, seat=2)], ignore_conflicts=True)
    assert events.take() == []


def test_upsert_tells_creates_from_updates(returns_keys, stored, events, upsert):
    books = upsert([Book(isbn="a", pages=2), Book(isbn="b", pages=1), Book(isbn="c", pages=3)], ["isbn"], ["pages"])
    assert summary(events) == [("update", 2, 1), ("create", 3, None)]
    assert [book.pk for book in books] == list(Book.objects.order_by("isbn").values_list("pk", flat=True))


def test_upsert_on_a_composite_key(events, upsert):
    with flu.muted():
        Seat.objects.bulk_create([Seat(row=1, letter="A"), Seat(row=1, letter="B")])
    upsert([Seat(row=1, letter=letter, taken=True) for letter in "ABC"], ["row", "letter"], ["taken"])
    assert [(event.action, event.entity_id) for event in events.take()] == [
        ("update", [1, "A"]),
        ("update", [1, "B"]),
        ("create", [1, "C"]),
    ]


def test_upsert_on_a_value_that_only_the_database_knows(returns_keys, events, upsert):
    with flu.muted():
        Mailbox.objects.create(address="ann")
    upsert([Mailbox(address="ANN", unread=5), Mailbox(address="Bo")], ["folded"], ["unread"])
    updated, created = events.take()
    assert (updated.changes, created.after("folded")) == ({"unread": [0, 5]}, "bo")


def test_upsert_sees_a_row_that_was_inserted_after_its_read(each_database, events, upsert):
    if each_database.vendor == "sqlite":
        pytest.skip("SQLite has one writer at a time")
    rivals = [lambda: Book.objects.create(isbn="a", pages=1)]

    def lose_the_race(execute, sql, *arguments):
        if sql.startswith("INSERT") and rivals:
            run_in_threads(rivals.pop())
        return execute(sql, *arguments)

    with each_database.execute_wrapper(lose_the_race):
        upsert([Book(isbn="a", pages=2)], ["isbn"], ["pages"])
    assert summary(events) == [("create", 1, None), ("update", 2, 1)]


def test_failed_bulk_create_raises_as_ever_and_is_no_event(stored, events):
    with pytest.raises(IntegrityError):
        Book.objects.bulk_create([Book(isbn="c"), Book(isbn="a")], batch_size=1)
    assert events.take() == []


def test_queries_do_not_grow_with_the_rows(each_database, events, upsert):
    def count(size):
        with CaptureQueriesContext(each_database) as queries:
            Book.objects.bulk_create([Book(isbn=f"{size}-{number}") for number in range(size)])
            upsert([Book(isbn=f"{size}-{number}", pages=1) for number in range(size)], ["isbn"], ["pages"])
        return len(queries)

    assert count(2) == count(100)
    assert len(events.take()) == 204


class TestWithoutReturning:
    """As on MySQL, which only `make mysql` runs."""

    @pytest.fixture(autouse=True)
    def no_returning(self, each_database, monkeypatch):
        monkeypatch.setattr(type(each_database.features), "can_return_rows_from_bulk_insert", False)
        monkeypatch.setitem(vars(each_database.features), "can_return_rows_from_bulk_insert", False)
        read_traits = tables.read_traits
        monkeypatch.setattr(tables, "read_traits", lambda *args: replace(read_traits(*args), returns=False))
        monkeypatch.setattr(tables, "FRESH_SECONDS", 0)
        for model in (Book, *lineage(Bistro)):
            tables.table_of(model, each_database, fresh=True)

    def test_child_is_found_by_the_key_of_its_parent(self, each_database, events, monkeypatch):
        if each_database.vendor == "mysql":
            monkeypatch.setitem(vars(each_database.features), "can_return_columns_from_insert", False)
        bistro = Bistro.objects.create()
        assert [(event.name, event.key) for event in events.take()] == [("create bistro", f"place:{bistro.pk}")]

    def test_ignoring_insert_sees_a_row_that_was_deleted_after_its_read(self, each_database, stored, events):
        if each_database.vendor == "sqlite":
            pytest.skip("SQLite has one writer at a time")
        rivals = [stored[0].delete]

        def lose_the_race(execute, sql, *arguments):
            if sql.startswith("INSERT") and rivals:
                run_in_threads(rivals.pop())
            return execute(sql, *arguments)

        with each_database.execute_wrapper(lose_the_race):
            Book.objects.bulk_create([Book(pk=stored[0].pk, pages=2)], ignore_conflicts=True)
        assert events.names() == ["destroy book", "create book"]

    def test_upsert_by_an_index_that_python_cannot_ask_ends_with_a_warning(self, each_database, events, upsert, caplog):
        tables.table_of(Mailbox, each_database, fresh=True)
        with flu.muted():
            Mailbox.objects.create(address="ann")
        upsert([Mailbox(address="ANN", unread=5)], ["folded"], ["unread"])
        assert Mailbox.objects.get().unread == 5
        assert (events.take(), "rows of app.Mailbox" in caplog.text) == ([], True)

    def test_rows_are_found_by_a_unique_field(self, stored, events, upsert):
        Book.objects.bulk_create([Book(isbn="a", pages=9), Book(isbn="c", pages=3)], ignore_conflicts=True)
        upsert([Book(isbn="b", pages=2), Book(isbn="d", pages=4)], ["isbn"], ["pages"])
        assert summary(events) == [("create", 3, None), ("update", 2, 1), ("create", 4, None)]

    def test_rows_that_cannot_be_found_log_a_warning(self, events, caplog):
        Book.objects.bulk_create([Book(), Book(), Book(isbn="found")])
        assert events.one().after("isbn") == "found"
        assert "2 rows of app.Book cannot be found again" in caplog.text
