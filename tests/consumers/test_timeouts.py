"""Handlers that do not return."""

import contextlib
import urllib.error
import urllib.request

import pytest

from flu_django.models import ParkedEvent
from flu_django.workers.registry import list_workers
from tests.support import servers
from tests.support.marks import across_databases
from tests.support.private_postgresql import pgbouncer
from tests.support.waiting import wait_until

SHORT_GRACE = {"worker.watchdog.GRACE_SECONDS": 1}


def probe(port):
    with contextlib.suppress(OSError):
        try:
            return urllib.request.urlopen(f"http://127.0.0.1:{port}", timeout=5).status
        except urllib.error.HTTPError as error:
            return error.code
    return None


@across_databases("handler", ["hang_in_query", "write_for_ever", "hang_in_coroutine"])
def test_call_that_overruns_is_rolled_back_and_tried_again(each_database, each_broker, make_consumers, handler):
    consumers = make_consumers(each_broker)
    consumers.queue(handlers=[handler], timeout=2)
    consumers.send(hang=True)
    consumers.send()
    process = consumers.start()
    assert (consumers.handled(2), consumers.notes("record")) == ([0, 1], [[0, 1], [0, 2], [1, 1]])
    logged = process.output.partition("ran past its timeout of 2 s")[2]
    assert f"in {handler}\n" in logged and process.poll() is None


@pytest.mark.soak
def test_call_that_returns_late_has_failed_and_its_row_says_where_it_was(consumers):
    consumers.queue(timeout=1, max_attempts=1)
    consumers.send(work=2.5)
    consumers.send()
    process = consumers.start()
    assert consumers.handled(1) == [1]
    row = ParkedEvent.objects.get()
    assert (row.reason, "time.sleep" in row.error, process.poll()) == ("failed", True, None)


@pytest.mark.soak
def test_worker_with_a_thread_that_cannot_be_stopped_exits_and_the_standby_goes_on(
    each_database, each_broker, make_consumers
):
    consumers = make_consumers(each_broker)
    consumers.queue(handlers=["record", "succeed"], timeout=2)
    preferred = consumers.start("--priority", "5", "--threads", "1", constants=SHORT_GRACE)
    preferred.wait_for_output("now active")
    standby = consumers.start()
    wait_until(lambda: len(list_workers()) == 2)
    consumers.send(hang_at=1)
    consumers.send()
    assert "Python cannot stop a thread" in preferred.finish(1)
    assert consumers.handled(4) == consumers.handled(pid=standby.pid) == [0, 0, 1, 1]
    assert consumers.attempt_numbers() == [1, 2, 1]


@pytest.mark.soak
def test_probe_fails_while_such_a_worker_drains(postgresql, consumers):
    consumers.queue("stuck", timeout=1)
    consumers.queue()
    consumers.send(wait_for="go")
    process = consumers.start("--probe", str(port := servers.free_port()), constants=SHORT_GRACE)
    wait_until(lambda: consumers.attempts() and probe(port) == 200)
    consumers.send(name="stuck", hang_at=1)
    wait_until(lambda: probe(port) == 503)
    consumers.open("go")
    process.finish(1)
    assert consumers.handled() == [0]


@pytest.mark.soak
def test_stuck_batch_is_split_by_the_next_workers(consumers):
    consumers.queue(handlers=["record_batch"], subscribe={"batch": 10}, timeout=2, max_attempts=1)
    consumers.send(2)
    (guilty,) = consumers.send(hang_at=1)
    consumers.send(2)
    for _ in range(2):
        consumers.start(constants=SHORT_GRACE).finish(1)
    consumers.start()
    assert (consumers.handled(4), ParkedEvent.objects.get().event_id) == ([0, 1, 3, 4], guilty.id)


@pytest.mark.soak
def test_slow_handler_without_a_timeout_is_logged_once_and_shown(consumers, status):
    queue = consumers.queue()
    (event,) = consumers.send(wait_for="go")
    process = consumers.start(constants={"worker.watchdog.SLOW_SECONDS": 1})
    (problem,) = wait_until(lambda: [each for each in status("--json")["problems"] if each["code"] == "slow_handler"])
    assert all(part in problem["text"] for part in ("handlers.record", event.id, queue))
    process.wait_for_output("in record\n")
    consumers.open("go")
    wait_until(lambda: status("--json")["ok"])
    assert (consumers.handled(), process.output.count("has been at event")) == ([0], 1)


@pytest.mark.soak
def test_each_of_several_stuck_calls_spends_an_attempt(postgresql, consumers):
    consumers.queue(ordered=False, concurrency=2, timeout=2)
    process = consumers.start()
    consumers.send(hang_at=1)
    process.wait_for_output("ran past its timeout")
    consumers.send(hang_at=1)
    process.finish(1)
    assert [row.attempts for row in consumers.deferred(2)] == [1, 1]


@pytest.mark.soak
def test_database_that_stalls_spends_no_attempt_and_ends_no_worker(postgresql, consumers, database_proxy):
    consumers.queue(timeout=3, max_attempts=1)
    consumers.send(wait_for="go")
    process = consumers.start(DATABASES=database_proxy.databases)
    wait_until(consumers.attempts)
    database_proxy.hang()
    consumers.open("go")
    process.wait_for_output("does not answer the request to stop a statement")
    database_proxy.heal()
    assert (consumers.handled(1), ParkedEvent.objects.count(), process.poll()) == ([0], 0, None)


@pytest.mark.soak
@pytest.mark.parametrize("way", ["pool", "psycopg2", "server-side binding", "pgbouncer"])
def test_batches_timeouts_and_deferring_work_however_postgresql_is_reached(postgresql, consumers, tmp_path, way):
    consumers.queue(handlers=["hang_in_query"], timeout=2)
    consumers.queue("batch", ["succeed_batch"], {"batch": 5})
    consumers.send(hang=True)
    consumers.send(3)
    consumers.send(5, name="batch")
    options = {"pool": {"pool": True}, "server-side binding": {"server_side_binding": True}}.get(way, {})
    database, env = {**postgresql.settings_dict, "OPTIONS": options}, {}
    if way == "psycopg2":
        (tmp_path / "psycopg.py").write_text("raise ImportError")
        env["PYTHONPATH"] = str(tmp_path)
    with pgbouncer(database) if way == "pgbouncer" else contextlib.nullcontext(database) as database:
        process = consumers.start(DATABASES={"default": database}, env=env)
        assert consumers.handled(4, handler="record") == [0, 1, 2, 3]
        assert consumers.handled(5, handler="succeed") == [4, 5, 6, 7, 8]
        assert consumers.attempt_numbers() == [1, 2, 1, 1, 1]
        process.terminate()
        assert "Cannot end a session" not in process.finish()
