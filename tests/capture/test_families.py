"""A multi-table row has one name and one set of options, whichever class writes or exports it."""

import pytest

from tests.app.models import Bistro, Place, Restaurant


@pytest.mark.parametrize("writer", [Place, Restaurant, Bistro])
def test_name_and_mask_are_the_most_derived_models(each_path, events, configure, flu_command, writer):
    configure(MODELS={"app.Bistro": {"mask": ["name"]}})
    Bistro.objects.create(name="s3cret-1")
    writer.objects.update(name="s3cret-2")
    row = writer.objects.get()
    row.name = "s3cret-3"
    row.save()
    row.name = "s3cret-4"
    writer.objects.bulk_update([row], ["name"])
    flu_command("export", writer._meta.label)
    row.delete()
    assert events.names() == ["create bistro", *["update bistro"] * 3, "create bistro", "destroy bistro"]
    assert not any(b"s3cret" in message.body for message in events.messages)


def test_one_update_gives_each_row_its_own_options(each_path, events, configure):
    configure(MODELS={"app.Bistro": {"exclude": ["name"]}, "app.Restaurant": {"mask": ["name"]}})
    for model in (Place, Restaurant, Bistro):
        model.objects.create()
    events.take()
    Place.objects.update(name="b")
    assert {event.name: event.after("name") for event in events.take()} == {
        "update place": "b",
        "update restaurant": "[FILTERED]",
    }


def test_without_inherit_a_childs_writes_are_the_parents(each_path, events, configure, flu_command):
    configure(MODELS={"app.Place": {"inherit": False}})
    bistro = Bistro.objects.create(pk=1, name="a", stars=1)
    bistro.name, bistro.stars = "b", 2
    bistro.save()
    Bistro.objects.update(terrace=True, stars=3)
    Bistro.objects.update(name="c", stars=4)
    flu_command("export", "app.Bistro")
    bistro.delete()
    assert [(event.name, event.changes) for event in events.take()] == [
        ("create place", {"id": [None, 1], "name": [None, "a"]}),
        ("update place", {"name": ["a", "b"]}),
        ("update place", {"name": ["b", "c"]}),
        ("create place", {"id": [None, 1], "name": [None, "c"]}),
        ("destroy place", {"id": [1, None]}),
    ]


def test_child_that_is_tracked_itself_keeps_its_name_without_inherit(database, events, configure):
    configure(MODELS={"app.Place": {"inherit": False}, "app.Bistro": {}})
    Restaurant.objects.create()
    Bistro.objects.create()
    Place.objects.update(name="b")
    assert sorted(events.names()) == ["create bistro", "create place", "update bistro", "update place"]
