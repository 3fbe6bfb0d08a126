"""The time from a commit in one process to the start of its handler in another."""

from benchmarks import harness
from benchmarks.contenders.jobs.running import LABELS, Project, project

# Longer than an idle handler thread keeps its connection.
PAUSE_SECONDS = 3


def measure(quick: bool) -> dict[str, str]:
    count, rows = 20 if quick else 80, []
    for name, label in LABELS.items():
        with project(name) as each:
            rows.append([label, "The writer sends", *_of_new_worker(each, count)])
            with each.lease_held_elsewhere():
                rows.append([label, "A third process sends", *_of_new_worker(each, count)])
            if not quick:
                after_pauses = _of_new_worker(each, count // 5, PAUSE_SECONDS)
                rows.append([label, f"After {PAUSE_SECONDS} idle seconds", *after_pauses])
    return {"latency": harness.table(["The queue is on", "Case", "Median, ms", "95th percentile, ms"], rows)}


def _of_new_worker(each: Project, count: int, pause: int = 0) -> list[str]:
    with each.worker():
        return each.latency(count, pause)
