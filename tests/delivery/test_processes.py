"""Real servers, workers, forks and exits."""

import sys
from pathlib import Path

import django
import pytest
from celery import Celery

import flu_django as flu
from flu_django.delivery import lease
from flu_django.models import AbandonedEvent, OutboxEvent
from tests.app.tasks import work
from tests.support import servers
from tests.support.waiting import run_in_threads, wait_until
from tests.support.web import fetch

pytestmark = pytest.mark.usefixtures("database")


@pytest.fixture
def serve(processes):
    def serve(server, *arguments, **options):
        port = servers.free_port()
        if server == "gunicorn":
            command = ["testproject.wsgi", "--bind", f"127.0.0.1:{port}", *arguments]
        else:
            command = ["testproject.asgi:application", "--port", port, *arguments]
        process = processes.python("-m", server, *command, **options)
        process.wait_for_output("Booting worker" if server == "gunicorn" else "running on")
        return process, port

    return serve


def test_start_up_opens_no_connection_and_starts_no_thread(proxy, processes):
    code = "import threading; from django.db import connection; print(threading.active_count(), connection.connection)"
    assert (processes.script(code).finish(), proxy.accepted) == ("1 None\n", 0)


def test_gunicorn_that_published_before_it_forked(rabbit, serve, tmp_path):
    config = tmp_path / "gunicorn.conf.py"
    config.write_text("def pre_fork(server, worker):\n import flu_django; flu_django.publish('forking', {})")
    process, port = serve(
        "gunicorn", "--preload", "--workers=2", "--max-requests=4", f"--config={config}", flu={"TIMEOUT": 10}
    )
    for number in range(12):
        assert fetch(port, f"/write/?title={number}") == "written"
    assert (fetch(port, "/write/?title=12&fail"), fetch(port, "/stream/")) == (500, "firstsecond")
    process.terminate()
    assert "Events wait" not in process.finish()
    events = rabbit.take()
    assert {event.after("title") for event in events if event.action} == {"", *map(str, range(13))}
    assert sum(event.name == "forking" for event in events) > 2
    assert len(rabbit.messages) == len(events)


@pytest.fixture
def uwsgi(processes):
    def start(*arguments, **options):
        port, program = servers.free_port(), Path(sys.executable).with_name("uwsgi")
        arguments += ("--master", "--processes=2", "--die-on-term", "--need-app", f"--http-socket=127.0.0.1:{port}")
        arguments += (f"--virtualenv={sys.prefix}", "--module=tests.app.loaded")
        become = "import os, sys; os.execv(sys.argv[1], sys.argv[1:])"
        process = processes.python("-c", become, program, *arguments, **options)
        process.wait_for_output("spawned uWSGI worker 2")
        # A worker would hang for good if another thread held the interpreter's lock as uWSGI forked.
        assert "Loaded with 1 thread" in process.output
        return process, port

    return start


@pytest.mark.soak
def test_uwsgi_starts_during_an_outage(proxy, rabbit, uwsgi):
    proxy.refuse()
    process, port = uwsgi(flu={"TIMEOUT": 10})
    assert "and 0 database connections" in process.output
    assert (OutboxEvent.objects.count(), AbandonedEvent.objects.count()) == (1, 0)
    proxy.heal()
    assert (fetch(port, "/write/"), rabbit.names(2)) == ("written", ["loaded", "create book"])


@pytest.mark.parametrize("threads", [1, 3])
def test_uwsgi_that_published_before_it_forked(rabbit, uwsgi, threads):
    process, port = uwsgi(f"--threads={threads}", flu={"TIMEOUT": 10})
    run_in_threads(
        *(lambda first=first: [fetch(port, f"/write/?title={n}") for n in range(first, 40, 4)] for first in range(4))
    )
    loaded, *events = rabbit.take(41)  # Each under an id of its own.
    assert (loaded.name, sorted(int(event.after("title")) for event in events)) == ("loaded", list(range(40)))
    process.terminate()
    assert "Events wait" not in process.finish()
    assert (len(rabbit.arrived()), len(rabbit.messages), AbandonedEvent.objects.count()) == (41, 41, 0)


def test_fork_that_runs_no_hooks_inside_a_scope(proxy, rabbit, processes):
    """Each child's first event comes from a new thread, and the next ones from the thread that forked."""
    output = processes.script(
        """
        import ctypes, os, threading
        from django.db import connections
        from flu_django.delivery.process import stop_sending
        from flu_django.events.ids import new_id

        flu.publish("parent", {})
        with flu.scope():
            flu.publish("parent", {})
            stop_sending()  # Python itself hangs in such a child if a thread was waiting for its turn to run.
            connections.close_all()
            for _ in range(3):
                if not ctypes.PyDLL(None).fork():
                    (thread := threading.Thread(target=new_id)).start()
                    thread.join()
                    flu.publish("child", {})
                    stop_sending()
                    os._exit(0)
                os.wait()
        """,
        flu={"TIMEOUT": 10},
    ).finish()
    events = rabbit.take()
    assert ([event.name for event in events], output) == (["parent"] * 2 + ["child"] * 3, "")
    assert len({event.id[-8:] for event in events}) == 5  # The random end: the rest differs by the clock alone.


