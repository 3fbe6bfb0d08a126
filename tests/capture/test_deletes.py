import pytest
from asgiref.sync import async_to_sync
from django.db.models.signals import post_delete, pre_delete
from django.test.utils import CaptureQueriesContext

import flu_django as flu
from tests.app.models import Author, Book, Label, Note, Novel

pytestmark = pytest.mark.usefixtures("each_database")


@pytest.fixture
def book(each_database):
    with flu.muted():
        return Book.objects.create(title="Dune", author=Author.objects.create())


def test_destroy_names_the_key_and_the_associations_that_the_row_had(book, events):
    pk = book.pk
    assert Book(pk=str(pk)).delete() == (1, {"app.Book": 1})
    event = events.one()
    assert (event.name, event.key, event.changes) == ("destroy book", f"book:{pk}", {"id": [pk, None]})
    assert event.associations["author_id"] == book.author_id


def test_row_that_was_already_gone_is_no_event(book, events):
    async_to_sync(Novel.objects.all().adelete)()
    book.delete()
    assert events.names() == ["destroy book"]


def test_cascade_reports_each_row_as_it_was(book, events):
    with flu.muted():
        Book.objects.create(author=book.author)
    pk = book.author_id
    assert book.author.delete() == (3, {"app.Book": 2, "app.Author": 1})
    reported = sorted((event.name, event.associations.get("author_id")) for event in events.take())
    assert reported == [("destroy author", None), ("destroy book", pk), ("destroy book", pk)]


@pytest.mark.parametrize("role", ["editor", "translator", "reviewer"], ids=["SET_NULL", "SET_DEFAULT", "SET"])
def test_cleared_key_is_an_update(book, events, role):
    with flu.muted():
        person = Author.objects.create()
        Book.objects.update(**{role: person})
    pk = person.pk
    person.delete()
    updated, destroyed = events.take()
    assert (updated.changes, destroyed.name) == ({f"{role}_id": [pk, None]}, "destroy author")


def test_functions_run_before_any_row_goes(book, events, configure):
    configure(MODELS={"app.Author": {"metadata": {"destroy": lambda author: {"books": author.books.count()}}}})
    book.author.delete()
    assert {event.name: event.data["userMetadata"] for event in events.take()}["destroy author"] == {"books": 1}


def test_veto_of_a_destroy(book, events, configure):
    configure(MODELS={"app.Book": {"when": lambda book, action: action != "destroy"}})
    book.author.delete()
    assert events.names() == ["destroy author"]


def test_delete_by_a_receiver_is_reported_after_its_cause(book, events):
    def delete_author(instance, **kwargs):
        Author.objects.all().delete()

    post_delete.connect(delete_author, sender=Book)
    try:
        book.delete()
    finally:
        post_delete.disconnect(delete_author, sender=Book)
    assert events.names() == ["destroy book", "destroy author"]


def test_tracked_model_keeps_its_fast_delete(each_database, events):
    pk = Note.objects.create(text="long").pk
    with CaptureQueriesContext(each_database) as queries:
        assert Note.objects.filter(text="long").delete() == (1, {"app.Note": 1})
    assert not [query for query in queries if "details" in query["sql"]]
    assert events.take()[1].changes == {"id": [pk, None]}


def test_raw_delete_is_no_event(each_database, events):
    Note.objects.create()
    assert Note.objects.all()._raw_delete(each_database.alias) == 1
    assert events.names() == ["create note"]


def test_functions_for_lost_links_run_before_any_row_goes(events, configure):
    configure(MODELS={"app.Book": {"metadata": lambda book: {"author": book.author.name}}})
    author = Author.objects.create(name="Le Guin")
    author.books.create().labels.add(Label.objects.create())
    events.take()
    author.delete()
    of_book = [event for event in events.take() if event.entity_name == "book"]
    assert [(event.action, event.data["userMetadata"]) for event in of_book] == [
        (action, {"author": "Le Guin"}) for action in ("update", "destroy")
    ]


def test_receiver_that_clears_a_cascading_key_of_another_row_makes_an_update(book, events):
    with flu.muted():
        other = Book.objects.create(author=Author.objects.create())

    def clear(**kwargs):
        Book.objects.filter(pk=other.pk).update(author=None)

    pre_delete.connect(clear, sender=Author)
    try:
        book.author.delete()
    finally:
        pre_delete.disconnect(clear, sender=Author)
    assert [event.changes for event in events.take() if event.key == f"book:{other.pk}"] == [
        {"author_id": [other.author_id, None]}
    ]
