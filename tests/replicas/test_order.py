"""A replica ends the same, whatever the order and the repeats of its events."""

import itertools
import logging
from dataclasses import replace

import pytest
from django.db import IntegrityError, models

import flu_django as flu
from flu_django import signals
from flu_django.events.ids import new_id
from flu_django.models.replicas import ReplicaRow
from flu_django.testing import deliver
from tests.app.models import Author
from tests.replicas.copies import loose_key
from tests.replicas.items import ITEM, create, destroy, export, one_by_one, update


def define_item(project):
    tags = models.ManyToManyField(project.model("Tag"), db_constraint=False)
    return project.replica(
        "Item", ITEM, name=models.CharField(max_length=20), stock=models.IntegerField(null=True), tags=tags
    )


@pytest.fixture
def item(project):
    return define_item(project)


def state(item, pk=1):
    tags = sorted(item.tags.through.objects.filter(item=pk).values_list("tag", flat=True))
    if row := item.objects.filter(pk=pk).first():
        return row.name, row.stock, tags
    assert tags == []
    return None


STORIES = {
    "updates of two fields": (
        [create(1, name="a", stock=1), update(2, name="b"), update(3, stock=None), update(4, name="c")],
        ("c", None, []),
    ),
    "a destroy": ([create(1, name="a", stock=1), update(2, name="b", added=[7]), destroy(3)], None),
    "a key that is used again": (
        [create(1, name="a", stock=1), update(2, added=[7]), destroy(3), create(4, name="b", stock=None)],
        ("b", None, []),
    ),
    "a link of a key's second row": (
        [create(1, name="a", stock=1), destroy(2), create(3, name="b", stock=2), update(4, stock=3, added=[8])],
        ("b", 3, [8]),
    ),
    "a second row whose create lacks a field": (
        [create(1, name="a", stock=1), destroy(2), create(3, name="b"), update(4, name="c")],
        ("c", None, []),
    ),
    "links that come and go": (
        [create(1, name="a", stock=1), update(2, added=[7, 8]), update(3, removed=[7]), update(4, added=[9])],
        ("a", 1, [8, 9]),
    ),
    "an export between live writes": (
        [update(1, name="b", added=[7]), export(2, name="b", stock=1, added=[7]), update(3, stock=2, removed=[7])],
        ("b", 2, []),
    ),
    "a link that commits after a later export": (
        [create(1, name="a", stock=1), update(2, added=[7]), export(3, name="a", stock=1, added=[8])],
        ("a", 1, [7, 8]),
    ),
    "an export of a row that is destroyed since": ([export(1, name="a", stock=1, added=[7]), destroy(2)], None),
}


def for_key(event, pk):
    return replace(event, id=new_id(), key=f"item:{pk}", data={**event.data, "entityId": pk})


@pytest.mark.parametrize("story", STORIES)
def test_every_order_ends_the_same(item, story):
    """Each order has a key of its own: first an event at a time, then a replay, and then for new keys in one batch."""
    events, expected = STORIES[story]
    orders = list(itertools.permutations(events))
    for step in [*range(len(events))] * 2:
        deliver(*(for_key(order[step], pk) for pk, order in enumerate(orders, 1)))
    deliver(*(for_key(event, pk) for pk, order in enumerate(orders, len(orders) + 1) for event in order))
    assert [state(item, pk) for pk in range(1, 2 * len(orders) + 1)] == [expected] * 2 * len(orders)


def test_an_update_makes_no_row_until_its_create_comes(each_project):
    item = define_item(each_project)
    deliver(update(2, name="b", added=[7]))
    assert state(item) is None
    deliver(create(1, name="a", stock=1))
    assert state(item) == ("b", 1, [7])


def test_a_child_may_come_before_its_parent(each_project):
    box = each_project.replica("Box", {"emitter": "depot"}, name=models.TextField())
    item = each_project.replica("Item", ITEM, box=loose_key(box))
    one_by_one(create(2, box_id=5), create(1, 5, entity="box", name="crate"))
    assert item.objects.get().box.name == "crate"


def test_a_field_that_an_export_does_not_mention_is_kept(item, caplog):
    one_by_one(create(1, name="a", stock=1), export(2, title="a", stock=2), export(3, title="a", stock=3))
    assert state(item) == ("a", 3, [])
    (warning,) = caplog.messages
    assert "no value for copies.Item.name" in warning


def test_an_export_restores_a_row_that_was_deleted_by_hand(item):
    one_by_one(create(1, name="a", stock=1), update(2, added=[7]))
    item.objects.all().delete()
    deliver(export(3, name="a", stock=1, added=[7]))
    assert state(item) == ("a", 1, [7])


def test_events_with_no_sequence_are_applied_as_they_come_with_one_warning(item, caplog):
    one_by_one(create(None, name="a", stock=1), update(None, name="c", added=[7, 8]))
    deliver(update(None, name="d", removed=[7]), update(None, name="b"))
    assert state(item) == ("b", 1, [8])
    one_by_one(destroy(None), update(None, name="late"))
    assert state(item) is None
    deliver(create(None, name="e", stock=None))
    assert state(item) == ("e", None, [])
    assert [(each.levelno, "no sequence" in each.message) for each in caplog.records] == [(logging.WARNING, True)]
    assert not ReplicaRow.objects.exists()


