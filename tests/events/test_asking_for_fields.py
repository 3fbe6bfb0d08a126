"""`changed`, `before` and `after`, for a field that an event has no change of."""

import dataclasses

import pytest
from django.db import migrations

import flu_django as flu
from flu_django.testing import capture, make_event
from tests.app.models import Book

QUESTIONS = [
    lambda event, field: event.changed(field),
    lambda event, field: event.before(field, default=False),
    lambda event, field: event.after(field, default=False),
]


@pytest.mark.parametrize("camelize", [False, True])
@pytest.mark.parametrize("field", ["isbn", "author", "author_id", "authorId"])
def test_null_field_of_a_create_is_none(database, configure, camelize, field):
    configure(CAMELIZE_KEYS=camelize)
    with capture() as events:
        Book.objects.create()
    made = [make_event("create book", changes={field: [None, None]}, emitter=emitter) for emitter in ("shop", "crm")]
    for event in (*events, *made[: 1 if field == "author" else 2]):
        assert (event.before(field), event.after(field), event.changed(field)) == (None, None, False)
        assert event.after(field, default="given") == "given"


def test_field_that_an_update_leaves_alone_has_no_value():
    event = make_event("update book", changes={"pages": [1, 2]})
    assert not event.changed("isbn")
    with pytest.raises(flu.FluError, match="no change of 'isbn'"):
        event.after("isbn")


@pytest.mark.parametrize("ask", [*QUESTIONS, flu.Event.before, flu.Event.after])
@pytest.mark.parametrize("action", ["create", "update", "destroy"])
def test_misspelled_field_of_our_own_entity_is_an_error(action, ask):
    with pytest.raises(flu.FluError, match=r"app\.Author has no field 'nmae'\. Did you mean 'name'\?"):
        ask(make_event(f"{action} author"), "nmae")


def test_entity_is_ours_under_the_emitter_that_it_is_tracked_with(configure):
    configure(MODELS={"app.Author": {"emitter": "people"}, "app.Book": {"emitter": lambda book: "any"}})
    with pytest.raises(flu.FluError, match="Did you mean"):
        make_event("update author").changed("nmae")
    assert not make_event("update author", emitter="shop").changed("nmae")
    assert not make_event("update book", emitter="library").changed("titel")


@pytest.mark.parametrize("ask", QUESTIONS)
def test_other_events_may_be_asked_anything(ask):
    for event in (make_event("update author", emitter="crm"), make_event("update scroll"), make_event()):
        assert ask(event, "nmae") is False


@pytest.mark.parametrize("field", ["title", "labels", "editor", "editorId", "scratch", "stars"])
def test_handler_of_several_entities_may_ask_each_for_the_fields_of_any(field):
    assert not make_event("update author").changed(field)


def test_old_event_answers_for_a_field_that_is_gone():
    event = make_event("update author")
    parts = {"changes": {"born": [1, 2]}, "state": {"died": 3}, "associations": {"agent_id": 4}, "nulls": ["wed"]}
    old = dataclasses.replace(event, data=event.data | parts)
    assert (old.changed("born"), old.after("born"), old.after("wed")) == (True, 2, None)
    assert not any(map(old.changed, ["died", "agent", "wed"]))


def test_field_that_a_migration_removed_or_renamed_may_still_be_asked_for(configure, monkeypatch):
    migration = migrations.Migration("0002_tidy", "app")
    migration.operations = [migrations.RemoveField("author", "agent"), migrations.RenameField("author", "nom", "name")]
    monkeypatch.setattr(
        "django.db.migrations.loader.MigrationLoader.load_disk",
        lambda loader: setattr(loader, "disk_migrations", {("app", migration.name): migration}),
    )
    configure()  # This forgets the migrations that were read before.
    assert not any(map(make_event("update author").changed, ["agent", "agent_id", "nom"]))
