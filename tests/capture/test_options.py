import asyncio

import pytest
from asgiref.sync import async_to_sync
from django.db import DatabaseError, connections, transaction
from django.db.models import F
from django.test.utils import CaptureQueriesContext

import flu_django as flu
from flu_django.events.wire import decode
from flu_django.models import AbandonedEvent
from tests.app.models import Author, Book, Note, Novel, Sample
from tests.support.databases import Router

pytestmark = pytest.mark.usefixtures("database")


@pytest.fixture
def track(configure):
    return lambda model=Book, **options: configure(MODELS={model._meta.label: options})


def test_fields_chooses_what_is_reported(events, track):
    track(fields=["title", "author"])
    book = Book.objects.create(title="a", pages=1)
    book.pages = 2
    book.save()
    assert events.one().changes == {"title": [None, "a"]}


def test_excluded_field_is_nowhere(events, track, configure):
    track(exclude=["author_id"], snapshot=True)
    configure(EXCLUDED_FIELDS=["title"])
    Book.objects.create(title="a", author=Author.objects.create())
    events.take()
    assert b"author_id" not in events.messages[1].body
    assert b"title" not in events.messages[1].body


def test_masked_change_still_shows(events, track):
    track(Note, mask=["text"], fields=["text", "password", "details"], snapshot=True)
    note = Note.objects.create(text="s3cret-a", details={"apiKey": "s3cret-b", "kept": 1})
    note.text, note.password, note.details = "s3cret-c", "s3cret-d", {"apiKey": "s3cret-e", "kept": 1}
    note.save()
    assert events.take()[1].changes == {
        "text": ["[FILTERED]", "[FILTERED]"],
        "password": [None, "[FILTERED]"],
        "details": [{"apiKey": "[FILTERED]", "kept": 1}] * 2,
    }
    assert not any(b"s3cret" in message.body for message in events.messages)


def test_unmask_shows_a_field_whose_name_looks_secret(events, track):
    track(Note, unmask=["password"], snapshot=True)
    Note.objects.create(password="a", details={"password": "s3cret"})
    Note.objects.update(password="b")
    created, updated = events.take()
    assert (created.after("password"), created.after("details")) == ("a", {"password": "[FILTERED]"})
    assert (updated.changes["password"], updated.data["state"]["password"]) == (["a", "b"], "b")


def test_create_names_its_tracked_fields_that_are_null(events, track, configure):
    track(fields=["title", "isbn", "author"], mask=["isbn"])
    configure(CAMELIZE_KEYS=True)
    Book.objects.create()
    Book.objects.update(isbn="1")
    Book.objects.update(isbn=None)
    Author.objects.create()
    assert [event.data.get("nulls") for event in events.take()] == [["isbn", "authorId"], None, None, None]


def has_pages(book, action):
    return book.pages > 0


def describe(book):
    return {"pages": book.pages}


def shelf_of(book):
    return f"shelf-{book.pages}"


@pytest.mark.parametrize("metadata", [f"{__name__}.describe", {"create": f"{__name__}.describe"}])
def test_functions_by_their_dotted_paths(events, track, metadata):
    track(when=f"{__name__}.has_pages", metadata=metadata, emitter=f"{__name__}.shelf_of")
    Book.objects.bulk_create([Book(pages=0), Book(pages=3)])
    event = events.one()
    assert (event.emitter, event.data["userMetadata"]) == ("shelf-3", {"pages": 3})


@pytest.mark.parametrize("name", ["shop.eu", "os.path"])
def test_emitter_with_dots_that_is_no_function_is_a_name(events, track, name):
    track(emitter=name)
    Book.objects.create()
    assert events.one().emitter == name.replace(".", "")


def test_path_that_does_not_import_abandons_the_event_and_the_write_stands(events, track):
    track(when=f"{__name__}.missing")
    Book.objects.create()
    assert (Book.objects.count(), events.take()) == (1, [])
    assert "missing" in AbandonedEvent.objects.get().error


