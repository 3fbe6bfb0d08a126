"""The time from a commit in one process to the start of its handler in another."""

from benchmarks import harness
from benchmarks.contenders.jobs.running import LABELS, project

# Longer than an idle handler thread keeps its connection.
PAUSE_SECONDS = 3


def measure(quick: bool) -> dict[str, str]:
    count, rows = 20 if quick else 80, []
    for name, label in LABELS.items():
        with project(name) as each:
            rows.append([label, "The writer sends", *each.latency(count)])
            with each.lease_held_elsewhere():
                rows.append([label, "A third process sends", *each.latency(count)])
            if not quick:
                rows.append([label, f"After {PAUSE_SECONDS} idle seconds", *each.latency(count // 5, PAUSE_SECONDS)])
    return {"latency": harness.table(["The queue is on", "Case", "Median, ms", "95th percentile, ms"], rows)}
