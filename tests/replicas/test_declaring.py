"""The decorator's arguments, and the checks of a replica's model."""

import pytest
from django.db import models

import flu_django as flu
from flu_django.consumers.handlers import subscriptions
from flu_django.exceptions import ConfigurationError
from tests.app.models import Novel, Restaurant, Stamped
from tests.replicas.copies import Project, loose_key
from tests.support.databases import Router
from tests.test_checks import problems


@pytest.fixture
def project():
    return Project(makes_tables=False)


def test_a_replica_binds_new_and_exported_events_of_its_entity(project):
    project.replica("OrderLine", {"emitter": " shop "})
    patterns = subscriptions.patterns("copies")
    for status in ("new", "replayed"):
        for action in ("create", "update", "destroy"):
            assert f"{status}.shop.entity_change.{action} order_line" in patterns


@pytest.mark.parametrize(
    ("options", "text"),
    [
        ({"emitter": "*"}, "the source's APPLICATION_NAME"),
        ({"entity": "shop.Product"}, "such as 'order_line'"),
        ({"fields": ["name"]}, "leave them out of the model"),
        ({"fields": {"name": []}}, "entry for 'name'"),
        ({"fields": {"name": 7}}, "entry for 'name'"),
        ({"using": "defualt"}, "Did you mean 'default'?"),
    ],
)
def test_a_wrong_argument_is_refused(options, text):
    with pytest.raises(ConfigurationError, match=text):
        flu.replica("copies", **{"emitter": "shop", **options})


@pytest.mark.parametrize("model", [Novel, Restaurant, Stamped, print])
def test_a_replica_needs_a_table_of_its_own(model):
    with pytest.raises(ConfigurationError, match=r"needs one table|decorates a model class"):
        flu.replica("copies", emitter="shop")(model)


def test_a_model_has_one_source_and_a_queue_has_one_copy_of_an_entity(project):
    book = project.replica("Book")
    with pytest.raises(ConfigurationError, match="a replica already"):
        flu.replica("other", emitter="depot")(book)
    with pytest.raises(ConfigurationError, match="Give one of them another queue"):
        project.replica("Title", {"entity": "book"})
    flu.replica("other", emitter="shop", entity="book")(project.define("Cover"))


def test_sound_replicas_pass_the_checks(project):
    project.library()
    own = {
        "note": models.TextField(blank=True),
        "rank": models.IntegerField(db_default=0),
        "seen": models.DateTimeField(auto_now_add=True),
        "shelf": models.ForeignKey(project.define("Shelf"), models.CASCADE, null=True),
    }
    project.replica("Note", {"fields": dict.fromkeys(own)}, **own)
    assert problems() == []


@pytest.mark.parametrize(
    ("check_id", "text", "names", "make_field"),
    [
        ("E013", "Did you mean 'value'?", {"valeu": "title"}, lambda other: models.TextField()),
        ("E013", "is the primary key", {"id": None}, lambda other: models.TextField()),
        ("E014", "copies.Item.value has a constraint", {}, lambda other: models.ForeignKey(other, models.CASCADE)),
        ("E014", "copies.Item.value has a constraint", {}, lambda other: models.ManyToManyField(other)),
        ("E015", "No event fills copies.Item.value", {"value": None}, lambda other: models.IntegerField()),
        ("E015", "No event fills copies.Item.value", {"value": None}, lambda other: models.TextField()),
    ],
)
def test_check_finds_what_cannot_work(project, check_id, text, names, make_field):
    project.replica("Item", {"fields": names}, value=make_field(project.define("Other")))
    ((found, message),) = problems()
    assert (found, text in message) == (check_id, True), message


def test_check_looks_into_a_through_model(project):
    tag = project.define("Tag")
    item = project.replica("Item", tags=models.ManyToManyField(tag, through="Tagging"))
    project.define("Tagging", item=loose_key(item), tag=models.ForeignKey(tag, models.CASCADE), id=auto(), rank=rank())
    assert [(found, message.split(",")[0]) for found, message in problems()] == [
        ("E014", "copies.Tagging.tag has a constraint"),
        ("E015", "No event fills copies.Tagging.rank"),
    ]


def test_check_finds_links_that_do_not_hang_on_the_key(project):
    tag, code = project.define("Tag"), models.IntegerField(unique=True)
    item = project.replica("Item", code=code, tags=models.ManyToManyField(tag, through="Tagging"))
    by_code = models.ForeignKey(item, models.DO_NOTHING, to_field="code", db_constraint=False)
    project.define("Tagging", item=by_code, tag=loose_key(tag), id=auto())
    assert [found for found, _ in problems()] == ["E016"]


def test_check_finds_a_database_that_cannot_have_the_bookkeeping(monkeypatch):
    Project("sqlite", makes_tables=False).replica("Item")
    monkeypatch.setattr(Router, "allow_migrate", lambda self, db, app_label, **hints: db != "sqlite", raising=False)
    assert "migrate --database sqlite" in dict(problems())["E017"]


def auto():
    return models.AutoField(primary_key=True)


def rank():
    return models.IntegerField()
