import io
import re
import signal
import threading

import pytest
from django.core.management import CommandError, call_command
from django.db import transaction

import flu_django as flu
from flu_django.capture import export as exporting
from flu_django.events.wire import decode
from flu_django.models import AbandonedEvent, OutboxEvent
from tests.app.models import Author, Book, Label, Sample, Seat
from tests.capture.test_replay import WRITES, Program, replay, stored_events
from tests.support import servers
from tests.support.waiting import run_in_threads, wait_until


def export(*arguments):
    output = io.StringIO()
    call_command("flu", "export", *arguments, stdout=output, stderr=output)
    return output.getvalue()


@pytest.fixture
def books(database):
    with flu.muted():
        return Book.objects.bulk_create(Book(pk=pk, pages=pk) for pk in range(1, 11))


def test_export_rebuilds_rows_and_links(each_database, events):
    with flu.muted():
        Label.objects.bulk_create(Label(pk=pk) for pk in range(1, 7))
        Program(1)._run([name for name in WRITES if "delete" not in name], 80)
    export("app.Author", "APP.book ", "app.Bistro")
    exported = events.take()
    assert {(event.status, event.action) for event in exported} == {("replayed", "create")}
    assert any("relations" in event.data for event in exported)
    replay(exported)


def test_filters_and_dry_run(books, events):
    filters = ["--filter", "pages__in=2, 3,4", "--filter", "pages__gt=2", "--filter", "author__isnull=TRUE"]
    assert export("app.Book", *filters, "--dry-run") == "Would export 2 rows of app.Book.\n"
    assert events.take() == []
    assert export("app.Book", *filters) == "Exported 2 of 2 rows of app.Book.\n"
    assert [event.entity_id for event in events.take()] == [3, 4]


def test_filter_on_a_boolean(database, events):
    with flu.muted():
        Sample.objects.bulk_create([Sample(boolean=True, char="true"), Sample(boolean=False, char="true")])
    export("app.Sample", "--filter", "boolean=false", "--filter", "char=true")
    assert events.one().after("boolean") is False


def test_resuming_skips_earlier_models_and_rows(books, events):
    with flu.muted():
        Author.objects.create()
        Seat.objects.bulk_create(Seat(row=1, letter=letter) for letter in "ABC")
    export("app.Author", "app.Book", "app.Seat", "--resume-after", "app.Book:9")
    assert [event.entity_id for event in events.take()] == [10, [1, "A"], [1, "B"], [1, "C"]]
    export("app.Seat", "--resume-after", '["1", "B"]')
    assert events.one().entity_id == [1, "C"]


def test_export_to_one_queue(books, watched):
    queue = watched.bind("new-consumer", "nothing")
    export("app.Book", "--queue", queue)
    assert watched.flushed() == []
    assert [decode(message.body).entity_id for message in watched.drain(queue)] == list(range(1, 11))


@pytest.mark.parametrize("server", ["rabbitmq", "redis", "database", "memory"])
def test_export_to_a_missing_queue_is_refused_before_anything_is_sent(books, use_broker, server):
    broker = use_broker(servers.require(server) if server in servers.URLS else f"{server}://")
    broker.watch()
    flu.subscribe(broker.queue, status="replayed")(print)
    for dry_run in ([], ["--dry-run"]):
        with pytest.raises(CommandError, match=f"has no queue .* Did you mean '{broker.queue}'"):
            export("app.Book", "--queue", broker.queue + "l", *dry_run)
    assert (OutboxEvent.objects.count(), AbandonedEvent.objects.count(), broker.take()) == (0, 0, [])
    assert "Exported 10 of 10" in export("app.Book", "--queue", broker.queue)


def test_export_to_the_outbox_goes_on_with_a_warning_if_the_broker_cannot_be_asked(books, proxy, configure):
    configure(DELIVERY="outbox")
    proxy.refuse()
    assert "could not be checked" in export("app.Book", "--queue", "billing")
    assert OutboxEvent.objects.count() == 10


def test_export_waits_out_an_outage_in_the_outbox(books, proxy, rabbit):
    proxy.refuse()
    assert "Exported 10 of 10" in export("app.Book")
    proxy.heal()
    assert [event.entity_id for event in rabbit.flushed()] == list(range(1, 11))


def test_interrupted_export_says_where_to_resume(books, watched, processes):
    process = processes.manage("flu", "export", "app.Book", "--rate", "0.5")
    watched.take(1)
    process.send_signal(signal.SIGTERM)
    last_line = process.finish(1).splitlines()[-1]
    export("app.Book", *re.findall(r"--resume-after=\S+", last_line))
    watched.flushed()
    assert {event.entity_id for event in watched.arrived()} == set(range(1, 11))


def test_row_whose_event_cannot_be_built_is_abandoned(books, events, configure):
    configure(MODELS={"app.Book": {"metadata": lambda book: {"share": 1 / (book.pages - 3)}}})
    assert "Exported 9 of 10 rows" in export("app.Book")
    assert AbandonedEvent.objects.get().key == "book:3"


@pytest.mark.parametrize("kind", ["postgresql", "mariadb"])
def test_export_through_the_outbox_does_not_overtake_an_open_change(use_database, configure, monkeypatch, kind):
    alias = use_database(kind).alias
    configure(DELIVERY="outbox", BROKER_URL="amqp://127.0.0.1:1//")
    with flu.muted():
        Book.objects.bulk_create(Book(pk=pk) for pk in (1, 2, 3))
    locked, first_row_done = threading.Event(), threading.Event()
    enqueue = exporting.enqueue
    monkeypatch.setattr(exporting, "enqueue", lambda *args: (enqueue(*args), first_row_done.set()))

    def change():
        with transaction.atomic(alias):
            Book.objects.filter(pk=2).update(pages=7)
            locked.set()
            wait_until(first_row_done.is_set)
            Book.objects.filter(pk=1).update(pages=8)  # A deadlock, if the export waited while it held this row.

    run_in_threads(change, lambda: wait_until(locked.is_set) and export("app.Book"))
    assert [(event.status, event.after("pages")) for event in stored_events() if event.entity_id == 2] == [
        ("new", 7),
        ("replayed", 7),
    ]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["app.Bok"], "Did you mean 'app.Book'"),
        (["app.Label"], "app.Label is not tracked"),
        (["app.Book", "--filter", "page=1"], "Cannot resolve keyword 'page'"),
        (["app.Book", "--filter", "pages"], "LOOKUP=VALUE"),
        (["app.Book", "--resume-after", "x"], "must be an integer"),
        (["app.Book", "--rate", "0"], "above 0"),
    ],
)
def test_mistake_is_named_before_anything_is_sent(books, events, arguments, message):
    with pytest.raises(CommandError, match=message):
        export(*arguments)
    assert events.take() == []
