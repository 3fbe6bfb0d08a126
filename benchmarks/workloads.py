"""What ORM capture adds to each kind of write, with sending and without, on PostgreSQL and on MariaDB."""

import statistics
from functools import partial
from typing import Any

from benchmarks import harness
from benchmarks.contenders.running import contenders
from benchmarks.contenders.timers import PARTS
from benchmarks.servers import ON_MARIADB

# By workload: its title, how many rows it writes, and in how many rounds.
JOBS = {
    "commits": ("One create", 400, 21),
    "rare_commits": ("The same, as a table's first write in a second", 200, 9),
    "transactions": ("200 creates in a transaction", 400, 21),
    "updates": ("One `save()` of a change", 400, 21),
    "bulk_creates": ("`bulk_create` of 1,000 rows", 5000, 13),
    "hot_row": ("`update()` of one hot row", 400, 21),
    "contended_row": ("The same from four processes", 1200, 5),
    "one_update": ("`update()` of 50,000 rows", 50_000, 5),
    "one_delete": ("`delete()` of 200,000 rows", 200_000, 3),
}
NAMES = {"untracked": "Untracked, µs a row", "flu outbox": "Storing alone", "flu direct": "By default, with sending"}
PROFILED = ["commits", "transactions", "hot_row"]
DATABASES = {"postgresql": "", "mariadb": ON_MARIADB}


def costs(suffix: str, quick: bool) -> str:
    rows = []
    with contenders(*(name + suffix for name in NAMES)) as running:
        for workload, (title, size, rounds) in JOBS.items():
            size, rounds = (min(size, 20_000), 3) if quick else (size, rounds)
            jobs = {name: partial(running[name + suffix].write, workload, size) for name in NAMES}
            times = harness.paired(jobs, rounds)
            untracked = times.pop("untracked")
            cells = {name: harness.summary(harness.ratios(each, untracked)) for name, each in times.items()}
            cells["untracked"] = f"{1e6 * statistics.median(untracked) / size:,.1f}"
            rows.append([title, *(cells[name] for name in NAMES)])
    return harness.table(["", *NAMES.values()], rows)


def profiles(quick: bool) -> str:
    names = {"untracked": "Untracked", "flu outbox": "Storing alone", "flu direct": "By default"}
    tables = []
    with contenders(*names) as running:
        for workload in PROFILED:
            title, size, rounds = JOBS[workload]
            jobs = {name: partial(running[name].write, f"profile {workload}", size) for name in names}
            found: Any = harness.paired(jobs, 3 if quick else rounds)
            columns = [[statistics.median(each[part] for each in found[name]) for part in PARTS] for name in names]
            rows = [
                [part, *(round(1e6 * seconds / size) for seconds in row)]
                for part, *row in zip(PARTS, *columns, strict=True)
            ]
            tables.append(harness.table([f"{title}, µs a row", *names.values()], rows))
    return "\n\n".join(tables)


def measure(quick: bool) -> dict[str, str]:
    tables = {f"workloads-{database}": costs(suffix, quick) for database, suffix in DATABASES.items()}
    return tables | {"workloads-profile": profiles(quick)}
