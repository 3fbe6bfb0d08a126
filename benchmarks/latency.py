"""The time from a commit in one process to the start of its handler in another."""

from benchmarks import harness
from benchmarks.contenders.jobs.running import LABELS, project


def measure(quick: bool) -> dict[str, str]:
    count, rows = 20 if quick else 80, []
    for name, label in LABELS.items():
        with project(name) as each:
            rows.append([label, "The writer", *each.latency(count)])
            with each.lease_held_elsewhere():
                rows.append([label, "A third process", *each.latency(count)])
    return {"latency": harness.table(["The queue is on", "Who sends", "Median, ms", "95th percentile, ms"], rows)}
