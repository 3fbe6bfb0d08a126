import pytest
from taggit.models import Tag

import flu_django as flu
from tests.ecosystem.copies import Copy
from tests.ecosystem.libraries.models import Photo, Recipe, Video

RED, GREEN, BLUE = 101, 102, 103


@pytest.fixture(autouse=True)
def rows(each_database, events):
    for pk, name in {RED: "red", GREEN: "green", BLUE: "blue"}.items():
        Tag.objects.create(pk=pk, name=name)
    with flu.muted():
        for model in (Photo, Video, Recipe):
            model.objects.bulk_create([model(pk=1), model(pk=2)])


@pytest.fixture(params=[Photo, Recipe], ids=["generic", "own"])
def model(request):
    return request.param


@pytest.fixture
def tagged(model):
    """Row 1, which is red and green."""
    instance = model.objects.get(pk=1)
    with flu.muted():
        instance.tags.add("red", "green")
    return instance


def links(events):
    """Sorted, and one by one, since it is up to taggit how many statements it takes."""
    taken = events.take()
    assert all(event.action == "update" and event.changes == {} for event in taken)
    return sorted(
        (event.key, side, pk) for event in taken for side, pks in event.data["relations"]["tags"].items() for pk in pks
    )


def key(model, pk=1):
    return f"{model._meta.model_name}:{pk}"


def test_adding_a_new_tag_is_an_update_with_its_primary_key(model, events):
    model.objects.get(pk=2).tags.add("yellow")
    added = [Tag.objects.get(name="yellow").pk]
    assert [(event.name, event.entity_id, event.changes, event.data["relations"]) for event in events.take()] == [
        (f"update {model._meta.model_name}", 2, {}, {"tags": {"added": added, "removed": []}})
    ]


@pytest.mark.parametrize(
    ("write", "expected"),
    [
        pytest.param(lambda tags: tags.add("red", "blue"), [("added", BLUE)], id="add"),
        pytest.param(lambda tags: tags.remove("red", "blue"), [("removed", RED)], id="remove"),
        pytest.param(lambda tags: tags.clear(), [("removed", RED), ("removed", GREEN)], id="clear"),
        pytest.param(lambda tags: tags.set(["green", "blue"]), [("added", BLUE), ("removed", RED)], id="set"),
        pytest.param(lambda tags: tags.set(["green", "red"]), [], id="set-the-same"),
    ],
)
def test_only_the_links_that_changed_are_reported(model, tagged, events, write, expected):
    write(tagged.tags)
    assert links(events) == [(key(model), *link) for link in expected]


def test_deleting_a_tag_removes_it_from_every_row(events):
    with flu.muted():
        for model, pk in [(Photo, 1), (Photo, 2), (Recipe, 1), (Video, 1)]:
            model.objects.get(pk=pk).tags.add("red", "green")
    Tag.objects.get(pk=RED).delete()
    assert links(events) == [(row, "removed", RED) for row in ("photo:1", "photo:2", "recipe:1", "video:1")]


def test_deleting_a_row_reports_its_lost_links_first(model, tagged, events):
    tagged.delete()
    *updates, destroy = events.take()
    assert sorted(pk for event in updates for pk in event.data["relations"]["tags"]["removed"]) == [RED, GREEN]
    assert (destroy.action, destroy.key) == ("destroy", key(model))


def test_models_that_share_the_generic_table_and_a_key_keep_their_own_links(events):
    photo, video = Photo.objects.get(pk=1), Video.objects.get(pk=1)
    photo.tags.add("red")
    assert links(events) == [("photo:1", "added", RED)]
    video.tags.add("red", "blue")
    assert links(events) == [("video:1", "added", RED), ("video:1", "added", BLUE)]
    photo.tags.clear()
    assert links(events) == [("photo:1", "removed", RED)]
    photo.delete()
    assert events.names() == ["destroy photo"]


def test_export_holds_each_rows_own_tags(events, flu_command):
    with flu.muted():
        Photo.objects.get(pk=1).tags.add("red", "green")
        Video.objects.get(pk=1).tags.add("blue")
        Recipe.objects.get(pk=2).tags.add("red", "blue")
    flu_command("export", "libraries.Photo", "libraries.Video", "libraries.Recipe")
    copy = Copy({model._meta.model_name: model.objects.all() for model in (Photo, Video, Recipe)})
    exported = {event.key: event for event in copy.follow(events)}
    assert exported["video:1"].data["relations"] == {"tags": {"added": [BLUE], "removed": []}}


def test_schema_describes_the_tags(model, tagged, events, schema, check):
    described = schema()
    tags = described.data(f"{model._meta.model_name}.update")["relations"]["properties"]["tags"]
    assert [tags["properties"][side]["items"]["type"] for side in ("added", "removed")] == ["integer", "integer"]
    tagged.tags.set(["blue"])
    described.assert_describes(events)
    assert check() == []


def test_excluded_tags_make_no_event(model, tagged, events, track, check):
    track(model, exclude=["tags"])
    tagged.tags.set(["blue"])
    assert events.take() == []
    assert check() == []
