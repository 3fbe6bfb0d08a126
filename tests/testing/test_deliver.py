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


@pytest.mark.parametrize(
    ("event", "reason"),
    [
        (lambda: make_event("writen"), "shelve does not take the name 'writen'. Did you mean 'written'?"),
        (lambda: make_event("written", status="replayed"), "credit does not take the status 'replayed'."),
    ],
)
def test_log_says_why_no_handler_matched(caplog, event, reason):
    assert deliver(event()) == []
    assert reason in caplog.text


def test_event_that_was_handled_already_is_not_called_unwanted(caplog):
    event = make_event("written", {"title": "Dune"})
    assert (bool(deliver(event)), deliver(event), caplog.text) == (True, [], "")


@pytest.mark.parametrize("is_async", [False, True])
def test_batch_handler_gets_lists_of_what_it_has_not_handled(is_async):
    batches = []

    def index(events):
        batches.append([event.entity_id for event in events])

    async def index_async(events):
        index(events)

    flu.subscribe("search", entity="note", batch=3, id="index")(index_async if is_async else index)
    events = [make_event("update note", entity_id=number) for number in range(5)]
    assert deliver(events[1]) == ["index"]
    assert deliver(*events) == ["index", "index"]
    assert batches == [[1], [0, 2], [3, 4]]


def test_batch_that_raises_leaves_no_work_and_no_inbox_row():
    @flu.subscribe("search", name="found", batch=10, id="index")
    def index(events):
        Book.objects.bulk_create(Book() for _ in events)
        if flu.current_attempt() < 3:
            raise flu.Retry(after=60)

    events = [make_event("found"), make_event("found")]
    with pytest.raises(flu.Retry) as raised:
        deliver(*events)
    assert (raised.value.after, Book.objects.count()) == (60, 0)
    assert (deliver(*events, attempt=3), Book.objects.count(), flu.current_attempt()) == (["index"], 2, None)