@pytest.mark.soak
@pytest.mark.parametrize("arguments", ["--worker-class=gevent", "--threads=4", "--max-requests=5"])
def test_gunicorns_workers_send_each_event_once(rabbit, serve, arguments):
    process, port = serve("gunicorn", "--workers=2", *arguments.split(), flu={"TIMEOUT": 10})
    run_in_threads(
        *(lambda first=first: [fetch(port, f"/write/?title={n}") for n in range(first, 40, 4)] for first in range(4))
    )
    assert sorted(int(event.after("title")) for event in rabbit.take(40)) == list(range(40))
    process.terminate()
    assert "flu_django" not in process.finish()
    assert (len(rabbit.arrived()), len(rabbit.messages), OutboxEvent.objects.count()) == (40, 40, 0)


@pytest.mark.parametrize("server", ["gunicorn", "uvicorn"])
def test_client_does_not_wait_for_the_broker(proxy, rabbit, serve, server):
    proxy.hang()
    _, port = serve(server, flu={"TIMEOUT": 100})  # Far past the client's patience.
    assert fetch(port, "/write/") == "written"
    proxy.heal()
    assert rabbit.names(1) == ["create book"]


def test_uvicorn_keeps_interleaved_users_apart(rabbit, serve):
    _, port = serve("uvicorn", flu={"REQUEST_METADATA": "tests.app.views.describe_user"})

    def fetch_as(user):
        return fetch(port, "/interleave/", **{"X-User": user})

    run_in_threads(lambda: fetch_as("first"), lambda: wait_until(rabbit.arrived) and fetch_as("second"))
    events = rabbit.take(3)
    assert [event.after("title") for event in events] == ["first", "second", "first"]
    assert [event.request_metadata["user"] for event in events] == ["first", "second", "first"]
    assert events[0].request_id == events[2].request_id != events[1].request_id


def test_exit_sends_what_is_pending(rabbit, processes):
    processes.script(
        """
        flu.scope().__enter__()
        for number in range(100):
            flu.publish("counted", {"number": number})
    """,
        flu={"TIMEOUT": 10},
    ).finish()
    assert [event.data["number"] for event in rabbit.take()] == list(range(100))


def test_exit_handler_that_runs_after_ours_can_still_publish(rabbit, processes):
    code = (
        "import atexit, django; atexit.register(lambda: __import__('flu_django').publish('late', {})); django.setup()"
    )
    processes.python("-c", code).finish()
    assert rabbit.names() == ["late"]


@pytest.mark.parametrize("fault", ["refuse", "hang"])
def test_exit_during_an_outage_leaves_its_events_to_the_next_process(proxy, rabbit, processes, fault):
    getattr(proxy, fault)()
    output = processes.script("flu.publish('a', {}); flu.publish('b', {})", flu={"TIMEOUT": 0.3}).finish()
    assert "ends with events in the outbox" in output and not lease.is_any_held("default")
    proxy.heal()
    flu.publish("c", {})
    assert (rabbit.names(3), AbandonedEvent.objects.count()) == (["a", "b", "c"], 0)


def test_forked_child_neither_repeats_its_parents_events_nor_breaks_its_connection(proxy, rabbit, processes):
    processes.script(
        """
        import multiprocessing

        def child():
            flu.scope().__enter__()
            flu.publish("child 1", {})
            flu.publish("child 2", {})

        flu.publish("parent 1", {})
        with flu.scope():
            flu.publish("parent 2", {})
            process = multiprocessing.get_context("fork").Process(target=child)
            process.start()
            process.join()
        flu.publish("parent 3", {})
    """,
        flu={"TIMEOUT": 10},
    ).finish()
    assert sorted(rabbit.names()) == ["child 1", "child 2", "parent 1", "parent 2", "parent 3"]
    assert (len(rabbit.messages), proxy.accepted) == (5, 1)


PAUSES = {
    "announcing": """
        from django.dispatch import Signal
        clear = Signal._clear_dead_receivers  # Django calls it under the signal's lock.
        Signal._clear_dead_receivers = lambda signal: (pause(), clear(signal))[1]
    """,
    "importing": """
        class Finder:
            def find_spec(self, name, *arguments):
                if name == "kombu.transport.base":
                    pause()
        sys.meta_path.insert(0, Finder())
    """,
}


