"""Today's masks apply to all that is shown or sent again."""

import json

import pytest

import flu_django as flu
from flu_django.capture.remasking import remasked
from flu_django.models import AbandonedEvent, RecordedEvent
from tests.app.models import Author, Book, Label, Note
from tests.history import rows
from tests.operations import rows as failed

MASKS = {
    "MASKED_NAMES": ["tax_number"],
    "MODELS": {"app.Book": {"mask": ["title", "author", "labels"], "snapshot": True}},
}


@pytest.fixture
def bodies(database, watched, configure, client):
    """Of events that were recorded before anything in them was masked."""
    configure(TRACK_REQUESTS=True, MODELS={"app.Book": {"snapshot": True}})
    with flu.muted():
        author, label = Author.objects.create(pk=987654), Label.objects.create(pk=987654)
    with flu.scope({"tax_number": "987654"}):
        Book.objects.create(title="987654", author=author).labels.add(label)
        Book.objects.update(title="x987654")
        Note.objects.create(details={"rows": [{"tax_number": "987654"}]})
        flu.publish("filed", {"tax_number": "987654"})
    client.post("/echo/?title=987654", {"form-0-title": "987654"}, "application/json")
    watched.take(6)
    configure(**MASKS)
    return [message.body for message in watched.messages]


def test_history_is_shown_and_replayed_under_them(bodies, watched, flu_command):
    assert all(b"987654" in body for body in bodies)
    flu_command("replay", "--queue", queue := watched.bind("again", "nothing"))
    replayed = [message.body.decode() for message in watched.drain(queue)]
    in_python = [str(row.event.data) for row in RecordedEvent.objects.all()]
    for texts in (replayed, flu_command("history", "--json").splitlines(), in_python):
        assert len(texts) == 6 and all("[FILTERED]" in text and "987654" not in text for text in texts)
    assert "987654" not in flu_command("history")


@pytest.mark.parametrize("kind", ["abandoned", "parked"])
def test_failed_events_are_listed_and_retried_under_them(bodies, watched, flu_command, kind):
    for body in bodies:
        failed.abandoned(body=body) if kind == "abandoned" else failed.parked(watched.queue, body=body)
    assert "987654" not in flu_command(kind, "list", "--json")
    flu_command(kind, "retry", "--all")
    watched.flushed()
    assert [message.body for message in watched.messages[6:]] == list(map(remasked, bodies)) != bodies
    assert not AbandonedEvent.objects.exists()


def test_event_with_nothing_to_hide_keeps_its_bytes(bodies, configure):
    configure(MASKED_NAMES=[], MODELS={})
    assert all(remasked(body) is body for body in (*bodies, b"\xff", b"[" * 100_000, b'{"meta": 1}'))


def test_another_services_event_is_retried_as_that_service_sent_it(database, watched, flu_command):
    failed.parked(watched.queue, body=(body := rows.body(emitter="bank").replace(b'"data":{', b'"data":{"token":1')))
    flu_command("parked", "retry", "--all")
    assert watched.drain(watched.queue)[0].body == body


def test_masks_follow_a_model_and_a_field_through_their_renames(configure, renamed):
    renamed("RenameField('Volume', 'heading', 'title')", "RenameModel('Volume', 'Book')")
    configure(**MASKS)
    data = {"entityName": "volume", "changes": {"heading": [None, "987654"], "pages": [None, 1]}}
    changes = json.loads(remasked(rows.body("create volume", data=data)))["data"]["changes"]
    assert changes == {"heading": [None, "[FILTERED]"], "pages": [None, 1]}


@pytest.mark.parametrize(
    ("past", "options"),
    [
        (["RenameField('Book', 'pages', 'title')", "migrations.AddField('Book', 'pages', None)"], {"mask": ["title"]}),
        ([], {"mask": ["pages"], "entity": "volume"}),
        ([], {"exclude": ["pages"]}),
    ],
)
def test_value_is_hidden_however_its_field_came_to_be(configure, renamed, past, options):
    renamed(*past)
    configure(MODELS={"app.Book": options})
    data = {"entityName": "book", "entityId": 1, "changes": {"pages": [None, 987654]}}
    masked = json.loads(remasked(rows.body("create book", data=data)))["data"]
    assert (masked["entityId"], masked["changes"]) == (1, {"pages": [None, "[FILTERED]"]})