def test_a_source_may_move_to_the_outbox(item):
    one_by_one(create(None, name="a", stock=1), update(2, name="c"), update(1, name="b", stock=2))
    assert state(item) == ("c", 2, [])


def test_the_signal_names_the_written_rows_inside_their_transaction(item, database):
    heard = []

    def receive(sender, pks, using, **kwargs):
        heard.append((sorted(pks), using, database.in_atomic_block, sender.objects.count()))

    signals.replica_changed.connect(receive, sender=item)
    deliver(create(2, 1, name="a", stock=1), create(3, 2, name="b", stock=1), update(9, 3, name="held"))
    deliver(update(1, 1, name="stale"))
    deliver(destroy(4, 1), update(5, 2, added=[7]))
    assert heard == [([1, 2], "default", True, 2), ([1, 2], "default", True, 1)]


def test_a_receiver_that_fails_undoes_the_batch(item):
    def fail(**kwargs):
        raise RuntimeError

    signals.replica_changed.connect(fail, sender=item)
    with pytest.raises(RuntimeError):
        deliver(create(1, name="a", stock=1))
    assert (item.objects.count(), ReplicaRow.objects.count()) == (0, 0)


def test_on_delete_reaches_own_rows_and_leaves_copied_ones_to_their_events(project):
    box = project.replica("Box", {"emitter": "depot"})
    item = project.replica("Item", ITEM, box=loose_key(box, models.CASCADE))
    review = project.model("Review", box=models.ForeignKey(box, models.CASCADE))
    one_by_one(create(1, 5, entity="box"), create(2, box_id=5))
    review.objects.create(pk=1, box_id=5)
    one_by_one(destroy(4, 5, entity="box"), update(3, box_id=6))
    assert (review.objects.count(), item.objects.get().box_id) == (0, 6)


def test_a_through_model_may_be_a_replica_of_its_own(project):
    tag = project.model("Tag")
    item = project.define("Item", tags=models.ManyToManyField(tag, through="Tagging"))
    tagging = project.replica("Tagging", {"emitter": "depot"}, item=loose_key(item), tag=loose_key(tag))
    project.adopt(item, ITEM)
    one_by_one(create(1), update(3, added=[7]), create(2, 40, entity="tagging", item_id=1, tag_id=7))
    assert list(tagging.objects.values_list("pk", "item", "tag")) == [(40, 1, 7)]


def test_a_replica_may_be_tracked_and_so_be_a_source_itself(each_database, events):
    flu.replica("copies", **ITEM, fields={"friends": "tags"})(Author)
    deliver(create(1, 1, name="a"), create(2, 2, name="b"))
    deliver(update(3, 1, name="c"), update(4, 2, name="d"))
    deliver(destroy(5, 1))
    assert [(each.action, each.entity_id, each.after("name", None)) for each in events.take(5)] == [
        ("create", 1, "a"),
        ("create", 2, "b"),
        ("update", 1, "c"),
        ("update", 2, "d"),
        ("destroy", 1, None),
    ]


def swap(item):
    deliver(create(1, 1, code="a"), create(2, 2, code="b"))
    return update(3, 1, code="spare"), update(4, 2, code="a"), update(5, 1, code="b")


def test_a_unique_column_takes_a_swap_only_in_its_order(project):
    item = project.replica("Item", ITEM, code=models.CharField(max_length=9, unique=True))
    first, second, third = swap(item)
    with pytest.raises(IntegrityError):
        deliver(second)
    one_by_one(first, second, third)
    assert dict(item.objects.values_list("pk", "code")) == {1: "b", 2: "a"}


def test_a_deferred_unique_constraint_takes_a_swap_in_one_batch(postgresql, project):
    unique = models.UniqueConstraint(fields=["code"], name="one_code", deferrable=models.Deferrable.DEFERRED)
    item = project.replica("Item", ITEM, meta={"constraints": [unique]}, code=models.CharField(max_length=9))
    deliver(*reversed(swap(item)))
    assert dict(item.objects.values_list("pk", "code")) == {1: "b", 2: "a"}


def test_a_batch_takes_as_many_queries_as_one_event_of_each_action(item, django_assert_max_num_queries):
    deliver(*(create(pk, pk, name="a", stock=1) for pk in range(1, 101)))
    events = [destroy(200 + pk, pk) for pk in range(1, 51)]
    events += [update(200 + pk, pk, stock=pk, added=[7]) for pk in range(51, 101)]
    events += [create(200 + pk, pk, name="b", stock=None) for pk in range(101, 151)]
    with django_assert_max_num_queries(20):
        deliver(*events)
    assert (item.objects.count(), state(item, 60)) == (100, ("a", 60, [7]))
