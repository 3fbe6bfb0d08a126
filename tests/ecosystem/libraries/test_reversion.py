import pytest
import reversion
from django.core import serializers
from django.core.management import call_command
from reversion.models import Revision, Version

import flu_django as flu
from tests.ecosystem.copies import Copy
from tests.ecosystem.libraries.models import Article, Review, Topic


@pytest.fixture(autouse=True)
def topics(each_database, events):
    Topic.objects.bulk_create(Topic(pk=pk) for pk in (1, 2, 3))


@pytest.fixture
def copy():
    return Copy({"article": Article.objects.filter(review=None), "review": Review.objects.all()})


def first_version(model, topics=(), **values):
    with reversion.create_revision():
        instance = model.objects.create(title="first", **values)
        instance.topics.set(topics)
    return instance


def test_revert_is_an_update(events):
    article = first_version(Article)
    Article.objects.update(title="second")
    events.take()
    Version.objects.get_for_object(article).get().revert()
    assert Article.objects.get().title == "first"
    assert [(event.name, event.changes) for event in events.take()] == [
        ("update article", {"title": ["second", "first"]})
    ]


def test_revert_that_changes_nothing_is_no_event(events):
    first_version(Article, topics=[1])
    events.take()
    Revision.objects.get().revert()
    assert events.take() == []


def test_revert_of_a_deleted_row_is_a_create(events, copy):
    first_version(Article, topics=[1, 2]).delete()
    copy.follow(events)
    Version.objects.get_deleted(Article).get().revert()
    assert Article.objects.get().topics.count() == 2
    assert [event.name for event in copy.follow(events)] == ["create article", "update article"]


def test_revert_reports_the_links_that_it_changes(events, copy):
    first_version(Article, topics=[1, 2]).topics.set([2, 3])
    copy.follow(events)
    Revision.objects.get().revert()
    assert [event.data["relations"] for event in copy.follow(events)] == [
        {"topics": {"added": [], "removed": [3]}},
        {"topics": {"added": [1], "removed": []}},
    ]


def test_revert_of_a_multi_table_child_updates_the_child(events, copy):
    first_version(Review, stars=1).topics.set([2])
    Review.objects.update(title="second", stars=2)
    copy.follow(events)
    Revision.objects.get().revert()
    assert list(Review.objects.values_list("title", "stars", "topics")) == [("first", 1, None)]
    assert {event.name for event in copy.follow(events)} == {"update review"}


def test_revert_of_a_deleted_multi_table_child_creates_the_child(events, copy):
    first_version(Review, stars=1).delete()
    copy.follow(events)
    Revision.objects.get().revert()
    assert list(Review.objects.values_list("title", "stars", "topics")) == [("first", 1, None)]
    parent, child = events.take()  # It saves the two tables' rows apart, and the first is an article until the second.
    assert (parent.name, child.name, child.key) == ("create article", "create review", parent.key)
    assert (child.after("title"), child.after("stars")) == ("first", 1)


def test_loaddata_makes_no_event(each_database, events, tmp_path):
    fixture = tmp_path / "articles.json"
    with flu.muted():
        first_version(Article, topics=[1])
        first_version(Review, topics=[2], stars=1)
        fixture.write_text(serializers.serialize("json", [*Article.objects.all(), *Review.objects.all()]))
        Review.objects.all().delete()
        Article.objects.update(title="second")
    call_command("loaddata", fixture, database=each_database.alias, verbosity=0)
    assert list(Article.objects.order_by("pk").values_list("title", "topics")) == [("first", 1), ("first", 2)]
    assert events.take() == []
    Review.objects.update(stars=2)
    assert events.names() == ["update review"]
