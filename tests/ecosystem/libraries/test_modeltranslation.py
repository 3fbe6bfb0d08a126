import pytest
from django.utils import translation

from tests.ecosystem.libraries.models import Notice

FILTERED = "[FILTERED]"

pytestmark = pytest.mark.usefixtures("database")


def columns(*names):
    return {f"{name}{suffix}" for name in names for suffix in ("", "_en", "_de", "_pt_br")}


def create():
    """With the name of each field as its text, in every language."""
    names = ["title", "memo", "draft", "secret_hint", "door_token"]
    return Notice.objects.create(**{column: name for name in names for column in columns(name)})


def shown(event, name):
    return {event.after(column) for column in columns(name)}


def test_mask_covers_the_translations(events, flu_command, schema):
    create()
    flu_command("export", "libraries.Notice")
    for event in events.take(2):
        assert (shown(event, "memo"), shown(event, "title"), event.after("memo_count")) == ({FILTERED}, {"title"}, 0)
    with translation.override("de"):
        Notice.objects.update(memo="geheim")
    assert events.one().changes["memo_de"] == [FILTERED, FILTERED]
    assert b"geheim" not in events.messages[-1].body
    schema().assert_describes(events)


def test_exclude_covers_the_translations(events, track, schema):
    track(Notice, exclude=["draft"], snapshot=True)
    notice = create()
    event = events.one()
    described = schema().data("notice.update")["changes"]["properties"]
    assert not columns("draft") & {*event.changes, *event.data["state"], *described}
    notice.draft_de = "Entwurf"
    notice.save()
    Notice.objects.update(draft_en="another")
    assert events.take() == []


def test_excluded_translations_are_not_among_the_nulls(events):
    Notice.objects.create(title="title", title_de=None, draft_de=None)
    nulls = set(events.one().data["nulls"])
    assert "title_de" in nulls
    assert not nulls & columns("draft")


def test_fields_covers_the_translations(events, track):
    track(Notice, fields=["memo"])
    notice = create()
    assert events.one().changes.keys() - {"id"} == columns("memo")
    notice.memo_de = notice.title_de = "neu"
    notice.save(update_fields=["memo_de", "title_de"])
    assert events.one().changes == {"memo_de": ["memo", "neu"]}


def test_translations_of_a_field_that_is_masked_for_its_name_are_masked(events):
    create()
    event = events.one()
    assert shown(event, "secret_hint") == shown(event, "door_token") == {FILTERED}


def test_unmask_covers_the_translations(events, track, check):
    track(Notice, unmask=["secret_hint"])
    create()
    event = events.one()
    assert (shown(event, "secret_hint"), shown(event, "door_token")) == ({"secret_hint"}, {FILTERED})
    assert check() == []


def test_one_translation_can_be_named_alone(events, track, check):
    track(Notice, mask=["title_de"], exclude=["memo_de"])
    create()
    event = events.one()
    assert [event.after(name) for name in ("title", "title_en", "title_de")] == ["title", "title", FILTERED]
    assert columns("memo") - event.changes.keys() == {"memo_de"}
    assert check() == []


@pytest.mark.parametrize("language", ["en", "de"])
def test_values_are_the_columns_whatever_the_active_language(events, flu_command, language):
    create()
    events.take()
    with translation.override(language):
        Notice.objects.rewrite(False).update(title="plain", title_en="english", title_de="deutsch")
        flu_command("export", "libraries.Notice")
    for event in events.take(2):
        assert [event.after(name) for name in ("title", "title_en", "title_de")] == ["plain", "english", "deutsch"]