def test_snapshot_adds_the_whole_row_to_every_action(events, track):
    track(Author, snapshot=True)
    author = Author.objects.create(name="a")
    pk = author.pk
    Author.objects.update(name="b")
    author.delete()
    assert [event.data["state"] for event in events.take()] == [{"id": pk, "name": name} for name in "abb"]


def test_when_is_asked_for_every_kind_of_write(events, track):
    track(when=lambda book, action: book.pages > 0)
    Book.objects.create(pages=0)
    Book.objects.bulk_create([Book(pages=0), Book(pages=1)])
    Book.objects.filter(pages=1).update(pages=0)
    Book.objects.all().delete()
    assert events.one().after("pages") == 1


def test_functions_get_the_applications_own_instance_with_its_key(events, track):
    track(metadata=lambda book: {"by": book.actor, "pk": book.pk}, emitter=lambda book: f"{book.actor}.app")
    books = [Book(), Book()]
    books[0].actor, books[1].actor = "ann", "bo"
    books[0].save()
    Book.objects.bulk_create(books[1:])
    assert [(event.emitter, event.data["userMetadata"]) for event in events.take()] == [
        ("annapp", {"by": "ann", "pk": books[0].pk}),
        ("boapp", {"by": "bo", "pk": books[1].pk}),
    ]


def test_functions_see_what_the_database_worked_out(events, track):
    track(Sample, metadata=lambda sample: {name: getattr(sample, name) for name in ("integer", "doubled", "preset")})
    (sample,) = Sample.objects.bulk_create([Sample(integer=1)])
    sample.integer = F("integer") + 1
    sample.save()
    assert [event.data["userMetadata"] for event in events.take()] == [
        {"integer": number, "doubled": 2 * number, "preset": 42} for number in (1, 2)
    ]


def test_metadata_by_action(events, track):
    track(metadata={"update": lambda book: {"pages": book.pages, "password": "x"}}, emitter="library")
    Book.objects.create()
    Book.objects.update(pages=3)
    created, updated = events.take()
    assert (created.data["userMetadata"], created.emitter) == ({}, "library")
    assert updated.data["userMetadata"] == {"pages": 3, "password": "[FILTERED]"}


def test_function_that_asks_the_database_nothing_adds_no_query(database, events, track):
    track(metadata=lambda book: {"pages": book.pages})
    with transaction.atomic(), CaptureQueriesContext(database) as queries:
        Book.objects.create()
    assert not [query for query in queries if "SAVEPOINT" in query["sql"]]


def test_camelized_keys(events, track, configure):
    configure(CAMELIZE_KEYS=True)
    track(metadata=lambda book: {"shelf_row": [{"far_end": True}]})
    author = Author.objects.create()
    with flu.scope({"user_id": 1}):
        Book.objects.create(author=author)
    event = events.take()[1]
    assert event.changes["authorId"] == [None, event.after("author_id")] == [None, event.associations["authorId"]]
    assert (event.data["userMetadata"], event.request_metadata) == ({"shelfRow": [{"farEnd": True}]}, {"userId": 1})


def fail_in_python(*args):
    raise LookupError("no such shelf")


def fail_in_sql(*args):
    with connections[Router.alias].cursor() as cursor:
        cursor.execute("SELECT * FROM no_such_table")


def fail_in_a_write(*args):
    Author.objects.create(name="undone")
    Author.objects.create(name=None)


@pytest.mark.parametrize("function", [fail_in_python, fail_in_sql, fail_in_a_write])
@pytest.mark.parametrize("option", ["metadata", "when", "emitter"])
def test_failing_function_leaves_the_transaction_usable(each_database, events, track, option, function):
    track(**{option: function})
    with transaction.atomic(each_database.alias):
        Book.objects.create(title="kept")
        assert not AbandonedEvent.objects.exists()
        Note.objects.create()
    assert (Book.objects.count(), Author.objects.count(), events.names()) == (1, 0, ["create note"])
    abandoned = AbandonedEvent.objects.get()
    assert (abandoned.reason, decode(bytes(abandoned.body)).after("title")) == ("unbuildable", "kept")


