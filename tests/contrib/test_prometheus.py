import re
import shutil
import subprocess

import pytest
from prometheus_client.parser import text_string_to_metric_families

import flu_django as flu
from flu_django.replicas.verification import results
from tests.support import servers
from tests.support.processes import ROOT
from tests.support.waiting import wait_until
from tests.support.web import fetch

pytestmark = pytest.mark.usefixtures("database")


def scrape(port, path="/metrics/"):
    families = text_string_to_metric_families(fetch(port, path))
    return {(sample.name, *sample.labels.values()): sample.value for family in families for sample in family.samples}


@pytest.mark.soak
def test_figures_add_up_over_processes_and_the_outbox_outlives_a_killed_one(rabbit, proxy, processes, tmp_path):
    (folder := tmp_path / "metrics").mkdir()
    env, port = {"PROMETHEUS_MULTIPROC_DIR": str(folder)}, servers.free_port()
    server = processes.python("-m", "gunicorn", "testproject.wsgi", "-w2", "-b", f"127.0.0.1:{port}", env=env)
    server.wait_for_output("Booting worker")
    for _ in range(4):
        fetch(port, "/write/")
    script = "flu.publish('fits', {}); flu.publish('too much', {'text': 'x' * 2000})"
    processes.script(script, env=env, flu={"MAX_EVENT_BYTES": 1000}).finish()
    wait_until(lambda: scrape(port)["flu_events_published_total",] == 5)
    seen = scrape(port)
    assert (seen["flu_events_abandoned_total", "oversized"], seen["flu_failed_events", "abandoned"]) == (1, 1)
    assert seen["flu_confirm_duration_seconds_count",] > 0

    proxy.refuse()
    waiting = processes.script("flu.publish('a', {}); flu.publish('b', {}); flu.flush(100)", env=env)
    wait_until(lambda: scrape(port)["flu_outbox_events", "default"] == 2)
    waiting.kill()
    waiting.wait()
    assert scrape(port)["flu_outbox_events", "default"] == 2


@pytest.mark.soak
def test_worker_serves_handler_latency_lag_and_every_metric_of_the_example_alerts(each_broker, configure, processes):
    queue, port = each_broker.name("work"), servers.free_port()
    configure(DELIVERY="outbox", QUEUES={queue: {"max_attempts": 1}})
    processes.script(f"""
        from django.core.management import call_command
        flu.subscribe({queue!r}, id="divide")(lambda event: 1 / event.data["by"])
        call_command("flu", "consume", "--metrics", "{port}")
    """).wait_for_output("Serving queue")
    for by in (1, 0):
        flu.publish("divide", {"by": by})
    results.record("source", "app.Book", queue, dict.fromkeys(results.COUNTS, 0))
    processes.manage("flu", "relay", "--once").finish()
    wait_until(
        lambda: {("flu_events_parked_total", queue, "failed"), ("flu_queue_lag_events", queue)} < set(scrape(port))
    )
    seen = scrape(port)
    assert [seen["flu_handler_duration_seconds_count", "divide", end, queue] for end in ("ok", "error")] == [1, 1]
    assert set(re.findall(r"flu_\w+", (ROOT / "docs/reference/alerts.yml").read_text())) <= {name for name, *_ in seen}


def test_example_alerts_are_valid():
    promtool = shutil.which("promtool") or servers.unavailable("promtool is not installed")
    done = subprocess.run(
        [promtool, "check", "rules", ROOT / "docs/reference/alerts.yml"], capture_output=True, text=True
    )
    assert "SUCCESS: 8 rules" in done.stdout, done.stderr


def test_client_that_is_too_old_does_not_stop_the_project(database, processes):
    """Another package may have installed it, and then our floor does not apply."""
    code = "import prometheus_client.exposition as old; del old.choose_encoder; import django; django.setup()"
    assert "flu-django[prometheus]" in processes.python("-c", code).finish()
