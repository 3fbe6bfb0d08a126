"""`capture()`, which must tell the same story whether or not the test's transaction really commits."""

import contextlib
import threading

import pytest
from django.db import DatabaseError, transaction
from django.test import SimpleTestCase, TestCase, TransactionTestCase, override_settings

import flu_django as flu
from flu_django.delivery import process
from flu_django.models import AbandonedEvent, OutboxEvent
from flu_django.testing import capture
from tests.app.models import Book, Label
from tests.support import servers
from tests.support.waiting import run_in_threads

NO_BROKER = {"APPLICATION_NAME": "shop", "BROKER_URL": f"amqp://127.0.0.1:{servers.free_port()}//"}


def names(events):
    return [event.name for event in events]


@contextlib.contextmanager
def rolled_back(using=None):
    with contextlib.suppress(ZeroDivisionError), transaction.atomic(using):
        yield
        raise ZeroDivisionError


class Promises:
    def setUp(self):
        self.configure()
        self.events = self.enterContext(capture())

    def configure(self, **keys):
        self.enterContext(override_settings(FLU={**NO_BROKER, **keys}))

    def test_writes_are_captured_with_no_broker_thread_or_outbox_row(self):
        threads = set(threading.enumerate())
        book = Book.objects.create(title="Dune")
        Book.objects.update(pages=3)
        sent = flu.publish("read", {})
        book.delete()
        assert names(self.events) == ["create book", "update book", "read", "destroy book"]
        assert self.events[1].changes == {"pages": [0, 3]}
        assert self.events[2].id == sent.id
        assert flu.flush() == 0
        assert not process.running_senders(["default"]) and set(threading.enumerate()) <= threads
        assert not OutboxEvent.objects.exists()

    def test_each_event_has_a_sequence(self):
        Book.objects.bulk_create([Book(), Book()])
        first, second = (event.sequence for event in self.events)
        assert first < second

    def test_events_appear_when_the_outermost_block_ends(self):
        with transaction.atomic():
            with transaction.atomic():
                Book.objects.create()
            assert self.events == []
        assert names(self.events) == ["create book"]

    def test_second_call_of_an_atomic_function_hides_nothing_of_the_first(self):
        @transaction.atomic
        def write():
            Book.objects.create()
            return len(self.events)

        assert [write(), write(), len(self.events)] == [0, 1, 2]

    def test_rolled_back_savepoints_leave_nothing(self):
        with rolled_back():
            flu.publish("lost", {})
        with transaction.atomic():
            flu.publish("first", {})
            with rolled_back(), transaction.atomic():
                Book.objects.create()
            savepoint = transaction.get_connection().savepoint()
            flu.publish("lost by hand", {})
            transaction.savepoint_rollback(savepoint)
            flu.publish("last", {})
        assert names(self.events) == ["first", "last"]

    def test_block_that_was_spoiled_in_silence_leaves_nothing(self):
        with transaction.atomic():
            Book.objects.create(isbn="1")
            with contextlib.suppress(DatabaseError):
                Book.objects.create(isbn="1")
        assert self.events == []

    def test_event_that_would_be_abandoned_is_abandoned_at_once_and_listed_apart(self):
        self.configure(
            MODELS={"app.Label": {"metadata": lambda label: 1 / 0}},
            ON_PUBLICATION_FAILURE=lambda event, error: flu.publish("failed", {"name": event.name}),
        )
        with rolled_back():
            Label.objects.create()
        Label.objects.create()
        assert AbandonedEvent.objects.get().reason == "unbuildable"
        with transaction.atomic():
            Label.objects.create()
        assert [event.data for event in self.events] == [{"name": "create label"}] * 2
        assert [(failure.event.name, type(failure.error)) for failure in self.events.abandoned] == [
            ("create label", ZeroDivisionError)
        ] * 2
        assert AbandonedEvent.objects.count() == 2
        assert "'create label' abandoned as unbuildable: ZeroDivisionError" in repr(self.events)

    def test_clear_keeps_what_is_still_to_come(self):
        flu.publish("before", {})
        with transaction.atomic():
            flu.publish("open", {})
            self.events.clear()
        assert names(self.events) == ["open"]

    def test_capture_inside_a_transaction_takes_it_for_the_tests_own(self):
        with rolled_back(), capture() as inner:
            Book.objects.create()
            assert names(inner) == ["create book"]
        assert inner == []

    async def test_async_writes_are_captured(self):
        await Book.objects.acreate()
        await flu.apublish("read", {})
        assert names(self.events) == ["create book", "read"]


class TestInTestCase(Promises, TestCase):
    def test_running_the_commit_hooks_repeats_nothing(self):
        with self.captureOnCommitCallbacks(execute=True):
            Book.objects.create()
            transaction.on_commit(lambda: flu.publish("hooked", {}))
        assert names(self.events) == ["create book", "hooked"]


class TestInTransactionTestCase(Promises, TransactionTestCase):
    available_apps = ["flu_django", "tests.app"]  # Far fewer tables to empty.

    def test_other_threads_are_captured(self):
        run_in_threads(Book.objects.create, Book.objects.create)
        assert names(self.events) == ["create book"] * 2

    def test_transaction_managed_by_hand_counts_at_its_commit(self):
        transaction.set_autocommit(False)
        try:
            Book.objects.create(title="lost")
            transaction.rollback()
            with transaction.atomic():
                Book.objects.create(title="kept")
            assert self.events == []
            transaction.commit()
        finally:
            transaction.set_autocommit(True)
        assert [event.after("title") for event in self.events] == ["kept"]


class TestWithNoDatabase(SimpleTestCase):
    def test_events_are_a_live_list(self):
        with capture() as events:
            assert events == [] and not events
            first, second = flu.publish("first", {}), flu.publish("second", {})
            self.assertEqual(events, [first, second])
            self.assertEqual([first, second], events)
            assert events != [second, first]
            assert (len(events), events[-1], events[:1], events.index(second)) == (2, second, [first], 1)
            assert first in events and repr(events) == repr(list(events))
            events.clear()
            third = flu.publish("third", {})
        (only,) = events
        assert only == third

    def test_outer_capture_sees_what_an_inner_one_does(self):
        with capture() as outer:
            with capture() as inner:
                flu.publish("both", {})
                assert inner == outer
            flu.publish("outer", {})
        assert (names(inner), names(outer)) == (["both"], ["both", "outer"])

    @override_settings(FLU={"ENABLED": False})
    def test_empty_list_says_when_events_are_turned_off(self):
        with capture() as events:
            flu.publish("unheard", {})
        assert repr(events) == "[] (FLU['ENABLED'] is False)"


def test_delivery_resumes_after_a_capture_that_raised(database, events):
    with pytest.raises(ZeroDivisionError), capture():
        flu.publish("captured", {})
        raise ZeroDivisionError
    flu.publish("sent", {})
    assert events.names() == ["sent"]


def test_savepoints_are_honoured_on_each_database(each_database):
    with rolled_back(each_database.alias), capture() as events:
        Book.objects.create(title="kept")
        with rolled_back(each_database.alias):
            Book.objects.create(title="lost")
        titles = [event.after("title") for event in events]
    assert titles == ["kept"]
