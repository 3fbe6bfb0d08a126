"""`rows_changed`: what the hooks saw, for the package's own handler and for users' receivers."""

import pytest
from django.db import transaction
from django.db.models import F
from django.db.models.signals import ModelSignal, post_save

import flu_django as flu
from flu_django.capture.build import handlers
from flu_django.db.tables import CHUNK_SIZE
from flu_django.signals import rows_changed
from tests.app.models import Author, Bistro, Book, Label, Note, Place, Seat


@pytest.fixture
def connect():
    connected = []

    def connect(signal, receiver, **options):
        signal.connect(receiver, weak=False, **options)
        connected.append((signal, receiver, options))

    yield connect
    for signal, receiver, options in connected:
        signal.disconnect(receiver, **options)


@pytest.fixture
def heard(events, connect):
    heard = []
    connect(rows_changed, lambda sender, using, changes, **kwargs: heard.append((sender, using, changes)))
    return heard


def test_each_write_sends_its_rows(each_path, heard):
    book = Book.objects.create(pk=1, pages=1)
    Book.objects.bulk_create([Book(pk=2, pages=2), Book(pk=3, pages=3)])
    Book.objects.filter(pk__gt=1).update(pages=F("pages") * 10)
    book.pages = 5
    book.save()
    book.delete()
    assert {(sender, using) for sender, using, _ in heard} == {(Book, each_path.alias)}
    assert [[(each.action, each.pk, each.after.get("pages")) for each in changes] for *_, changes in heard] == [
        [("create", 1, 1)],
        [("create", 2, 2), ("create", 3, 3)],
        [("update", 2, 20), ("update", 3, 30)],
        [("update", 1, 5)],
        [("destroy", 1, None)],
    ]
    (created,), _, (updated, _), _, (destroyed,) = (changes for *_, changes in heard)
    assert (created.before, updated.before["pages"], destroyed.before["id"], destroyed.after) == ({}, 2, 1, {})


def test_values_are_pythons_own_and_unmasked(each_database, heard):
    note = Note.objects.create(password="s3cret", details={"a": [1]})
    Seat.objects.create(row=1, letter="A")
    (created,), (seat,) = (changes for *_, changes in heard)
    assert (created.after["password"], created.after["details"]) == ("s3cret", {"a": [1]})
    assert created.after["updated_at"] == note.updated_at
    assert "s3cret" not in repr(created)
    assert seat.pk == (1, "A")


def test_sender_is_the_rows_most_derived_model(database, events, connect):
    senders = []
    assert isinstance(rows_changed, ModelSignal)
    connect(rows_changed, lambda sender, **kwargs: senders.append(sender), sender=Bistro)
    Place.objects.create()
    Bistro.objects.create()
    Place.objects.update(name="b")
    assert senders == [Bistro, Bistro]


def test_untracked_muted_and_idle_writes_send_nothing(database, heard):
    Label.objects.create()
    with flu.muted():
        book = Book.objects.create()
    book.save()
    Book.objects.filter(pk=0).update(pages=1)
    assert heard == []


def test_it_comes_before_post_save(each_database, events, connect):
    order = []
    connect(post_save, lambda **kwargs: order.append("post_save"))
    connect(rows_changed, lambda **kwargs: order.append("rows_changed"))
    Bistro.objects.create()
    assert order == ["rows_changed", "post_save"]


def test_its_handler_is_what_makes_the_events(database, events):
    rows_changed.disconnect(handlers.enqueue_events)
    try:
        Book.objects.create()
    finally:
        handlers.connect()
    Author.objects.create()
    assert events.names() == ["create author"]


def test_what_an_earlier_receiver_writes_follows_its_cause(each_database, events, connect):
    rows_changed.disconnect(handlers.enqueue_events)
    connect(rows_changed, lambda **kwargs: Author.objects.create(), sender=Book)
    handlers.connect()
    Book.objects.create()
    assert events.names() == ["create book", "create author"]


def test_what_a_receiver_writes_follows_every_row_of_a_large_write(each_path, events, connect):
    last = CHUNK_SIZE + 1
    with flu.muted():
        Book.objects.bulk_create(Book(pk=pk) for pk in range(1, last + 1))
    meddling = [lambda: Book.objects.filter(pk=last).update(pages=99)]
    connect(rows_changed, lambda **kwargs: meddling and meddling.pop()(), sender=Book)
    Book.objects.update(pages=1)
    assert [event.changes["pages"] for event in events.take() if event.entity_id == last] == [[0, 1], [1, 99]]


def test_receiver_that_raises_in_a_transaction_undoes_the_write(each_database, events, connect):
    connect(rows_changed, lambda **kwargs: 1 / 0)
    with pytest.raises(ZeroDivisionError), transaction.atomic(each_database.alias):
        Book.objects.create()
    assert (Book.objects.count(), events.take()) == (0, [])


def test_receiver_that_raises_in_autocommit_leaves_the_event_if_it_leaves_the_row(each_path, events, connect):
    connect(rows_changed, lambda **kwargs: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        Book.objects.create()
    assert Book.objects.count() == len(events.take())
