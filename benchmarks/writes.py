"""What publishing adds to a write: time over the same writes untracked, with the wait for confirms."""

import http.client
import statistics
import time
from contextlib import ExitStack
from functools import partial

from benchmarks import chart, harness
from benchmarks.contenders.running import PEERS, Contender, contenders
from tests.support.servers import free_port

LABELS = {
    "flu direct": "**flu_django by default**",
    "on_commit": "`on_commit` and kombu, no confirms",
    "on_commit confirmed": "`on_commit` and kombu, confirms",
    "django-cqrs": "django-cqrs (no confirms)",
    "flu outbox": "**flu_django, storing alone**",
    "django-jaiminho": "django-jaiminho (outbox)",
    "django-celery-outbox": "django-celery-outbox",
    "flu idle": "flu_django, a model that is not tracked",
}
JOBS = {"commits": "Single-row commits", "transactions": "200 creates in a transaction", "updates": "Updates"}
WRITES, REQUESTS = 400, 60


def load(contender: Contender) -> float:
    seconds = contender.ask("loads", WRITES)
    contender.expect(0)
    return seconds


def get(port: int) -> float:
    """Until the client has the whole response."""
    client = http.client.HTTPConnection("127.0.0.1", port)
    started = time.perf_counter()
    client.request("GET", "/")
    response = client.getresponse()
    # Without a Content-Length the body is chunked, and its last chunk comes before the server closes the response.
    assert response.status == 200 and response.read().isdigit()
    seconds = time.perf_counter() - started
    client.close()
    return seconds


def requests(contender: Contender, port: int) -> float:
    """The median on a server that is not saturated."""
    latencies = [(get(port), time.sleep(0.005))[0] for _ in range(REQUESTS)]
    contender.expect(REQUESTS)
    return statistics.median(latencies)


def requests_back_to_back(contender: Contender, port: int) -> float:
    seconds = sum(get(port) for _ in range(REQUESTS))
    contender.expect(REQUESTS)
    return seconds


def serve(contender: Contender, stack: ExitStack) -> int:
    port = free_port()
    stack.enter_context(contender.started("gunicorn", "django.core.wsgi:get_wsgi_application()", f"-b127.0.0.1:{port}"))
    harness.wait_for(lambda: get(port), tolerated=ConnectionError)
    contender.expect(1)
    return port


def measure(quick: bool) -> dict[str, str]:
    rounds = 5 if quick else 13
    names = [name for name in ("untracked", *LABELS) if not (quick and name in PEERS)]
    with contenders(*names) as running, ExitStack() as stack:
        times = {
            title: harness.paired({name: partial(running[name].write, workload, WRITES) for name in names}, rounds)
            for workload, title in JOBS.items()
        }
        loads = harness.paired({name: partial(load, running[name]) for name in names[:2]}, 2 * rounds)
        ports = {name: serve(each, stack) for name, each in running.items()}
        for title, client in (("A request", requests), ("Requests back to back", requests_back_to_back)):
            clients = {name: partial(client, each, ports[name]) for name, each in running.items()}
            times[title] = harness.paired(clients, rounds // 2 + 1)
    ratios = {
        title: {name: harness.ratios(seconds[name], seconds["untracked"]) for name in names[1:]}
        for title, seconds in times.items()
    }
    if not quick:
        medians = {
            title: {LABELS[name]: statistics.median(ratios[title][name]) for name in names[1:-1]}
            for title in JOBS.values()
        }
        (harness.ROOT / "docs/images/cost.svg").write_text(chart.bars(medians))
    each = dict.fromkeys(JOBS.values(), WRITES) | {"A request": 1, "Requests back to back": REQUESTS}
    baseline = [f"{1e6 * statistics.median(times[title]['untracked']) / each[title]:,.0f} µs each" for title in times]
    rows = [[LABELS[name], *(harness.summary(ratios[title][name]) for title in times)] for name in names[1:]]
    loading = harness.summary(harness.ratios(loads["flu direct"], loads["untracked"]))
    table = harness.table(["", *times], [["Untracked", *baseline], *rows])
    picture = "![Time over untracked writes, for each contender](../images/cost.svg)"
    return {"writes": f"{picture}\n\n{table}\n\nLoading rows of a tracked model: {loading}."}
