"""EMBEDDED_WORKER, under real web servers."""

import contextlib
import os
import re
import signal

import pytest

from flu_django.models.workers import LeaseRecord
from flu_django.workers.registry import list_workers
from tests.running.conftest import FILES, SUBSCRIBERS
from tests.support.marks import first_database, first_only
from tests.support.waiting import wait_until
from tests.support.web import fetch

WARM_UP = """
from django.test import RequestFactory
application(RequestFactory().get("/").environ, lambda *args: None).close()
"""
# Django misses an edit that comes before its first look at the files.
WATCHING = """
from django.utils.autoreload import StatReloader
tick = StatReloader.tick

def announce(reloader):
    next(ticks := tick(reloader))
    print("Watching now")
    yield from ticks

StatReloader.tick, StatReloader.SLEEP_TIME = announce, 0.1
"""
SHOW_THREADS = "import threading; print('Embedded: %s' % ('flu-embedded' in str(threading.enumerate())))\n"


@pytest.fixture
def project(project):
    project.configure(EMBEDDED_WORKER=True)
    return project


def has_left_nothing():
    return not list_workers() and not LeaseRecord.objects.exclude(holder="").exists()


def stop_during_a_handler(project, server, port, name, stop=None):
    assert fetch(port, f"/{name}") == "published"
    server.wait_for_output("Holding")
    (stop or server.terminate)()
    server.wait_for_output("The embedded worker stops")
    project.write("notes/go", "")
    server.wait(30)
    assert f"Handled {name}" in server.output and "Traceback" not in server.output
    assert has_left_nothing()


@pytest.mark.parametrize(
    "command",
    [
        "uvicorn",
        *first_only(
            "gunicorn --preload",
            "gunicorn",
            "gunicorn --threads=4 --workers=2",
            "gunicorn --worker-class=gevent",
            "uvicorn --workers=2",
            "uwsgi",
            "uwsgi --master",
            "uwsgi --master --threads=4",
            "uwsgi --master --lazy-apps --processes=2",
        ),
    ],
)
def test_server_handles_what_waited_before_any_request_and_ends_in_order(project, each_broker, command):
    project.publish("greet")
    server, port = project.serve(command)
    server.wait_for_output("Handled greet")
    if command not in ("uvicorn", "uwsgi"):
        assert server.pid not in [worker.pid for worker in list_workers()]
    stop_during_a_handler(project, server, port, "hold")


@pytest.mark.soak
@pytest.mark.parametrize("command", ["gunicorn", "uvicorn", "uvicorn --workers=2", "runserver --noreload"])
def test_ctrl_c_lets_the_running_handler_finish(project, command):
    """The terminal signals each process, and a master then signals its workers again.

    With threads, gunicorn's own handler of those two signals sometimes deadlocks, whatever application it serves.
    """
    server, port = project.serve(command)
    stop_during_a_handler(project, server, port, "hold", lambda: os.killpg(server.pid, signal.SIGINT))


@pytest.mark.soak
@pytest.mark.parametrize("choose", [min, max])
def test_uwsgi_ends_in_order_whichever_thread_is_offered_its_signal(project, each_broker, choose):
    """Linux offers a process's signal first to the thread whose id it was sent to."""
    server, port = project.serve("uwsgi")

    def signal_a_thread():
        threads = {int(thread) for thread in os.listdir(f"/proc/{server.pid}/task")} - {server.pid}
        with contextlib.suppress(ProcessLookupError):  # It has just ended.
            os.kill(choose(threads), signal.SIGTERM)
            return True

    stop_during_a_handler(project, server, port, "hold", lambda: wait_until(signal_a_thread))


@pytest.mark.soak
def test_what_a_killed_process_left_in_the_outbox_is_handled_before_any_request(project):
    code = "import django, flu_django, os; django.setup(); flu_django.publish('greet', {}); os._exit(0)"
    project.python("-c", code).finish()
    project.serve("gunicorn")[0].wait_for_output("Handled greet")


@pytest.mark.soak
def test_mistake_in_the_settings_is_logged_and_pages_are_served(project):
    project.configure(EMBEDDED_WORKER=True, SHUTDOWN_TIMEOUT="soon")
    server, port = project.serve("gunicorn")
    server.wait_for_output("The embedded worker cannot start. FLU has a wrong value for 'SHUTDOWN_TIMEOUT'")
    assert fetch(port, "/") == "home"


@pytest.mark.soak
def test_other_server_starts_it_with_the_first_request(project):
    stop_during_a_handler(project, *project.serve("wsgiref"), "hold")


@pytest.mark.soak
def test_async_handler_finishes_at_exit(project):
    stop_during_a_handler(project, *project.serve("gunicorn"), "await")


@pytest.mark.soak
def test_runserver_goes_on_after_a_syntax_error(project):
    project.write("notes/__init__.py", WATCHING)
    server, _ = project.serve("runserver")
    server.wait_for_output("Watching now")
    project.write("notes/subscribers.py", "def broken(:")
    wait_until(lambda: "SyntaxError" in server.output and server.output.count("Watching now") == 2)
    assert has_left_nothing()
    project.write("notes/subscribers.py", SUBSCRIBERS)
    project.publish("greet")
    server.wait_for_output("Handled greet")


@pytest.mark.soak
def test_runserver_notices_new_subscribers_and_hands_over_at_a_reload(project):
    (project.folder / "notes/subscribers.py").unlink()
    project.write("notes/__init__.py", WATCHING)
    server, port = project.serve("runserver")
    assert (fetch(port, "/"), list_workers()) == ("home", [])
    server.wait_for_output("Watching now")
    project.write("notes/subscribers.py", SUBSCRIBERS)
    [first] = wait_until(list_workers)
    wait_until(lambda: server.output.count("Watching now") == 2)
    project.write("notes/subscribers.py", SUBSCRIBERS.replace("Handled", "Newly handled"))
    wait_until(lambda: server.output.count("Watching now") == 3)
    assert first.id not in [each.id for each in list_workers()]
    assert not LeaseRecord.objects.filter(holder=first.id).exists()
    project.publish("greet")
    server.wait_for_output("Newly handled greet")
    assert "Traceback" not in server.output


