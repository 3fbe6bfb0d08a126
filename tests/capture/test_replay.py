"""Replaying the events alone rebuilds the tables, whatever the program that wrote them."""

import contextlib
import random
from collections import Counter

import pytest
from django.db import IntegrityError, OperationalError, connections, transaction
from django.db.models import F

from flu_django.delivery.rows import to_message
from flu_django.events.wire import decode
from flu_django.models import OutboxEvent
from tests.app.models import Author, Bistro, Book, Country, Label, Novel
from tests.support.databases import PATHS, Router
from tests.support.marks import first_only
from tests.support.waiting import run_in_threads

MODELS = {"author": Author, "book": Book, "bistro": Bistro}
KEYS = range(1, 7)


class Replica:
    def __init__(self):
        self.rows = {}
        self.links = set()

    def apply(self, event):
        identity = (event.entity_name, event.entity_id)
        assert (identity in self.rows) == (event.action != "create"), event
        if event.action == "destroy":
            del self.rows[identity]
            return
        row = self.rows.setdefault(identity, {})
        assert event.changes or event.data["relations"]
        for name, (before, after) in event.changes.items():
            assert row.get(name) == before != after, (event, name)
            row[name] = after
        for name, relation in event.data.get("relations", {}).items():
            added, removed = ({(name, event.entity_id, pk) for pk in relation[side]} for side in ("added", "removed"))
            assert removed <= self.links, event
            assert not added & self.links, event
            self.links = (self.links | added) - removed

    def assert_matches_the_database(self):
        def filled(row):
            return {name: value for name, value in row.items() if value is not None}

        assert {identity: filled(row) for identity, row in self.rows.items()} == {
            (name, row[model._meta.pk.attname]): filled(row)
            for name, model in MODELS.items()
            for row in model.objects.values()
        }
        assert self.links == {
            *(("labels", *link) for link in Book.labels.through.objects.values_list("book", "label")),
            *(("friends", *link) for link in Author.friends.through.objects.values_list("from_author", "to_author")),
        }


class Program:
    """Random writes to a handful of rows. Each public method is one of them."""

    def __init__(self, seed):
        self._random = random.Random(seed)
        self._stale = []
        self._alias = Router.alias

    def _number(self):
        return self._random.randrange(3)

    def _key(self):
        return self._random.choice(KEYS)

    def _keys(self):
        return sorted(self._random.sample(KEYS, self._random.randint(1, 3)))

    def _some(self, model):
        return list(model.objects.filter(pk__in=self._keys()).order_by("pk"))

    def _author(self):
        return self._random.choice([None, *self._some(Author)])

    def _run(self, names, count, depth=0):
        for _ in range(count):
            if depth < 3 and self._random.random() < 0.15:
                self._run_in_a_block(names, depth + 1)
            else:
                getattr(self, self._random.choice(names))()

    def _run_in_a_block(self, names, depth):
        connection = connections[self._alias]
        with transaction.atomic(self._alias):
            sid = connection.savepoint()
            self._run(names, 4, depth)
            if (ending := self._random.random()) < 0.25:
                transaction.set_rollback(True, self._alias)
            elif ending < 0.5:
                connection.savepoint_rollback(sid)

    def save_author(self):
        Author(pk=self._key(), name=str(self._number())).save()

    def save_book(self):
        roles = {role: self._author() for role in ("author", "editor", "translator", "reviewer")}
        self._random.choice([Book, Novel])(pk=self._key(), pages=self._number(), **roles).save()

    def save_stale(self):
        self._stale += self._some(Book)
        if self._stale and Book.objects.filter(pk=(book := self._random.choice(self._stale)).pk).exists():
            book.pages = self._random.choice([self._number(), F("pages") + 1])
            book.save(update_fields=["pages", "title"])

    def save_child(self):
        Bistro(pk=self._key(), name=str(self._number()), stars=self._number()).save()

    def update(self):
        Book.objects.filter(pk__in=self._keys(), pages__gte=self._number()).update(pages=F("pages") + self._number())

    def update_through_a_join(self):
        Book.objects.filter(author__name=str(self._number())).update(author=self._author(), title=str(self._number()))

    def update_child(self):
        Bistro.objects.filter(pk=self._key()).update(name=str(self._number()), stars=F("stars") + 1)

    def bulk_update(self):
        Book.objects.bulk_update([Book(pk=pk, pages=self._number()) for pk in self._keys()], ["pages"])

    def bulk_create(self):
        Book.objects.bulk_create([Book(pk=pk, pages=self._number()) for pk in self._keys()], ignore_conflicts=True)

    def upsert(self):
        named = connections[self._alias].features.supports_update_conflicts_with_target
        books = [Book(pk=pk, pages=self._number()) for pk in self._keys()]
        Book.objects.bulk_create(books, update_conflicts=True, update_fields=["pages"], unique_fields=["pk"] * named)

    def move_by_reverse_key(self):
        if author := self._author():
            author.edited.set(self._some(Book))

    def change_labels(self):
        for book in self._some(Book):
            getattr(book.labels, self._random.choice(["add", "remove"]))(*self._keys())

    def change_books_of_a_label(self):
        Label.objects.get(pk=self._key()).books.set(self._some(Book), clear=self._random.random() < 0.5)

    def change_friends(self):
        if author := self._author():
            author.friends.set(self._some(Author))

    def delete(self):
        self._random.choice([Author, Book, Bistro]).objects.filter(pk=self._key()).delete()

    def delete_hand_built(self):
        Book(pk=self._key()).delete()

    def replace_label(self):
        Label.objects.filter(pk=(pk := self._key())).delete()
        Label.objects.create(pk=pk)