@pytest.mark.parametrize("moment", PAUSES)
def test_child_inherits_no_lock_that_the_sending_thread_held(rabbit, processes, moment):
    output = processes.script(
        f"""
        import os, sys, threading
        paused, forked = threading.Event(), threading.Event()

        def pause():
            if threading.current_thread().name == "flu-sender" and not paused.is_set():
                paused.set()
                forked.wait(0.5)  # In vain, if the fork waits for this thread.
        {PAUSES[moment]}
        with flu.scope():
            flu.publish("parent", {{}})
            assert paused.wait(30)
            if not os.fork():
                flu.publish("child 1", {{}})
                flu.publish("child 2", {{}})
                flu.flush(30)
                os._exit(0)
            forked.set()
            os.wait()
    """,
        flu={"TIMEOUT": 10},
    ).finish()
    assert sorted(rabbit.names()) == ["child 1", "child 2", "parent"]
    assert "Events wait" not in output


@pytest.fixture
def celery_worker(rabbit, processes):
    """Starts a worker whose children each run one task. Gives a function that enqueues `work`."""
    queue = rabbit.name("tasks")
    arguments = f"-m celery -A testproject worker -c 2 --max-tasks-per-child 1 -Q {queue}".split()
    arguments += ["--without-gossip", "--without-mingle", "--without-heartbeat"]
    env = {"CELERY_BROKER_URL": rabbit.url, "C_FORCE_ROOT": "1"}

    def start(pool, **keys):
        processes.python(*arguments, "--pool", pool, flu=keys, env=env, CELERY_WORKER_ENABLE_REMOTE_CONTROL=False)
        return lambda *args: app.send_task(work.name, args, queue=queue)

    with Celery(broker=rabbit.url, set_as_current=False) as app:
        yield start
    rabbit.channel.exchange_delete(queue)


@pytest.mark.soak
@pytest.mark.parametrize("pool", ["prefork", "threads", "solo"])
def test_celery_task_inherits_its_scope_and_flushes(rabbit, celery_worker, pool):
    enqueue = celery_worker(pool)
    with flu.scope({"user": "ann", "token": "t"}) as scope:
        for outcome in ("succeed", "fail", "retry"):
            enqueue(outcome)
    events = rabbit.take(4, timeout=60)
    assert sorted(event.data["outcome"] for event in events) == ["fail", "retry", "retry", "succeed"]
    assert {event.request_id for event in events} == {scope.request_id}
    assert all(event.request_metadata == {"user": "ann", "token": "[FILTERED]"} for event in events)
    assert len({event.data["pid"] for event in events}) == (4 if pool == "prefork" else 1)


@pytest.mark.soak
def test_next_celery_task_sends_what_a_recycled_child_left_in_an_outage(proxy, rabbit, celery_worker):
    proxy.refuse()
    enqueue = celery_worker("prefork", TIMEOUT=0.3)
    enqueue("first")
    wait_until(lambda: proxy.accepted and not lease.is_any_held("default"), 60)
    proxy.heal()
    enqueue("second")
    assert [event.data["outcome"] for event in rabbit.take(2)] == ["first", "second"]


def test_eager_celery_task_is_a_scope_or_joins_one(rabbit):
    work.apply(["fail"])
    assert (rabbit.one().request_id is not None, flu.current_scope()) == (True, None)
    with flu.scope(request_id="outer"):
        work.apply()
    assert rabbit.one().request_id == "outer"


def _django_task(fail):
    flu.publish("worked", {})
    if fail:
        raise RuntimeError("the task failed")


@pytest.mark.skipif(django.VERSION < (6, 0), reason="django.tasks is new in Django 6.0")
def test_django_task_is_a_scope_or_joins_one(rabbit):
    from django.tasks import task

    task(_django_task).enqueue(True)
    assert (rabbit.one().request_id is not None, flu.current_scope()) == (True, None)
    with flu.scope(request_id="outer"):
        task(_django_task).enqueue(False)
    assert rabbit.one().request_id == "outer"


def test_event_that_a_callback_commits_at_exit_is_sent_too(rabbit, processes):
    code = """
        def on_failure(event, error):
            flu.publish("from the callback", {})

        flu.publish("too much", {"text": "x" * 1000})
    """
    keys = {"ON_PUBLICATION_FAILURE": "__main__.on_failure", "MAX_EVENT_BYTES": 1000, "TIMEOUT": 10}
    processes.script(code, flu=keys).finish()
    assert (rabbit.names(), OutboxEvent.objects.count()) == (["from the callback"], 0)
