"""`run_handlers()`, in a project's own tests under each runner."""

import textwrap

import pytest
from django.db import connections

from flu_django.exceptions import ConfigurationError
from flu_django.testing import run_handlers
from tests.support.marks import first_only
from tests.support.processes import ROOT

PROJECTS_TESTS = """
    import threading

    from django.conf import settings
    from django.core import mail
    from django.db import transaction
    from django.test import TestCase, TransactionTestCase, override_settings

    import flu_django as flu
    from flu_django.testing import capture, run_handlers
    from tests.app.models import Book

    seen, broken = [], set()

    @flu.subscribe("mail", name="create book", id="announce")
    def announce(event):
        assert threading.current_thread() is threading.main_thread()
        title = Book.objects.get(pk=event.entity_id).title
        flu.publish("announced", {"title": title})
        transaction.on_commit(lambda: mail.send_mail(title, "", None, ["reader@example.com"]))
        if title in broken:
            raise KeyError(title)

    @flu.subscribe("audit", name="announced", batch=10, atomic=False, id="audit")
    def audit(events):
        seen.append([event.data["title"] for event in events])

    @flu.subscribe("echo", name="echo", id="echo")
    def echo(event):
        flu.publish("echo", {})

    def write(*titles):
        for title in titles:
            Book.objects.create(title=title)

    def mails():
        return [message.subject for message in mail.outbox]

    def changed(**keys):
        return override_settings(FLU={**settings.FLU, **keys})

    class Cases:
        def setUp(self):
            seen.clear()
            broken.clear()

        def test_events_and_what_they_cause_are_handled_once(self):
            write("a", "b")
            with transaction.atomic():
                write("rolled back")
                transaction.set_rollback(True)
            self.assertEqual(mails(), [])
            self.assertEqual(run_handlers(), ["announce", "announce", "audit"])
            self.assertEqual((run_handlers(), mails(), seen), ([], ["a", "b"], [["a", "b"]]))

        def test_events_that_a_test_leaves_do_not_reach_the_next(self):
            write("left")

        def test_failure_is_raised_and_its_event_waits(self):
            write("a", "b", "c")
            broken.add("b")
            self.assertRaises(KeyError, run_handlers)
            self.assertEqual(mails(), ["a"])
            broken.clear()
            run_handlers()
            self.assertEqual((mails(), sum(seen, [])), (["a", "b", "c"], ["a", "b", "c"]))

        def test_captured_events_follow_the_earlier_ones(self):
            write("a")
            with capture() as events:
                write("b")
                run_handlers()
                self.assertEqual(run_handlers(), [])
            self.assertEqual([event.name for event in events], ["create book", "announced", "announced"])
            self.assertEqual((mails(), seen), (["a", "b"], [["a", "b"]]))

        def test_no_relay_is_needed(self):
            with changed(DELIVERY="outbox"):
                write("a")
                run_handlers()
            self.assertEqual(seen, [["a"]])

        def test_broker_in_memory_needs_a_capture(self):
            with changed(BROKER_URL="memory://"):
                self.assertRaisesMessage(flu.FluError, "FLU['BROKER_URL'] sends them elsewhere", run_handlers)
                with capture():
                    write("a")
                    run_handlers()
            self.assertEqual(seen, [["a"]])

        def test_endless_chain_names_its_handler(self):
            flu.publish("echo", {})
            self.assertRaisesMessage(flu.FluError, "still had events: echo.", run_handlers)

    class TestCommitted(Cases, TransactionTestCase):
        pass

    class TestRolledBack(Cases, TestCase):
        def test_hooks_run_once_beside_djangos_capture_of_them(self):
            with self.captureOnCommitCallbacks(execute=True):
                write("a")
                run_handlers()
            run_handlers()
            self.assertEqual((mails(), seen), (["a"], [["a"]]))

    class TestSharedData(TestCase):
        @classmethod
        def setUpTestData(cls):
            write("shared")

        def test_first(self):
            run_handlers()
            self.assertEqual(mails(), ["shared"])

        test_second = test_first
"""


@pytest.mark.parametrize("project", first_only("pytest sqlite", "django postgresql", "django mariadb"))
def test_projects_handlers_run_and_its_broker_gets_nothing(use_database, rabbit, processes, tmp_path, project):
    runner, kind = project.split()
    (tmp_path / "test_project.py").write_text(textwrap.dedent(PROJECTS_TESTS))
    database = {**connections[use_database(kind).alias].settings_dict, "TEST": {}}
    spare = {"ENGINE": "django.db.backends.sqlite3"}  # The tests may not use it.
    options = {"DATABASES": {"default": database, "spare": spare}, "env": {"PYTHONPATH": f"{tmp_path}:{ROOT}"}}
    if runner == "django":
        assert "Ran 17 tests" in processes.manage("test", "test_project", "--noinput", **options).finish()
    else:
        assert "17 passed" in processes.python("-m", "pytest", "--rootdir", tmp_path, tmp_path, **options).finish()
    assert rabbit.names() == []


def test_it_leaves_real_queues_to_workers(database, no_broker):
    with pytest.raises(ConfigurationError, match="flu consume --once"):
        run_handlers()
