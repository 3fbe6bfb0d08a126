"""The database broker while an old transaction keeps the database from clearing the queue's deleted rows away."""

import statistics

from benchmarks import harness
from benchmarks.contenders.jobs.running import LABELS, Project, project
from benchmarks.servers import ON_MARIADB
from flu_django.models.deferred import DeferredEvent

TABLE = DeferredEvent._meta.db_table
# MariaDB's default level is repeatable read already.
_OPENINGS = {
    "flu": "BEGIN ISOLATION LEVEL REPEATABLE READ",
    "flu" + ON_MARIADB: "START TRANSACTION WITH CONSISTENT SNAPSHOT",
}


def leave_dead_rows(each: Project, count: int) -> None:
    """Copies of a real row, so that in every index they lie where the queue's handled events would."""
    each.ask("fill_directly", 1)
    quote = "`" if each.on_mariadb else '"'
    copied = [field.column for field in DeferredEvent._meta.fields if not field.unique]
    columns = ", ".join(f"{quote}{column}{quote}" for column in copied)
    numbers = f"seq_2_to_{count}" if each.on_mariadb else f"generate_series(2, {count}) seq"
    digest = "lpad(concat(seq), 32, '0')"
    each.query(f"INSERT INTO {TABLE} (digest, {columns}) SELECT {digest}, {columns} FROM {TABLE}, {numbers}")
    each.query(f"DELETE FROM {TABLE}")


def measure(quick: bool) -> dict[str, str]:
    dead, backlog, spaced, rounds = (30_000, 300, 10, 1) if quick else (1_000_000, 3000, 80, 5)

    def drain(each: Project) -> float:
        each.ask("fill_directly", backlog)
        return each.await_rate(backlog)

    def run(each: Project) -> tuple[float, float, list[str]]:
        """The rate of a worker that has just started, and then its usual rate and latency."""
        each.ask("fill_directly", backlog)
        with each.worker():
            at_first = each.await_rate(backlog)
            return at_first, statistics.median(drain(each) for _ in range(rounds)), each.latency(spaced)

    rows = []
    for name, opening in _OPENINGS.items():
        with project(name) as each, each.connect() as old:
            results = {0: run(each)}
            old.cursor().execute(opening)
            old.cursor().execute("SELECT 1")  # PostgreSQL takes its snapshot only now.
            leave_dead_rows(each, dead)
            results[dead] = run(each)
        for count, (at_first, rate, latency) in results.items():
            ratio = f"{rate / results[0][1]:.2f}"
            rows.append([LABELS[name], f"{count:,}", f"{at_first:,.0f}", f"{rate:,.0f}", ratio, *latency])
    header = ["Database", "Dead rows", "Events a second, at first", "Later", "Ratio", "Median, ms"]
    return {"dead_rows": harness.table([*header, "95th percentile, ms"], rows)}
