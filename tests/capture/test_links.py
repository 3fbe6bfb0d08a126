import pytest
from asgiref.sync import async_to_sync
from django.test.utils import CaptureQueriesContext

import flu_django as flu
from tests.app.models import Author, Book, Club, Label, Membership


@pytest.fixture(autouse=True)
def rows(each_database):
    with flu.muted():
        for model in (Author, Book, Club, Label):
            model.objects.bulk_create(model(pk=pk) for pk in (1, 2, 3))


def links(events):
    """Each event as (owner, added, removed), or by its name if it is about no link."""
    return [
        (event.key, relation["added"], relation["removed"]) if relation else event.name
        for event in events.take()
        for relation in event.data.get("relations", {"": None}).values()
    ]


def test_add_is_an_update_of_the_declaring_model_with_the_new_links_alone(events):
    book = Book.objects.get(pk=1)
    book.labels.add(2)
    event = events.one()
    assert (event.name, event.changes) == ("update book", {})
    assert event.data["relations"] == {"labels": {"added": [2], "removed": []}}
    book.labels.add(2)
    async_to_sync(book.labels.aadd)(3, "2", 1)
    assert links(events) == [("book:1", [1, 3], [])]


def test_remove_and_clear_name_only_links_that_were_there(events):
    book = Book.objects.get(pk=1)
    book.labels.add(1, 2)
    book.labels.remove("2", 3)
    book.labels.clear()
    book.labels.clear()
    assert links(events)[1:] == [("book:1", [], [2]), ("book:1", [], [1])]


def test_set_is_a_removal_and_then_an_addition(events):
    book = Book.objects.get(pk=1)
    book.labels.set([1, 2])
    book.labels.set([2, 3])
    assert links(events)[1:] == [("book:1", [], [1]), ("book:1", [3], [])]


def test_changes_from_the_other_side_are_still_the_declaring_models(events):
    label = Label.objects.get(pk=3)
    label.books.add(1, 2)
    label.books.clear()
    assert links(events) == [("book:1", [3], []), ("book:2", [3], []), ("book:1", [], [3]), ("book:2", [], [3])]


def test_symmetrical_relation_reports_both_rows(events):
    author = Author.objects.get(pk=1)
    author.friends.add(2)
    author.friends.remove(2)
    assert links(events) == [("author:1", [2], []), ("author:2", [1], []), ("author:1", [], [2]), ("author:2", [], [1])]


def test_links_lost_to_a_delete_of_either_end(events):
    with flu.muted():
        Book.objects.get(pk=1).labels.add(1, 2)
    Label.objects.get(pk=1).delete()
    Book.objects.get(pk=1).delete()
    assert links(events) == [("book:1", [], [1]), ("book:1", [], [2]), "destroy book"]


def test_writes_to_a_through_model(events):
    membership = Membership.objects.create(club_id=1, author_id=1)
    membership.role = "chair"
    membership.save()
    membership.author_id = 2
    membership.save()
    Membership.objects.update(club=2)
    membership.delete()
    assert links(events) == [
        ("club:1", [1], []),
        ("club:1", [2], [1]),
        ("club:1", [], [2]),
        ("club:2", [2], []),
        ("club:2", [], [2]),
    ]


def test_link_with_two_rows_is_made_by_the_first_and_lost_with_the_last(events):
    first, second = (Membership.objects.create(club_id=1, author_id=1) for _ in range(2))
    first.delete()
    assert links(events) == [("club:1", [1], [])]
    second.delete()
    assert links(events) == [("club:1", [], [1])]


def test_tracked_through_model_has_its_own_events_too(events, configure):
    configure(MODELS={"app.Membership": {}})
    club = Club.objects.get(pk=1)
    club.members.add(2, through_defaults={"role": "chair"})
    club.members.clear()
    assert links(events) == ["create membership", ("club:1", [2], []), ("club:1", [], [2]), "destroy membership"]


@pytest.mark.parametrize("options", [{"exclude": ["labels"]}, {"fields": ["title"]}])
def test_relation_can_be_left_out(events, configure, options):
    configure(MODELS={"app.Book": options})
    Book.objects.get(pk=1).labels.add(1)
    assert events.take() == []


def test_muting_the_owner_mutes_its_links(events):
    with flu.muted(Book):
        Label.objects.get(pk=1).books.add(1)
    assert events.take() == []


def test_queries_do_not_grow_with_the_owners(each_database, events):
    def count(label, books):
        with CaptureQueriesContext(each_database) as queries:
            label.books.add(*books)
            label.books.clear()
        return len(queries)

    assert count(Label(pk=1), [1]) == count(Label(pk=2), [1, 2, 3])
