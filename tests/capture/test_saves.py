import pickle

import pytest
from django.core import serializers
from django.core.management import call_command
from django.db import DatabaseError, IntegrityError, transaction
from django.db.models import F
from django.db.models.signals import post_save
from django.test.utils import CaptureQueriesContext

import flu_django as flu
from flu_django.capture.orm.tables import table_of
from flu_django.db.transactions import in_transaction
from tests.app.models import Author, Book, Label, Note

pytestmark = pytest.mark.usefixtures("each_path")


@pytest.fixture
def book(each_path, events):
    book = Book.objects.create(title="Dune", pages=400)
    events.take()
    return book


@pytest.fixture
def on_post_save():
    connected = []

    def connect(receiver):
        connected.append(receiver)
        post_save.connect(receiver, sender=Book)

    yield connect
    for receiver in connected:
        post_save.disconnect(receiver, sender=Book)


def test_create_lists_every_value_that_is_not_null(events):
    author = Author.objects.create()
    book = Book.objects.create(title="Dune", author=author)
    event = events.take(2)[1]
    assert event.routing_key == "new.shop.entity_change.create book"
    assert event.key == f"book:{book.pk}"
    assert event.data == {
        "entityId": book.pk,
        "entityName": "book",
        "actionName": "create",
        "changes": {"id": [None, book.pk], "title": [None, "Dune"], "pages": [None, 0], "author_id": [None, author.pk]},
        "associations": {"author_id": author.pk, "editor_id": None, "translator_id": None, "reviewer_id": None},
        "userMetadata": {},
        "requestId": None,
        "requestMetadata": {},
        "nulls": ["isbn", "editor_id", "translator_id", "reviewer_id"],
    }


def test_update_lists_what_changed(book, events):
    book.pages = 401
    book.save()
    event = events.one()
    assert (event.name, event.changes) == ("update book", {"pages": [400, 401]})


def test_save_that_changes_nothing_is_no_event(book, events):
    book.save()
    book.pages = "400"
    book.save()
    assert events.take() == []


def test_auto_now_alone_is_no_event_but_shows_beside_a_change(events):
    note = Note.objects.create()
    note.scratch = "excluded"
    note.save()
    note.text = "new"
    note.save()
    _, updated = events.take(2)
    assert set(updated.changes) == {"text", "updated_at"}


@pytest.mark.parametrize(
    "obtain",
    [
        lambda book: book,
        lambda book: pickle.loads(pickle.dumps(book)),
        lambda book: Book.objects.only("title").get(),
        lambda book: Book(pk=str(book.pk), title="Dune"),
    ],
    ids=["stale", "pickled", "deferred", "hand-built"],
)
def test_before_values_come_from_the_row(book, events, obtain):
    instance = obtain(book)
    with flu.muted():
        Book.objects.update(pages=500)
    instance.pages = 600
    instance.save()
    assert events.one().changes == {"pages": [500, 600]}


def test_update_fields_reports_only_what_was_written(book, events):
    book.title, book.pages = "Unsaved", F("pages") + 1
    book.save(update_fields=["pages"])
    assert events.one().changes == {"pages": [400, 401]}


def test_save_under_a_key_that_has_no_row_is_a_create(events):
    Book(pk=77, title="Chosen").save()
    assert events.one().name == "create book"


def test_failed_saves_raise_as_ever_and_are_no_events(book, events):
    with pytest.raises(IntegrityError):
        Book.objects.create(pk=book.pk)
    with pytest.raises(DatabaseError, match="did not affect any rows"):
        Book(pk=book.pk + 1).save(update_fields=["pages"])
    assert events.take() == []


def test_post_save_receivers_still_run_after_the_commit(book, each_path, on_post_save):
    seen = []
    on_post_save(lambda **kwargs: seen.append(in_transaction(each_path)))
    book.pages = 1
    book.save()
    assert seen == [False]


def test_save_by_a_receiver_is_reported_after_its_cause(each_path, events, on_post_save):
    def number(instance, created, **kwargs):
        if created:
            instance.isbn = f"n{instance.pk}"
            instance.save()

    on_post_save(number)
    with transaction.atomic(each_path.alias):
        Book.objects.create()
    assert events.names() == ["create book", "update book"]


def fixture():
    label = Label.objects.create()
    return f'[{{"model": "app.book", "pk": 5, "fields": {{"title": "Loaded", "labels": [{label.pk}]}}}}]'


def test_loaddata_is_no_event(each_path, events, tmp_path):
    (path := tmp_path / "books.json").write_text(fixture())
    call_command("loaddata", path, database=each_path.alias, verbosity=0)
    assert Book.objects.get().labels.count() == 1
    assert events.take() == []


def test_any_other_raw_save_is_reported(each_path, events):
    for loaded in serializers.deserialize("json", fixture(), using=each_path.alias):
        loaded.save(using=each_path.alias)
    assert events.names() == ["create book", "update book"]


def test_disabled_package_adds_no_query(book, each_path, events, configure):
    configure(ENABLED=False)
    with CaptureQueriesContext(each_path) as queries:
        book.pages = 1
        book.save()
        Book.objects.update(pages=2)
        flu.publish("ignored", {})
    assert len(queries) == 2
    assert events.take() == []


def test_write_of_excluded_fields_alone_adds_no_query(each_path, events):
    if table_of(Note, each_path).traits.rewrites:
        pytest.skip("A trigger could change any column")
    note = Note.objects.create()
    with CaptureQueriesContext(each_path) as queries:
        note.save(update_fields=["scratch"])
        Note.objects.update(scratch="x")
    assert len(queries) == 2
