import pytest
from asgiref.sync import async_to_sync
from django.core.exceptions import FieldDoesNotExist
from django.db import transaction
from django.db.models import Count, F, Max, OuterRef, QuerySet, Subquery, Value
from django.db.models.functions import Concat, Length
from django.test.utils import CaptureQueriesContext

import flu_django as flu
from flu_django.db.tables import CHUNK_SIZE
from tests.app.models import Author, Book, Country, Label, Sample

pytestmark = pytest.mark.usefixtures("each_database")


@pytest.fixture
def books(each_database, events):
    with flu.muted():
        author = Author.objects.create(name="Herbert")
        return [Book.objects.create(title="x" * pages, pages=pages, author=author) for pages in (1, 2, 3)]


def changes(events, field):
    return [event.changes[field] for event in events.take()]


def test_update_reports_the_rows_that_really_changed(books, events):
    assert Book.objects.update(pages=2) == 3
    assert [(event.entity_id, event.changes) for event in events.take()] == [
        (books[0].pk, {"pages": [1, 2]}),
        (books[2].pk, {"pages": [3, 2]}),
    ]


def test_update_that_falsifies_its_own_filter(books, events):
    assert Book.objects.filter(pages__lt=3).update(pages=F("pages") + 10) == 2
    assert changes(events, "pages") == [[1, 11], [2, 12]]


def test_update_through_a_join_that_it_breaks(books, events):
    assert Book.objects.filter(author__name="Herbert", pages=1).update(author=None) == 1
    assert changes(events, "author_id") == [[books[0].author_id, None]]


def test_update_from_annotations_and_subqueries(books, events):
    Book.objects.annotate(size=Length("title") * 100).filter(size__gt=200).update(pages=F("size"))
    assert changes(events, "pages") == [[3, 300]]
    Book.objects.filter(pages=1).update(title=Subquery(Author.objects.filter(pk=OuterRef("author")).values("name")))
    assert changes(events, "title") == [["x", "Herbert"]]


def test_update_filtered_by_an_aggregate(books, events):
    with flu.muted():
        Author.objects.create(name="Unread")
    assert Author.objects.annotate(count=Count("books")).filter(count__gt=2).update(name="Read") == 1
    assert changes(events, "name") == [["Herbert", "Read"]]


def test_update_of_a_distinct_queryset_across_a_relation_counts_each_row_once(books, events):
    assert Author.objects.filter(books__pages__gt=0).distinct().update(name=Concat("name", Value("!"))) == 1
    assert changes(events, "name") == [["Herbert", "Herbert!"]]


def test_update_of_nothing(books, events):
    assert Book.objects.none().update(pages=0) == 0
    assert Book.objects.filter(pages=99).update(pages=0) == 0
    assert events.take() == []


def test_mistakes_raise_as_ever_and_leave_the_transaction_usable(books, each_database):
    with transaction.atomic(each_database.alias):
        with pytest.raises(TypeError, match="slice"):
            Book.objects.all()[:1].update(pages=0)
        with pytest.raises(FieldDoesNotExist):
            Book.objects.filter(pages=99).update(pages=0, missing=0)
        assert Book.objects.count() == 3


def test_update_through_a_custom_queryset_and_its_async_twin(books, events):
    class Shelf(QuerySet):
        def update(self, **values):
            return super().update(title="shelved", **values)

    assert async_to_sync(Shelf(Book).filter(pages=1).aupdate)(pages=5) == 1
    assert events.one().changes == {"title": ["x", "shelved"], "pages": [1, 5]}


def test_update_forgets_the_cached_rows(books):
    queryset = Book.objects.filter(pages=1)
    assert len(queryset) == 1
    queryset.update(pages=9)
    assert len(queryset) == 0


def test_bulk_update_is_counted_once(books, events):
    books[0].pages, books[2].pages = 10, 30
    assert Book.objects.bulk_update(books, ["pages"], batch_size=2) == 3
    assert changes(events, "pages") == [[1, 10], [3, 30]]


def test_reverse_key_add_remove_and_clear(books, events):
    with flu.muted():
        editor = Author.objects.create()
    editor.edited.add(*books)
    editor.edited.remove(books[0])
    editor.edited.clear()
    assert changes(events, "editor_id") == [[None, editor.pk]] * 3 + [[editor.pk, None]] * 3


@pytest.mark.parametrize("code", ["be", Concat(Value("b"), Value("e"))])
def test_changed_primary_key_is_a_destroy_and_a_create(events, code):
    with flu.muted():
        Country.objects.create(code="bx", name="Belgium")
    assert Country.objects.update(code=code) == 1
    assert [(event.name, event.key, event.changes) for event in events.take()] == [
        ("destroy country", "country:bx", {"code": ["bx", None]}),
        ("create country", "country:be", {"code": [None, "be"], "name": [None, "Belgium"]}),
    ]


def test_generated_field_follows_an_update(events):
    with flu.muted():
        Sample.objects.create(integer=1)
    Sample.objects.update(integer=2)
    assert events.one().changes == {"integer": [1, 2], "doubled": [2, 4]}


def test_large_update_adds_a_fixed_number_of_queries_for_each_chunk(each_database, events):
    count = 2 * CHUNK_SIZE + 1
    with flu.muted():
        Book.objects.bulk_create(Book(pages=number) for number in range(count))
    with CaptureQueriesContext(each_database) as queries:
        assert Book.objects.filter(pages__lt=count).update(pages=F("pages") + count) == count
    assert len(queries) <= 4 + 3 * 5
    assert changes(events, "pages") == [[number, number + count] for number in range(count)]


def test_large_update_that_reads_its_own_table_stays_one_statement(each_database, events):
    if not each_database.features.update_can_self_select:
        pytest.skip("MySQL refuses such an update")
    with flu.muted():
        Book.objects.bulk_create(Book(pages=1) for _ in range(CHUNK_SIZE + 1))
    most = Book.objects.values("title").annotate(most=Max("pages")).values("most")
    Book.objects.update(pages=Subquery(most) + 1)
    assert changes(events, "pages") == [[1, 2]] * (CHUNK_SIZE + 1)


def test_untracked_model_adds_no_query(each_database):
    with CaptureQueriesContext(each_database) as queries:
        Label.objects.create().save()
        Label.objects.update(name="x")
    assert len(queries) == 3
