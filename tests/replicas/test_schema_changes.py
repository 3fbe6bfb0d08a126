"""The manual's steps for adding, renaming and removing a field, with writes between any two of them."""

import pytest
from django.db import connection, models

from flu_django.consumers.handlers import subscriptions
from flu_django.models import ParkedEvent
from flu_django.replicas.mapping import replicas
from flu_django.testing import deliver
from tests.app.models import Label
from tests.replicas.copies import Project
from tests.replicas.items import ITEM, create, export, one_by_one, update


@pytest.fixture
def deploy():
    """A new release of the replica's project, on the table of the last one."""

    def release(queue, title, options=None, /, **fields):
        replicas.clear()
        subscriptions.registry.clear()
        return Project(queue=queue, makes_tables=False).replica(title, options, **fields)

    return release


def test_adding_a_field(link, copies, configure, deploy):
    configure(MODELS={"app.Label": {"exclude": ["name"]}})
    copies.replica("Label")
    link.start()
    Label.objects.create(pk=1, name="before the source sent it")
    link.stop()

    configure(MODELS={"app.Label": {}})
    link.start()
    Label.objects.create(pk=2, name="before the replica had it")
    assert link.differences(Label) == []
    link.stop()

    Label.objects.create(pk=3, name="during the deploy")
    label = deploy(link.queue, "Label", name=models.TextField(null=True))
    with connection.schema_editor() as editor:
        editor.add_field(label, label._meta.get_field("name"))
    link.start()
    assert link.differences(Label, "--repair") == [(1, "different", "name"), (2, "different", "name")]
    assert set(label.objects.values_list("pk", "name")) == set(Label.objects.values_list("pk", "name"))
    assert not ParkedEvent.objects.exists()


def test_renaming_a_field_at_the_source(project, deploy, caplog):
    project.replica("Item", ITEM, name=models.TextField())
    deliver(create(1, 1, name="a"), create(2, 2, name="b"))

    item = deploy("copies", "Item", {**ITEM, "fields": {"name": ["name", "title"]}}, name=models.TextField())
    # Both releases of the source are at work, and an event of the older one comes late.
    one_by_one(update(4, 1, title="new"), update(3, 1, name="late"), update(5, 2, name="old"), create(6, 3, title="c"))
    assert dict(item.objects.values_list("pk", "name")) == {1: "new", 2: "old", 3: "c"}

    item = deploy("copies", "Item", {**ITEM, "fields": {"name": "title"}}, name=models.TextField())
    one_by_one(export(7, 1, title="new"), update(8, 2, title="newer"))
    assert dict(item.objects.values_list("pk", "name")) == {1: "new", 2: "newer", 3: "c"}
    assert caplog.messages == []


def test_renaming_a_field_at_the_replica(project, deploy):
    project.replica("Item", ITEM, name=models.TextField())
    one_by_one(create(1, 1, name="a"), create(2, 2, name="b"), update(3, 1, name="c"))
    item = deploy("copies", "Item", {**ITEM, "fields": {"title": "name"}}, title=models.TextField(db_column="name"))
    deliver(update(4, 2, name="d"))
    assert dict(item.objects.values_list("pk", "title")) == {1: "c", 2: "d"}


def test_removing_a_field(project, deploy, caplog):
    project.replica("Item", ITEM, name=models.TextField(), stock=models.IntegerField(null=True))
    deliver(create(1, 1, name="a", stock=1), update(3, 2, name="held", stock=2))

    item = deploy("copies", "Item", ITEM, name=models.TextField())
    deliver(create(2, 2, name="b", stock=1), update(4, 1, stock=5))
    connection.cursor().execute("ALTER TABLE copies_item DROP COLUMN stock")
    deliver(update(5, 1, name="c", stock=6), create(6, 3, name="d"))
    assert dict(item.objects.values_list("pk", "name")) == {1: "c", 2: "held", 3: "d"}
    assert caplog.messages == []
