"""The database broker while an old transaction keeps the database from clearing the queue's deleted rows away."""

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
    dead, backlog, spaced = (30_000, 300, 10) if quick else (1_000_000, 1000, 40)

    def run(each: Project) -> tuple[float, list[str]]:
        each.ask("fill_directly", backlog)
        return each.drain(backlog), each.latency(spaced)

    rows = []
    for name, opening in _OPENINGS.items():
        with project(name) as each, each.connect() as old:
            usual, latency = run(each)
            rows.append([LABELS[name], "0", f"{usual:,.0f}", "1.00", *latency])
            old.cursor().execute(opening)
            old.cursor().execute("SELECT 1")  # PostgreSQL takes its snapshot only now.
            leave_dead_rows(each, dead)
            rate, latency = run(each)
            rows.append([LABELS[name], f"{dead:,}", f"{rate:,.0f}", f"{rate / usual:.2f}", *latency])
    header = ["Database", "Dead rows", "Events a second", "Ratio", "Median, ms", "95th percentile, ms"]
    return {"dead_rows": harness.table(header, rows)}
