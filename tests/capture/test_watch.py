"""`watch()`: events for raw SQL."""

import pytest
from django.db import DatabaseError, transaction

import flu_django as flu
from flu_django.models import OutboxEvent
from tests.app.models import Author, Bistro, Book, Label, Place, Seat
from tests.support.waiting import run_in_threads


@pytest.fixture
def sql(each_database, events):
    """Runs raw SQL. There are three books, with as many pages as their keys say."""
    with flu.muted():
        Book.objects.bulk_create(Book(pk=pk, pages=pk) for pk in (1, 2, 3))

    def run(*statements):
        with each_database.cursor() as cursor:
            for statement in statements:
                cursor.execute(statement)

    return run


def pages(events):
    return [(event.action, event.entity_id, event.changes.get("pages")) for event in events.take()]


def test_each_difference_is_one_event(sql, events):
    with flu.watch(Book.objects.all()):
        sql("UPDATE app_book SET pages = pages + 5 WHERE id = 1", "UPDATE app_book SET pages = pages + 5 WHERE id = 1")
        sql("DELETE FROM app_book WHERE id = 2", "INSERT INTO app_book (id, title, pages) VALUES (4, '', 4)")
        assert events.take() == []
    assert pages(events) == [("destroy", 2, None), ("update", 1, [1, 11]), ("create", 4, [None, 4])]


def test_row_that_leaves_the_queryset_is_updated_and_other_rows_are_not_seen(sql, events):
    with flu.watch(Book.objects.filter(pages=1)):
        sql("UPDATE app_book SET pages = 9")
    assert pages(events) == [("update", 1, [1, 9])]


@pytest.mark.parametrize(
    "rows",
    [
        lambda: Book.objects.order_by("pk")[:1],
        lambda: Book.objects.filter(pk=1).values("title").distinct(),
        lambda: Book.objects.filter(pk=1, author__name=None).select_related("author").only("author"),
        lambda: Book.objects.filter(pk=1).select_for_update(),
    ],
    ids=["slice", "values", "outer join", "locking"],
)
def test_any_kind_of_queryset(sql, events, rows):
    with flu.watch(rows()):
        sql("UPDATE app_book SET pages = 9")
    assert pages(events) == [("update", 1, [1, 9])]


def test_change_by_the_orm_is_reported_once(sql, events):
    with flu.watch(Book.objects.filter(pk__in=[1, 2, 4])):
        sql("UPDATE app_book SET pages = 10 WHERE id = 1")
        Book.objects.filter(pk__in=[1, 3]).update(pages=20)
        Book.objects.filter(pk=2).delete()
        Book.objects.create(pk=4)
        Book.objects.create(pk=5).delete()
        sql("UPDATE app_book SET pages = 4 WHERE id = 4")
    expected = [("create", 4, [None, 4]), ("destroy", 2, None), ("update", 1, [1, 20]), ("update", 3, [3, 20])]
    assert sorted(pages(events)) == expected


def test_row_from_raw_sql_is_a_create_whatever_the_orm_then_does(sql, events):
    with flu.watch(Book.objects.filter(pages__gt=3)):
        sql("INSERT INTO app_book (id, title, pages) VALUES (4, '', 4), (5, '', 5), (6, '', 6)")
        Book.objects.filter(pk__in=[1, 4]).update(pages=10)
        Book.objects.filter(pk=5).delete()
        Book.objects.filter(pk=6).update(pages=0)
    assert sorted(pages(events)) == [("create", 4, [None, 10]), ("create", 6, [None, 0]), ("update", 1, [1, 10])]


def test_functions_of_a_delete_by_the_orm_run_before_any_row_goes(sql, events, configure):
    configure(MODELS={"app.Book": {"metadata": lambda book: {"by": book.author.name}}})
    with flu.muted():
        Book.objects.filter(pk=1).update(author=Author.objects.create(name="ann"))
    with flu.watch(Book.objects.all()):
        Author.objects.all().delete()
    assert [event.data["userMetadata"] for event in events.take() if event.name == "destroy book"] == [{"by": "ann"}]


def test_other_models_are_reported_as_ever(sql, events):
    with flu.watch(Book.objects):
        Author.objects.create()
    assert events.names() == ["create author"]


