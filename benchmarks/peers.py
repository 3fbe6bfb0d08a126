"""The relays' rates, and the same faults for every contender, through a proxy on loopback."""

import contextlib
import json
import statistics
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial

from benchmarks import harness, writes
from benchmarks.contenders.running import PEERS, RELAYS, Contender, contenders
from benchmarks.servers import BROKER_URL
from tests.support.proxy import Proxy

LABELS = writes.LABELS | {"flu outbox": "**flu_django with a relay**"}
FAULTS = ("refuse", "hang")
OUTAGE_SECONDS, SAVES = 10, 50
# Long enough for django-celery-outbox, which by default rests 30 s after an outage and 120 s after a failed send.
RECOVERY_SECONDS = 180


def row_of(body: bytes | str) -> tuple[int, int]:
    """The id and the stock that a message tells of, in any contender's format."""
    message = json.loads(body)
    if isinstance(message, list):
        message = message[0][0]
    elif "meta" in message and "data" in message:
        return message["data"]["entityId"], message["data"]["changes"]["stock"][1]
    message = message.get("instance_data", message)
    return message["id"], message["stock"]


def relay_rate(contender: Contender) -> float:
    count = 10_000 if contender.name == "flu outbox" else 1000
    contender.ask("backlog", count)
    with contender.relay():
        rate = contender.sink.rate(count)
        time.sleep(1)  # For it to delete the last rows.
    contender.sink.expect(count)
    return rate


def two_relays(contender: Contender) -> str:
    count, newest, late = 1000, {}, 0
    with contender.relay(), contender.relay():
        time.sleep(5)  # Both have started.
        contender.ask("backlog", count)
        harness.wait_for(lambda: contender.sink.count() >= count)
        time.sleep(1)
    for row, stock in dict.fromkeys(map(row_of, contender.sink.take())):
        late += stock < newest.get(row, 0)
        newest[row] = max(stock, newest.get(row, 0))
    return f"{late / count:.0%} out of order"


def outage(name: str, fault: str) -> str:
    proxy = Proxy(BROKER_URL)
    with contextlib.closing(proxy), contenders(name, broker_url=proxy.url) as running, contextlib.ExitStack() as stack:
        contender, arrived = running[name], set()
        if contender.has_outbox:
            stack.enter_context(contender.relay())
        contender.ask("commits", 1)
        contender.sink.expect(1)
        getattr(proxy, fault)()
        # A link that hung is then cut, as a firewall or a restart would; what was written to it is gone.
        threading.Timer(OUTAGE_SECONDS, lambda: (proxy.cut(), time.sleep(0.1), proxy.heal())).start()
        healed_at = time.monotonic() + OUTAGE_SECONDS
        seen = contender.ask("requests", SAVES)
        time.sleep(max(0, healed_at - time.monotonic()))

        def all_arrived() -> bool:
            arrived.update(map(row_of, contender.sink.take()))
            return len(arrived) == SAVES

        with contextlib.suppress(TimeoutError):
            harness.wait_for(all_arrived, RECOVERY_SECONDS if contender.has_outbox else 5, step=0.2)
    return f"{SAVES - len(arrived)} lost, {seen['errors']} raised, longest {seen['longest']:.1f} s"


def measure(quick: bool) -> dict[str, str]:
    names = [name for name in LABELS if name != "flu idle" and not (quick and name in PEERS)]
    with contenders(*(name for name in names if name in RELAYS)) as running:
        for contender in running.values():
            contender.write("commits", 10)
        rates = harness.paired({name: partial(relay_rate, each) for name, each in running.items()}, 3)
        orders = {name: two_relays(each) for name, each in running.items()}
    ours = rates["flu outbox"]
    speeds = [
        [LABELS[name], f"{statistics.median(rate):,.0f}", harness.summary(harness.ratios(ours, rate), 1)]
        for name, rate in rates.items()
    ]
    with ThreadPoolExecutor(4) as pool:  # They mostly wait, and the slowest to recover go first.
        trials = {(name, fault): pool.submit(outage, name, fault) for name in names[::-1] for fault in FAULTS}
    faults = [
        [LABELS[name], *(trials[name, fault].result() for fault in FAULTS), orders.get(name, "")] for name in names
    ]
    return {
        "relays": harness.table(["Relay", "Events a second", "Our rate over it"], speeds),
        "faults": harness.table(["", "Broker refuses connections", "Link hangs", "Two relays"], faults),
    }
