"""One worker drains a backlog with a handler that inserts a row, beside two task queues that need no broker either."""

import contextlib
import statistics
from collections import defaultdict
from functools import partial

from benchmarks import harness
from benchmarks.contenders.jobs.running import BATCH, LABELS, Project, project

TASK_QUEUES = ["procrastinate", "django-tasks-db"]


def compare(names: list[str], count: int, rounds: int) -> dict[str, str]:
    """Batches get ten times `count`. Ratios are to the faster task queue, or without those to the first contender."""
    sending: dict[str, list[float]] = defaultdict(list)

    def run(each: Project, batch: int) -> float:
        size = 10 * count if batch else count
        seconds = each.ask("fill", size)
        if batch:
            sending[each.name].append(size / seconds)
        if not each.on_mariadb:
            each.query("ANALYZE")  # As autovacuum would have, so that no contender suffers from a plan for no rows.
        return each.drain(size, batch)

    with contextlib.ExitStack() as stack:
        runs = {}
        for name in names:
            each = stack.enter_context(project(name))
            if name in TASK_QUEUES:
                runs[name] = partial(run, each, 0)
            else:
                runs[f"flu_django on {LABELS[name]}"] = partial(run, each, 0)
                runs[f"flu_django on {LABELS[name]}, `batch={BATCH}`"] = partial(run, each, BATCH)
        # Each run starts new processes, so a round of warming up would warm nothing.
        rates = harness.paired(runs, rounds, warm_up=False)
    peers = [name for name in rates if name in TASK_QUEUES]
    base = max(peers, key=lambda name: statistics.median(rates[name]), default=next(iter(rates)))
    rows = [
        [name, harness.summary(rate, 0), harness.summary(harness.ratios(rate, rates[base]))]
        for name, rate in rates.items()
    ]
    senders = [[LABELS[name], harness.summary(rate, 0)] for name, rate in sending.items()]
    return {
        "jobs": harness.table(["Worker", "Jobs a second", f"Ratio to {base}"], rows),
        "filling": harness.table(["The queue is on", "Events a second from the outbox to the queue"], senders),
    }


def measure(quick: bool) -> dict[str, str]:
    return compare([*LABELS], 300, 2) if quick else compare([*LABELS, *TASK_QUEUES], 1000, 3)