def test_command_that_loads_the_application_and_makes_requests_runs_none(project):
    code = f"from wsgi import application\nimport asgi\n{WARM_UP}{SHOW_THREADS}"
    assert "Embedded: False" in project.manage("shell", "--command", code).finish()


@pytest.mark.soak
def test_test_client_in_a_script_runs_none(project):
    code = f"import wsgi, django.test; django.test.Client().get('/')\n{SHOW_THREADS}"
    assert "Embedded: False" in project.python("-c", code).finish()


@pytest.mark.soak
def test_live_server_of_a_test_runs_none(project, tmp_path):
    name = str(tmp_path / "test.sqlite3")
    database = {"ENGINE": "django.db.backends.sqlite3", "NAME": name, "OPTIONS": {}, "TEST": {"NAME": name}}
    project.configure(database, EMBEDDED_WORKER=True)
    code = f"""
from django.test import LiveServerTestCase
from tests.support.web import fetch

class Live(LiveServerTestCase):
    static_handler = staticmethod(lambda handler: handler)

    def test(self):
        assert fetch(self.server_thread.port, "/") == "home"
        {SHOW_THREADS}
"""
    project.write("notes/tests.py", code)
    project.append("settings.py", "STATIC_URL = '/static/'")
    assert "Embedded: False" in project.manage("test", "notes").finish()


@pytest.mark.parametrize("command", first_only("gunicorn --preload", "uwsgi --master"))
def test_neither_a_master_that_warms_up_nor_a_forked_child_runs_one(project, command):
    project.write("wsgi.py", FILES["wsgi.py"] + WARM_UP + SHOW_THREADS)
    server, port = project.serve(command)
    [worker] = wait_until(list_workers)
    assert (fetch(port, "/fork"), fetch(port, "/greet")) == ("0", "published")
    server.wait_for_output(f"Handled greet in {worker.pid}")
    assert "Embedded: False" in server.output and [each.id for each in list_workers()] == [worker.id]


@pytest.mark.soak
def test_missing_tables_are_reported_once_and_waited_for(project, tmp_path):
    database = {"ENGINE": "django.db.backends.sqlite3", "NAME": str(tmp_path / "new.sqlite3"), "OPTIONS": {}}
    project.configure(database, EMBEDDED_WORKER=True)
    server, port = project.serve("gunicorn")
    server.wait_for_output("manage.py migrate")
    assert fetch(port, "/") == "home"
    project.manage("migrate").finish()
    assert fetch(port, "/greet") == "published"
    server.wait_for_output("Handled greet")
    assert server.output.count("manage.py migrate") == 1


@first_database
def test_queues_and_requests_go_on_after_a_stuck_handler(project, each_database):
    project.configure(EMBEDDED_WORKER=True, QUEUES={project.queue: {"timeout": 0.2, "retry_delay": 0.01}})
    shorten = "from flu_django.consumers.worker import watchdog\nwatchdog.GRACE_SECONDS = 0.1\n"
    project.write("notes/subscribers.py", SUBSCRIBERS + shorten)
    server, port = project.serve("gunicorn")
    assert fetch(port, "/stick") == "published"
    server.wait_for_output("A new embedded worker takes over")
    assert fetch(port, "/greet") == "published"
    server.wait_for_output("Handled greet")
    assert re.findall(r"Handled (\w+)", server.output) == ["stick", "greet"]
    assert server.output.count("Booting worker") == 1


def test_handlers_leave_the_pool_to_requests(project, postgresql):
    pool = {"min_size": 1, "max_size": 1, "timeout": 5}
    project.configure({"OPTIONS": {"pool": pool}}, EMBEDDED_WORKER=True)
    server, port = project.serve("gunicorn")
    assert fetch(port, "/hold") == "published"
    server.wait_for_output("Holding")
    assert fetch(port, "/greet") == "published"


@pytest.mark.soak
def test_exit_keeps_to_its_deadline_and_gives_up_the_lease(project):
    project.configure(EMBEDDED_WORKER=True, SHUTDOWN_TIMEOUT=2)
    server, port = project.serve("gunicorn")
    assert fetch(port, "/hold") == "published"
    server.wait_for_output("Holding")
    server.terminate()
    assert "Stranded in" in server.finish(timeout=15) and not list_workers()


@pytest.mark.soak
def test_exit_needs_no_new_thread(project):
    """Python 3.12.0 to 3.12.2 start none by then."""
    refuse = """
import threading
start = threading.Thread.start

def refuse_at_exit(thread):
    if threading._SHUTTING_DOWN:
        raise RuntimeError("can't create new thread at interpreter shutdown")
    start(thread)

threading.Thread.start = refuse_at_exit
"""
    project.write("notes/__init__.py", refuse)
    stop_during_a_handler(project, *project.serve("gunicorn"), "hold")


@pytest.mark.soak
def test_celery_worker_that_loads_the_application_runs_none(project):
    code = f"""
import celery, celery.signals, wsgi
app = celery.Celery(broker="memory://")

@celery.signals.worker_ready.connect
def show(**kwargs):
    exec({WARM_UP + SHOW_THREADS!r}, vars(wsgi))
"""
    project.write("tasks.py", code)
    project.python("-m", "celery", "-A", "tasks", "worker", "--pool=solo").wait_for_output("Embedded: False")
