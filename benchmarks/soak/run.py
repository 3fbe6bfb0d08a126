"""One run on a stage: start the processes, strike, let things settle, and check."""

import dataclasses
import itertools
import random
import signal
import time
from collections.abc import Callable, Iterator, Sequence

from benchmarks.harness import wait_for
from benchmarks.soak.checker import check
from benchmarks.soak.faults import lose_exchange
from benchmarks.soak.stage import Stage
from benchmarks.soak.switch import SWITCHES
from benchmarks.soak.verdict import Verdict

Fault = Callable[[Stage, random.Random], None]

_WRITERS = 3


def soak(
    stage: Stage,
    database: str,
    delivery: str,
    events: int,
    kinds: Sequence[Fault],
    faults: int,
    seed: int = 1,
    sabotage: str = "",
    capture: str = "orm",
    longest_pause: float = 3,
    broker: str = "rabbitmq",
    switch: str = "",
) -> Verdict:
    """It starts on `broker`. A `switch` takes it from the database to RabbitMQ, after half of the faults."""
    # Changes a second. A short run must not outpace the handlers of a slow machine.
    rate = min(300, max(75, events / 20))
    chance = random.Random(seed)
    stage.reset(database, delivery, sabotage, capture, has_broker=broker == "rabbitmq")
    for priority in ("0", "1"):
        stage.start("consume", "--priority", priority)
        stage.start("replicate", "--priority", priority)
        if delivery == "outbox":
            stage.start("relay", "--priority", priority)
    for _ in range(_WRITERS):
        stage.start("write", str(rate / _WRITERS))

    count = stage.count
    wait_for(lambda: count("handled"), step=0.2)
    # The counters were made with no events. This races the writers.
    stage.finish(stage.start("export", "app.Counter", "--queue", "replica"))
    planned = list(itertools.islice(_shuffled(kinds, chance), faults))
    if switch:
        planned.insert(faults // 2, SWITCHES[switch])
    for number, fault in enumerate(planned, 1):
        progress = f"{count('committed'):,} committed, {count('handled'):,} handled"
        print(f"{number}/{len(planned)} {fault.__name__}: {progress}")
        fault(stage, chance)
        time.sleep(chance.uniform(0, longest_pause))
        if number % 3 == 0:  # Faults overlap with recoveries, but must not keep the handlers from ever working.
            wait_for(lambda before=count("handled"): count("handled") > before, step=0.2)  # noqa: B008
    wait_for(lambda: count("committed") >= events, timeout=3600, step=0.5)
    for name in stage.named("write"):
        stage.end(name, signal.SIGINT)
    print(f"The writers have ended: {count('committed'):,} committed, {count('handled'):,} handled")
    stage.wait_until_done()
    print("Nothing waits any more.")
    stage.kill_all()
    databases = stage.database, stage.replica_database
    verdict = check(*databases, stage.delivered(), stage.gaps, stage.refused_ids(), stage.stalled)
    return dataclasses.replace(
        verdict,
        retries=stage.count_retries(),
        through_database=len(set(stage.delivered_by_database())),
        queued_at_switch=stage.queued_at_switch,
        unsent_at_switch=stage.unsent_at_switch,
    )


def _shuffled(kinds: Sequence[Fault], chance: random.Random) -> Iterator[Fault]:
    """Every kind comes once before any comes again."""
    # A replay reaches back more than a minute. At the start that is little, which keeps a short run short.
    yield from sorted(chance.sample(kinds, len(kinds)), key=lambda kind: kind is not lose_exchange)
    while kinds:
        yield from chance.sample(kinds, len(kinds))
