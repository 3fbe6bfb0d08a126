"""Replicas: applying events beside django-cqrs, and `flu verify` beside an export and django-cqrs's diff commands."""

import contextlib
import itertools
import json
import time
from collections.abc import Iterator
from functools import partial
from typing import NamedTuple

from benchmarks import harness
from benchmarks.contenders.catalogue import diffs, tables
from benchmarks.contenders.catalogue.running import Finished, Pair, pair
from benchmarks.contenders.catalogue.tables import BOOKKEEPING, PRODUCTS
from benchmarks.contenders.catalogue.traffic import Traffic

MODEL = "catalogue.Product"
# Each workload, and what is true of a row once the replica has its event.
APPLIED = {"creates": "true", "updates": "stock >= 1000"}


class Step(NamedTuple):
    command: Finished
    seconds: float
    bytes: int
    consumer_mb: float


class Copy(NamedTuple):
    rows: int
    export: Step
    verify: Step
    bookkeeping: float
    row_bytes: float
    # The seconds to find a wrong value, and to find and repair it.
    mending: tuple[float, float] | None


def apply_rate(both: Pair, workload: str, first: int, count: int) -> float:
    """Events a second, from the first tenth that the replica has committed to the last."""
    both.source.run(workload, first, first + count - 1)
    harness.wait_for(lambda: both.waiting() >= count, 120, step=0.05)
    query = f"SELECT count(*) FROM {PRODUCTS} WHERE id >= {first} AND {APPLIED[workload]}"
    applied = partial(tables.value, both.replica.database, query)
    with both.consumer():
        harness.wait_for(lambda: applied() >= count // 10, 120)
        started, early = time.perf_counter(), applied()
        harness.wait_for(lambda: applied() == count, 120, step=0.03)
        rate = (count - early) / (time.perf_counter() - started)
    tables.require_equal(*both.databases)
    return rate


def apply_round(both: Pair, firsts: Iterator[int], count: int) -> dict[str, float]:
    first = next(firsts)
    return {workload: apply_rate(both, workload, first, count) for workload in APPLIED}


def applying(counts: dict[str, int], rounds: int) -> str:
    with contextlib.ExitStack() as stack:
        pairs = {name: stack.enter_context(pair(name)) for name in counts}
        stack.enter_context(pairs["flu"].relay())
        jobs = {name: partial(apply_round, pairs[name], itertools.count(1, n), n) for name, n in counts.items()}
        results = harness.paired(jobs, rounds)
        (replica := pairs["flu"].replica.database).execute(f"VACUUM FULL {BOOKKEEPING}")
        bookkeeping = tables.bytes_per_row(replica, BOOKKEEPING)
    rows = []
    for workload in APPLIED:
        ours, *peers = ([each[workload] for each in results[name]] for name in counts)
        cells = [[harness.summary(peer, 0), harness.summary(harness.ratios(ours, peer), 1)] for peer in peers]
        rows.append([workload.capitalize(), harness.summary(ours, 0), *(cells[0] if cells else ["", ""])])
    table = harness.table(["Events a second", "**flu_django**", "django-cqrs", "Our rate over it"], rows)
    return f"{table}\n\nBookkeeping after a create and an update of each row, compacted: {bookkeeping:.0f} bytes a row."


def export(both: Pair, traffic: Traffic, rows: int) -> Step:
    newest = partial(tables.value, both.replica.database, f"SELECT max(id) FROM {PRODUCTS}")
    with both.consumer() as peak_mb:
        before = traffic.bytes
        command = both.source.run("manage", "flu", "export", MODEL, "--queue", both.queue)
        harness.wait_for(lambda: newest() == rows, step=0.05)
        step = Step(command, time.monotonic() - command.started, traffic.bytes - before, peak_mb())
    tables.require_equal(*both.databases)
    return step


def run_verify(both: Pair, *options: str, status: int = 0) -> tuple[Finished, dict]:
    command = both.source.run(
        "manage", "flu", "verify", MODEL, "--queue", both.queue, "--json", *options, status=status
    )
    (report,) = json.loads(command.output)["models"]
    return command, report


def verify(both: Pair, traffic: Traffic, rows: int) -> Step:
    with both.consumer() as peak_mb:
        before = traffic.bytes
        command, report = run_verify(both)
        step = Step(command, command.seconds, traffic.bytes - before, peak_mb())
    if report["rows"] != rows or any(report[key] for key in ("differences", "changing", "not_sent", "not_compared")):
        raise AssertionError(f"not {rows} equal rows, compared in full: {report}")
    if step.bytes < report["bytes"]:
        raise AssertionError(f"the proxy saw {step.bytes} bytes, but the bodies alone had {report['bytes']}")
    return step


def mend(both: Pair, key: int) -> tuple[float, float]:
    tables.spoil(both.replica.database, key)
    seconds = []
    with both.consumer():
        for options, repaired in (([], False), (["--repair"], True)):
            command, report = run_verify(both, *options, status=0 if repaired else 1)
            if report["differences"] != [{"key": key, "kind": "different", "fields": ["price"], "repaired": repaired}]:
                raise AssertionError(f"not just the price of row {key}: {report}")
            seconds.append(command.seconds)
    tables.require_equal(*both.databases)
    return tuple(seconds)


def copy(rows: int, *, damage: bool) -> Copy:
    with contextlib.closing(Traffic()) as traffic, pair("flu", traffic.url) as both, both.relay():
        tables.fill(both.source.database, rows)
        tables.settle(*both.databases)
        exported = export(both, traffic, rows)
        tables.settle(*both.databases)
        sizes = [tables.bytes_per_row(both.replica.database, table) for table in (BOOKKEEPING, PRODUCTS)]
        return Copy(rows, exported, verify(both, traffic, rows), *sizes, mend(both, rows * 5 // 8) if damage else None)


def comparing(large: Copy, *, with_peer: bool) -> str:
    ours, exported = large.verify, large.export

    def row(title: str, seconds: float, size: int, notices: str = "") -> list[str]:
        return [
            title,
            f"{seconds:.1f}",
            f"{seconds / ours.seconds:.1f}",
            f"{size:,}",
            f"{ours.bytes / size:.3%}",
            notices,
        ]

    rows = [
        ["**`flu verify`**", f"{ours.seconds:.1f}", "", f"{ours.bytes:,}", "", "Yes, with its field"],
        [*row("`flu export`, until the command ends", exported.command.seconds, exported.bytes)[:3], "", "", ""],
        row("`flu export`, until the replica has applied it", exported.seconds, exported.bytes),
    ]
    if with_peer:
        diff, notices = diffs.compare(large.rows)
        rows.append(row("django-cqrs's diff commands", diff.seconds, diff.bytes, "Yes" if notices else "No"))
    header = [f"{large.rows:,} rows", "Seconds", "Over ours", "Bytes", "Ours, as a share", "Names a wrong value's row"]
    finding, repairing = large.mending
    return (
        f"{harness.table(header, rows)}\n\nWith one wrong value, `flu verify` named its row and field in "
        f"{finding:.1f} s. With `--repair`, it found and mended it in {repairing:.1f} s."
    )


def growth(small: Copy, large: Copy) -> str:
    measures = {
        "Export, until it is applied: seconds": lambda each: each.export.seconds,
        "Peak memory of the export command, MB": lambda each: each.export.command.memory_mb,
        "Peak memory of the consumer that applies it, MB": lambda each: each.export.consumer_mb,
        "`flu verify`: seconds": lambda each: each.verify.seconds,
        "Peak memory of that command, MB": lambda each: each.verify.command.memory_mb,
        "Peak memory of the consumer that answers it, MB": lambda each: each.verify.consumer_mb,
        "Bookkeeping, bytes a row": lambda each: each.bookkeeping,
        "The replica's own table, bytes a row": lambda each: each.row_bytes,
    }
    rows = [
        [title, f"{read(small):.1f}", f"{read(large):.1f}", f"{read(large) / read(small):.1f}"]
        for title, read in measures.items()
    ]
    return harness.table(["", f"{small.rows:,} rows", f"{large.rows:,} rows", "Ratio"], rows)


def measure(quick: bool) -> dict[str, str]:
    rates = applying({"flu": 4000}, 2) if quick else applying({"flu": 15_000, "django-cqrs": 1000}, 3)
    rows = 10_000 if quick else 1_000_000
    small, large = copy(rows // 10, damage=False), copy(rows, damage=True)
    return {
        "replicas-applying": rates,
        "replicas-verifying": comparing(large, with_peer=not quick),
        "replicas-growth": growth(small, large),
    }
