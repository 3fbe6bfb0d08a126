import dataclasses
import datetime as dt
from decimal import Decimal

import pytest

import flu_django as flu
from flu_django.testing import capture, make_event
from tests.app.models import Book, Label, Note, Seat


def test_it_needs_no_argument_and_publishes_nothing():
    with capture() as events:
        first, second = make_event(), make_event()
    assert first.routing_key == "new.shop.manual.something happened"
    assert first.id != second.id
    assert events == []


@pytest.mark.parametrize("camelize", [False, True])
def test_model_events_are_those_that_real_writes_make(database, configure, camelize):
    configure(CAMELIZE_KEYS=camelize, MODELS={"app.Note": {"fields": ["text", "password"]}})
    note, seat = Note.objects.create(), Seat.objects.create(row=1, letter="A")
    with capture() as events, flu.scope({"user_id": 1}, request_id="r"):
        Note.objects.update(text="new", password="secret")
        Note.objects.all().delete()
        Seat.objects.update(taken=True)
    context = {"request_id": "r", "request_metadata": {"user_id": 1}}
    made = [
        make_event("update note", entity_id=note.pk, changes={"text": ["", "new"], "password": (None, "x")}, **context),
        make_event("destroy note", entity_id=note.pk, **context),
        make_event("update seat", entity_id=seat.pk, changes={"taken": [False, True]}, **context),
    ]
    assert events == [
        dataclasses.replace(event, id=real.id, timestamp=real.timestamp)
        for event, real in zip(made, events, strict=True)
    ]


def test_values_are_as_a_handler_would_get_them():
    event = make_event("create invoice", {"total": Decimal("9.50"), "on": dt.date(2026, 3, 1), "api_key": "k"})
    assert (event.kind, event.data) == ("manual", {"total": "9.50", "on": "2026-03-01", "api_key": "[FILTERED]"})


def test_data_adds_to_a_model_event():
    event = make_event("update book", {"userMetadata": {"by": "ada"}}, associations={"author_id": 3})
    assert (event.action, event.associations["author_id"], event.data["userMetadata"]) == ("update", 3, {"by": "ada"})


def test_every_part_of_meta_can_be_given():
    parts = {
        "id": "mine",
        "kind": "audit",
        "emitter": "crm",
        "status": "replayed",
        "key": "k",
        "timestamp": dt.datetime(2026, 3, 1, tzinfo=dt.UTC),
        "sequence": 0,
        "causation_id": "cause",
    }
    event = make_event("seen", **parts)
    assert {part: getattr(event, part) for part in parts} == parts


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ({"name": ""}, "not empty"),
        ({"name": "x" * 300}, "routing key"),
        ({"emitter": "a.b"}, "cannot hold"),
        ({"data": [1]}, "data is a dict"),
        ({"data": {"a": object()}}, "no JSON form"),
        ({"sequence": "1"}, "'sequence' is not of type int"),
        ({"changes": {"a": [1, 2]}}, "is no model event"),
        ({"name": "update book", "changes": {"title": "ab"}}, r"\[before, after\]"),
    ],
)
def test_event_that_could_never_arrive_is_refused(arguments, cause):
    with pytest.raises(flu.FluError, match=cause):
        make_event(**arguments)


def test_relations_and_state_are_those_that_a_real_write_makes(database, configure):
    configure(MODELS={"app.Book": {"snapshot": True}})
    book, label = Book.objects.create(title="Dune"), Label.objects.create()
    with capture() as events:
        book.labels.add(label)
    (real,) = (event for event in events if event.entity_name == "book")
    made = make_event("update book", relations={"labels": {"added": [label.pk]}}, state=real.state)
    assert (made.relations, made.state, made.changed("labels")) == (real.relations, real.state, True)
    assert real.state["title"] == "Dune"
    assert make_event("update book").relations == make_event().state == {}


@pytest.mark.parametrize(
    "part",
    [
        {"changes": {"titel": ["a", "b"]}},
        {"associations": {"titel": 1}},
        {"relations": {"titel": {"added": [1]}}},
        {"state": {"titel": "a"}},
    ],
)
def test_field_that_a_tracked_model_lacks_is_refused(part):
    for own in ({}, {"emitter": "shop"}):
        with pytest.raises(flu.FluError, match=r"app\.Book has no field 'titel'\. Did you mean 'title'\?"):
            make_event("update book", **part, **own)
    assert make_event("update book", emitter="library", **part) and make_event("update scroll", **part)


@pytest.mark.parametrize("field", ["author", "author_id", "authorId"])
def test_field_may_be_spelled_as_a_handler_would_ask_for_it(field):
    assert make_event("update book", changes={field: [1, 2]}).after("author") == 2