WRITES = [name for name in vars(Program) if not name.startswith("_")]


def stored_events():
    return [decode(to_message(row).body) for row in OutboxEvent.objects.order_by("id")]


def replay(events):
    replica = Replica()
    for event in events:
        replica.apply(event)
    replica.assert_matches_the_database()


@pytest.fixture
def labels():
    Label.objects.bulk_create(Label(pk=pk) for pk in KEYS)


@pytest.mark.parametrize("seed", first_only(0, 1, 2))
def test_events_rebuild_the_tables(each_path, labels, events, seed):
    Program(seed)._run(WRITES, 150)
    reported = events.take()
    assert min(Counter(event.action for event in reported)[action] for action in ("create", "update", "destroy")) > 3
    replay(reported)


@pytest.mark.parametrize("each_path", first_only(*PATHS), indirect=True)
def test_outbox_rows_rebuild_the_tables(each_path, labels, configure):
    configure(DELIVERY="outbox", BROKER_URL="amqp://127.0.0.1:1//")
    Program(3)._run(WRITES, 150)
    replay(stored_events())


def test_concurrent_writers_get_true_before_values_and_no_deadlock(each_path, labels, configure):
    if each_path.vendor == "sqlite":
        pytest.skip("SQLite has one writer at a time")
    configure(DELIVERY="outbox", BROKER_URL="amqp://127.0.0.1:1//")  # Its sequence is each row's commit order.
    Book.objects.bulk_create(Book(pk=pk) for pk in KEYS)
    for pk in KEYS:
        Bistro.objects.create(pk=pk)
    # Those that lock rows in the order of their keys, and so cannot deadlock untracked either.
    writes = ["save_stale", "save_child", "update", "update_child", "bulk_update", "upsert"]

    def write(seed):
        program = Program(seed)
        for _ in range(60):
            getattr(program, program._random.choice(writes))()

    run_in_threads(*(lambda seed=seed: write(seed) for seed in range(4)))
    replay(stored_events())


def test_racing_inserts_and_deletes_are_each_reported_once(each_path, labels, configure):
    if each_path.vendor == "sqlite":
        pytest.skip("SQLite has one writer at a time")
    configure(DELIVERY="outbox", BROKER_URL="amqp://127.0.0.1:1//")

    def write(seed):
        program = Program(seed)
        for _ in range(60):
            # These races can fail a write untracked too, which must then be no event.
            with contextlib.suppress(IntegrityError, OperationalError):
                getattr(
                    program, program._random.choice(["bulk_create", "upsert", "delete_hand_built", "save_author"])
                )()

    run_in_threads(*(lambda seed=seed: write(seed) for seed in range(4)))
    replay(stored_events())


def test_row_that_comes_back_just_before_its_delete_is_reported(each_path, events):
    if each_path.vendor == "sqlite":
        pytest.skip("SQLite has one writer at a time")
    rivals = [lambda: Country.objects.create(pk="fr")]

    def insert_just_before(execute, sql, *arguments):
        if sql.startswith("DELETE") and rivals:
            run_in_threads(rivals.pop())
        return execute(sql, *arguments)

    Country.objects.create(pk="de")
    with each_path.execute_wrapper(insert_just_before):
        Country.objects.filter(pk__in=["de", "fr"]).delete()
    destroyed = {event.entity_id for event in events.take() if event.action == "destroy"}
    assert "de" in destroyed
    assert destroyed == {"de", "fr"} - set(Country.objects.values_list("pk", flat=True))


def test_upsert_is_no_create_when_the_row_in_its_way_goes_and_comes_back(postgresql, events):
    meddling = [Country(pk="fr").save, Country.objects.all().delete, Country(pk="fr").save]

    def meddle_before_each_try(execute, sql, *arguments):
        if sql.startswith('INSERT INTO "app_country"') and meddling:
            run_in_threads(meddling.pop(0))
        return execute(sql, *arguments)

    with postgresql.execute_wrapper(meddle_before_each_try):
        upsert = {"update_conflicts": True, "update_fields": ["name"], "unique_fields": ["pk"]}
        Country.objects.bulk_create([Country(pk="fr", name="France")], **upsert)
    assert [event.action for event in events.take()] == ["create", "destroy", "create", "update"]
