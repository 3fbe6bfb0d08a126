"""What sending costs the project that it lives in: connections, queries, locks, and its tests."""

import asyncio
import textwrap
import threading

import pytest
from django.core.exceptions import SynchronousOnlyOperation
from django.db import connections
from django.db.backends.signals import connection_created

import flu_django as flu
from flu_django.delivery import background, lease
from flu_django.models import OutboxEvent
from flu_django.models.workers import LeaseRecord
from tests.history.rows import sessions
from tests.support import servers
from tests.support.processes import ROOT
from tests.support.waiting import wait_until
from tests.support.web import fetch


def holder():
    return LeaseRecord.objects.filter(digest__startswith="sender:").values_list("holder", flat=True).first()


@pytest.mark.soak
def test_sixteen_busy_workers_open_few_connections(postgresql, rabbit, processes):
    """Each counts its own, since a loaded machine may starve a worker until it no longer seems busy."""
    output = processes.script(
        """
        import multiprocessing, threading, time
        from django.db.backends.signals import connection_created
        from flu_django.delivery import background

        background._FOLLOW_UP_SECONDS = 60
        forking = multiprocessing.get_context("fork")
        barrier, threads = forking.Barrier(16), forking.SimpleQueue()

        def work():
            opened = set()
            connection_created.connect(lambda **_: opened.add(threading.current_thread().name), weak=False)
            barrier.wait()
            for _ in range(100):
                flu.publish("counted", {})
                time.sleep(0.01)
            threads.put(opened - {threading.current_thread().name})
            barrier.wait()

        workers = [forking.Process(target=work) for _ in range(16)]
        [worker.start() for worker in workers]
        print(sorted(name for _ in workers for name in threads.get()))
        [worker.join() for worker in workers]
        """,
        flu={"HISTORY_DAYS": 1, "TIMEOUT": 10},
    ).finish()
    assert output == "['flu-counts', 'flu-history', 'flu-sender']\n"
    assert (len(rabbit.take()), len(rabbit.messages)) == (1600, 1600)


@pytest.mark.soak
def test_idle_process_ends_its_threads_and_holds_no_connection(postgresql, rabbit, processes):
    idle = processes.script(
        """
        import threading, time
        from django.db import connection
        from flu_django.delivery import background
        from tests.support.waiting import wait_until

        assert background.LINGER_SECONDS < 30
        background.LINGER_SECONDS = 0.2
        for _ in range(2):
            flu.publish("sent", {})
            connection.close()
            wait_until(lambda: threading.active_count() == 1)
        print("No thread is left.")
        time.sleep(100)
        """,
        flu={"HISTORY_DAYS": 1},
        env={"PGAPPNAME": "idle"},
    )
    idle.wait_for_output("No thread is left.", 60)
    wait_until(lambda: not sessions(postgresql, "application_name = 'idle'"))
    assert (rabbit.names(), lease.is_any_held("default")) == (["sent"] * 2, False)


def test_quiet_process_takes_over_from_one_that_exits(postgresql, proxy, rabbit, processes, monkeypatch):
    monkeypatch.setattr(background, "SWEEP_SECONDS", 1000)  # So only the follow-up of its commit can do it.
    monkeypatch.setattr(background, "_EAGER_SECONDS", 1000)
    proxy.refuse()
    script = """
        import signal, sys, time
        signal.signal(signal.SIGTERM, lambda *_: sys.exit())
        flu.publish("first", {})
        time.sleep(100)
    """
    first = processes.script(script, flu={"TIMEOUT": 0.3})
    its_id = wait_until(lambda: proxy.accepted and holder())
    flu.publish("second", {})
    assert holder() == its_id
    first.terminate()
    first.finish()
    assert holder() != its_id
    proxy.heal()
    assert rabbit.names(2) == ["first", "second"]


def test_no_thread_of_ours_fails_a_transaction_on_default_sqlite(use_database, each_broker, processes):
    database = {**use_database("sqlite").settings_dict, "OPTIONS": {"init_command": "PRAGMA synchronous=OFF"}}
    each_broker.watch()
    script = """
        import time
        from django.db import transaction
        from tests.app.models import Book

        for number in range(300):
            with transaction.atomic():
                pages = Book.objects.count()
                time.sleep(0.002)
                Book.objects.create(pages=pages)
    """
    output = processes.script(script, DATABASES={"default": database}, flu={"HISTORY_DAYS": 1, "TIMEOUT": 10}).finish()
    assert ([event.after("pages") for event in each_broker.take()], output) == (list(range(300)), "")


def test_runserver_sends_on_default_sqlite(use_database, rabbit, processes):
    database, port = {**use_database("sqlite").settings_dict, "OPTIONS": {}}, servers.free_port()
    server = processes.manage("runserver", port, DATABASES={"default": database})
    server.wait_for_output("Quit the server")
    assert [fetch(port, "/write-atomically/") for _ in range(5)] == ["written"] * 5
    assert rabbit.names(10).count("create book") == 5


def test_publish_in_a_coroutine_names_apublish(database, events):
    async def publish():
        with pytest.raises(SynchronousOnlyOperation, match="apublish"):
            flu.publish("refused", {})

    asyncio.run(publish())
    assert (events.take(), OutboxEvent.objects.count()) == ([], 0)


def test_request_waits_for_no_connection_of_the_senders(postgresql, rabbit, client):
    gate = threading.Event()

    def hold_up(**kwargs):
        if threading.current_thread().name == "flu-sender":
            gate.wait(60)

    connection_created.connect(hold_up)
    try:
        assert [client.get("/write/").content for _ in range(3)] == [b"written"] * 3
        assert OutboxEvent.objects.count() == 3
    finally:
        gate.set()
    assert rabbit.names(3) == ["create book"] * 3


PROJECTS_TESTS = """
    from django.test import SimpleTestCase, TestCase, TransactionTestCase
    import flu_django as flu
    from tests.app.models import Book

    class Plain(SimpleTestCase):
        def test_request(self):
            self.assertEqual(self.client.get("/echo/").status_code, 200)

    class RolledBack(TestCase):
        def test_write(self):
            with self.assertNumQueries(1):
                flu.publish("never committed", {})
                Book.objects.count()
            with self.captureOnCommitCallbacks(execute=True):
                flu.publish("pretended", {})

    class Committed(TransactionTestCase):
        def test_write(self):
            flu.publish("committed", {})
            self.assertEqual(flu.flush(30), 0)
"""


@pytest.mark.parametrize("reaches_broker", [True, False])
@pytest.mark.parametrize("kind", ["postgresql", "sqlite in memory"])
def test_projects_own_tests_pass_and_their_database_is_dropped(
    postgresql, rabbit, processes, tmp_path, kind, reaches_broker
):
    (tmp_path / "test_project.py").write_text(textwrap.dedent(PROJECTS_TESTS))
    database = {**connections["default"].settings_dict, "TEST": {}}
    if kind != "postgresql":
        database = {"ENGINE": "django.db.backends.sqlite3", "NAME": str(tmp_path / "real.sqlite3")}
    options = {"DATABASES": {"default": database}, "env": {"PYTHONPATH": f"{tmp_path}:{ROOT}"}}
    options["flu"] = {"TEST_BROKER_URL": rabbit.url} if reaches_broker else {}
    output = processes.manage("test", "test_project", "--noinput", **options).finish()
    assert "Ran 3 tests" in output and "outbox" not in output
    assert rabbit.names() == ["pretended", "committed"] * reaches_broker