def test_function_that_swallows_a_failed_query_leaves_the_transaction_usable(events, track):
    def careless(book):
        with pytest.raises(DatabaseError):
            fail_in_sql()
        return {"fine": True}

    track(metadata=careless)
    with transaction.atomic():
        Book.objects.create()
    assert (Book.objects.count(), events.one().data["userMetadata"]) == (1, {"fine": True})


def test_unbuildable_event_of_a_rolled_back_write_is_not_abandoned(events, track):
    track(metadata=fail_in_python)
    with transaction.atomic():
        Book.objects.create()
        transaction.set_rollback(True)
    assert not AbandonedEvent.objects.exists()


def nested(depth):
    return {"in": nested(depth - 1)} if depth else 0


def test_row_that_cannot_be_built_spoils_no_other_event_of_its_statement(events):
    _, deep, _ = Note.objects.bulk_create(Note(pk=pk, details=nested(150) if pk == 2 else None) for pk in (1, 2, 3))
    assert [event.entity_id for event in events.take()] == [1, 3]
    assert AbandonedEvent.objects.get().key == f"note:{deep.pk}"


def endless(book):
    data = {}
    data["self"] = data
    return data


@pytest.mark.parametrize(
    ("options", "details", "reason", "cause"),
    [
        ({}, {"text": "x" * 5000}, "oversized", "MAX_EVENT_BYTES"),
        ({}, nested(150), "unbuildable", "deeper than 100"),
        ({"metadata": endless}, None, "unbuildable", "contains itself"),
        ({"metadata": lambda note: [1]}, None, "unbuildable", "must return a dict"),
        ({"metadata": lambda note: {"note": note}}, None, "unbuildable", "Note has no JSON form"),
        ({"emitter": lambda note: "x" * 300}, None, "unbuildable", "An emitter has"),
    ],
)
def test_event_past_a_limit_is_abandoned_and_the_write_stands(
    events, track, configure, options, details, reason, cause
):
    configure(MAX_EVENT_BYTES=4000)
    track(Note, **options)
    Note.objects.create(details=details)
    abandoned = AbandonedEvent.objects.get()
    assert (abandoned.reason, Note.objects.count(), events.take()) == (reason, 1, [])
    assert cause in abandoned.error


@pytest.mark.parametrize(
    ("options", "hint"),
    [
        ({"exclude": "title"}, "a list of strings"),
        ({"masks": ["title"]}, "Did you mean 'mask'"),
        ({"metadata": {"delete": print}}, "create, update, destroy"),
        ({"when": "has_pages"}, "a function or its dotted path"),
        ({"inherit": "no"}, "True or False"),
        ({"entity": "a*"}, r"without \* or #"),
    ],
)
def test_bad_option_is_refused_where_it_is_declared(options, hint):
    with pytest.raises(flu.FluError, match=hint):
        flu.track(**options)


def test_muting_some_models(events):
    with flu.muted(Novel):
        Book.objects.create()
        Author.objects.create()
        with flu.muted():
            Author.objects.create()
            flu.publish("silent", {})
        flu.publish("heard", {})
    Book.objects.create()
    assert events.names() == ["create author", "heard", "create book"]


def test_muting_decorates_async_functions_and_spares_other_tasks(events):
    @flu.muted()
    async def quiet(done):
        await Author.objects.acreate()
        await done.wait()

    async def loud(done):
        await Book.objects.acreate()
        done.set()

    async def both():
        done = asyncio.Event()
        await asyncio.gather(quiet(done), loud(done))

    async_to_sync(both)()
    assert events.names() == ["create book"]