def test_nested_blocks_report_once(sql, events):
    with flu.watch(Book.objects.all()):
        sql("UPDATE app_book SET pages = 10 WHERE id = 1")
        with flu.watch(Book.objects.filter(pk__lte=2)):
            sql("UPDATE app_book SET pages = 20 WHERE id <= 2")
    assert pages(events) == [("update", 1, [1, 20]), ("update", 2, [2, 20])]


def test_error_undoes_the_block(sql, events):
    with pytest.raises(DatabaseError), flu.watch(Book.objects.all()):
        sql("UPDATE app_book SET pages = 9", "UPDATE no_such_table SET pages = 9")
    assert (Book.objects.filter(pages=9).count(), events.take()) == (0, [])


def test_what_a_savepoint_undoes_is_no_event(each_database, sql, events):
    with flu.watch(Book.objects.filter(pk=1)), transaction.atomic(each_database.alias):
        sql("UPDATE app_book SET pages = 9 WHERE id = 1")
        Book.objects.filter(pk=2).update(pages=7)
        Book.objects.filter(pk=3).delete()
        Book.objects.create(pk=4)
        transaction.set_rollback(True, each_database.alias)
    assert events.take() == []


def test_muting_holds_around_the_block_and_inside_it(sql, events):
    with flu.muted(Book), flu.watch(Book.objects.all()):
        sql("UPDATE app_book SET pages = 9 WHERE id = 1")
    with flu.watch(Book.objects.filter(pk=1)), flu.muted():
        Book.objects.filter(pk=2).update(pages=9)
    assert events.take() == []


def test_multi_table_row_is_one_event_of_its_own_model(sql, events):
    with flu.muted():
        Bistro.objects.create(pk=1)
    for stars, rows in enumerate([Place.objects.all(), Bistro.objects.all()], 1):
        with flu.watch(rows):
            sql(f"UPDATE app_place SET name = '{stars}'", f"UPDATE app_restaurant SET stars = {stars}")
        (event,) = events.take()
        assert (event.name, event.after("name"), event.after("stars")) == ("update bistro", str(stars), stars)


def test_composite_key(sql, events):
    with flu.muted():
        Seat.objects.create(row=1, letter="A")
    with flu.watch(Seat.objects.all()):
        sql("UPDATE app_seat SET letter = 'B'")
    assert [(event.action, event.entity_id) for event in events.take()] == [("destroy", [1, "A"]), ("create", [1, "B"])]


def test_links_by_their_through_model(sql, events):
    Label.objects.bulk_create(Label(pk=pk) for pk in (1, 2))
    with flu.muted():
        Book(pk=1).labels.add(1)
    with flu.watch(Book.labels.through.objects.all()):
        sql("UPDATE app_book_labels SET label_id = 2")
    assert events.one().data["relations"] == {"labels": {"added": [2], "removed": [1]}}


def test_outbox_rows_commit_with_the_block(sql, configure):
    configure(DELIVERY="outbox", BROKER_URL="amqp://127.0.0.1:1//")
    with flu.watch(Book.objects.all()):
        sql("UPDATE app_book SET pages = 9")
    assert OutboxEvent.objects.count() == 3


def test_no_other_writers_change_is_taken_for_the_blocks(each_database, sql, events):
    if each_database.vendor == "sqlite":
        pytest.skip("SQLite has one writer at a time")

    def is_locked():
        with transaction.atomic(each_database.alias):
            assert not Book.objects.filter(pk=1).select_for_update(skip_locked=True)

    with flu.watch(Book.objects.filter(pk=1)):
        run_in_threads(is_locked)


@pytest.mark.parametrize(
    ("given", "hint"), [(lambda: Book, "takes a queryset"), (Label.objects.all, "app.Label is not tracked")]
)
def test_what_cannot_be_watched_is_refused(database, given, hint):
    with pytest.raises(flu.FluError, match=hint), flu.watch(given()):
        pytest.fail("The block ran.")


def test_block_is_still_a_transaction_with_the_package_off(sql, configure):
    configure(ENABLED=False)
    with pytest.raises(LookupError), flu.watch(Book.objects.all()):
        sql("DELETE FROM app_book")
        raise LookupError
    assert Book.objects.count() == 3
