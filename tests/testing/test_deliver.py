import pytest

import flu_django as flu
from flu_django.models import ParkedEvent
from flu_django.testing import capture, deliver, make_event
from tests.app.models import Author, Book

pytestmark = pytest.mark.django_db


@pytest.fixture(autouse=True)
def handlers():
    @flu.subscribe("library", name="written", id="shelve")
    def shelve(event):
        Book.objects.create(title=event.data["title"])
        assert event.data["title"], "untitled"

    @flu.subscribe("credits", name=["written", "create book"], id="credit")
    async def credit(event):
        await Author.objects.acreate()


def test_matching_handlers_run_once():
    event = make_event("written", {"title": "Dune"})
    assert deliver(event) == ["shelve", "credit"]
    assert deliver(event) == []
    assert (Book.objects.get().title, Author.objects.count()) == ("Dune", 1)


def test_event_that_no_handler_wants_runs_none():
    assert deliver(make_event("written", status="replayed")) == []


def test_one_queue_can_be_chosen():
    assert deliver(make_event("written"), queue="credits") == ["credit"]
    with pytest.raises(flu.FluError, match="Did you mean 'credits'"):
        deliver(make_event("written"), queue="credit")


def test_error_is_raised_and_leaves_nothing_behind():
    event = make_event("written", {"title": ""})
    with capture() as events:
        for _ in range(2):
            with pytest.raises(AssertionError, match="untitled"):
                deliver(event)
    assert events == []
    assert not Book.objects.exists() and not ParkedEvent.objects.exists()


def test_events_that_a_handler_causes_are_captured_and_can_be_delivered_in_turn():
    cause = make_event("written", {"title": "Dune"}, request_id="r")
    with capture() as events:
        deliver(cause, queue="library")
    (effect,) = events
    assert (effect.causation_id, effect.request_id) == (cause.id, "r")
    assert deliver(effect) == ["credit"]


def test_list_of_events_is_refused():
    with pytest.raises(flu.FluError, match="takes one Event"):
        deliver([make_event()])
