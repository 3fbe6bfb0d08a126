"""Random programs of concurrent writers and exports. Their events come shuffled and repeated."""

import contextlib
import random
from dataclasses import replace
from functools import partial

import pytest
from django.db import IntegrityError, OperationalError, connection, transaction
from django.db.models import F

from flu_django.capture.build.registry import entity_of
from flu_django.capture.export import Export
from flu_django.events.ids import new_id
from flu_django.testing import deliver
from tests.app.models import Author, Book, Label
from tests.replicas.copies import contents
from tests.support.databases import KINDS
from tests.support.waiting import run_in_threads

KEYS = range(1, 7)


class RolledBackError(Exception):
    pass


def step(chance):
    """Few keys, so that each is destroyed and used again, and writers meet."""
    pk, some, text = chance.choice(KEYS), chance.sample(KEYS, chance.randrange(4)), f"t{chance.randrange(1000)}"
    books, authors = Book.objects.filter(pk=pk), Author.objects.filter(pk=pk)
    author, labels = Author.objects.filter(pk__in=some).first(), Label.objects.filter(pk__in=some)
    creates = [
        lambda: Author.objects.get_or_create(pk=pk, defaults={"name": text}),
        lambda: Book.objects.get_or_create(pk=pk, defaults={"title": text, "author": author}),
        lambda: Label.objects.get_or_create(pk=pk),
    ]
    updates = [
        lambda: authors.update(name=text),
        lambda: books.update(title=text, isbn=chance.choice([None, f"{pk}{text}"])),
        lambda: Book.objects.filter(pk__in=some).update(pages=F("pages") + 1, editor=author),
    ]
    links = [
        lambda: [book.labels.set(labels) for book in books],
        lambda: [book.labels.add(*labels) for book in books],
        lambda: [label.books.set(Book.objects.filter(pk__in=some)) for label in Label.objects.filter(pk=pk)],
        lambda: [each.friends.set(Author.objects.filter(pk__in=some)) for each in authors],
    ]
    deletes = [books.delete, authors.delete, Label.objects.filter(pk=pk).delete]
    (kind,) = chance.choices([creates, updates, links, deletes], [4, 2, 4, 1])
    # The one limit that the manual states: a link must not stay uncommitted while its owner's key is used again.
    if kind is creates or kind is links:
        connection.cursor().execute(f"SELECT pg_advisory_xact_lock{'_shared' * (kind is links)}(1)")
    chance.choice(kind)()


def write(seed, steps=40):
    chance = random.Random(seed)
    for _ in range(steps):
        # Writers that meet can deadlock, or point at a row that is gone. Such a transaction leaves no event.
        with contextlib.suppress(IntegrityError, OperationalError, RolledBackError), transaction.atomic():
            connection.cursor().execute("SET LOCAL lock_timeout = '50ms'")
            for _ in range(chance.randint(1, 3)):
                step(chance)
            if chance.random() < 0.1:
                raise RolledBackError


def export():
    for model in [Author, Book] * 4:
        for _ in Export(entity_of(model), {}).pages(2):
            pass


@pytest.mark.parametrize("capture", ["orm", "triggers"])
@pytest.mark.parametrize("seed", [1, *(pytest.param(seed, marks=pytest.mark.soak) for seed in range(2, 9))])
def test_the_replicas_equal_the_source(postgresql, events, make_project, use_triggers, flu_command, seed, capture):
    use_triggers(Author, Book, capture=capture)
    projects = [make_project(kind, queue=kind) for kind in KINDS]
    copies = [project.library() for project in projects]
    Label.objects.bulk_create(Label(pk=pk) for pk in KEYS)
    run_in_threads(*(partial(write, f"{seed} {writer}") for writer in range(3)), export)
    flu_command("relay", "--once", "--database", "default")
    sent, expected, chance = events.take(), contents(Author, Book, "default"), random.Random(seed)
    assert {event.action for event in sent} == {"create", "update", "destroy"}
    assert any(event.relations for event in sent)

    for project, models in zip(projects, copies, strict=True):
        # A repeat with a new id gets past the inbox, as one does after the inbox was pruned.
        arrivals = [*sent, *(replace(each, id=new_id()) for each in chance.choices(sent, k=len(sent) // 2))]
        chance.shuffle(arrivals)
        while batch := [arrivals.pop() for _ in range(min(len(arrivals), chance.choice([1, 3, 10, 40])))]:
            deliver(*batch, queue=project.queue)
        assert contents(*models, project.using) == expected
