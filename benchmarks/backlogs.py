"""A worker's time and memory on the database broker, with ten times as many events waiting."""

from benchmarks import harness
from benchmarks.contenders.jobs.running import BATCH, project
from benchmarks.memory import memory_mb


def drain(count: int, singly: int) -> list[str]:
    """One worker takes the first events singly, and then another takes all the rest in batches."""
    with project("flu") as each:
        each.ask("fill_directly", count)
        with each.worker() as worker:
            each.wait_until_handled(singly)
            memory = memory_mb(worker.pid, peak=True)
        first = each.handled() + 1
        with each.worker(BATCH) as worker:
            each.wait_until_handled(count)
            batch_memory = memory_mb(worker.pid, peak=True)
        rate, batch_rate = each.rate(singly // 10, singly), each.rate(first, count)
        each.expect(count)
    figures = [rate, memory, batch_rate, batch_memory]
    return [f"{count:,}", *(f"{figure:,.0f}" for figure in figures), f"{(count - first) / batch_rate:,.1f}"]


def measure(quick: bool) -> dict[str, str]:
    sizes, singly = ([3000, 30_000], 500) if quick else ([100_000, 1_000_000], 2000)
    header = ["Waiting", "Singly, a second", "Peak MB", f"`batch={BATCH}`, a second", "Peak MB", "Seconds to drain"]
    return {"backlogs": harness.table(header, [drain(count, singly) for count in sizes])}
