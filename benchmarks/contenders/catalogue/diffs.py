"""django-cqrs's two pairs of diff commands, each joined by a pipe whose bytes are counted."""

import json
import subprocess
from typing import NamedTuple

from benchmarks.contenders.catalogue import tables
from benchmarks.contenders.catalogue.running import Side, pair


class Diff(NamedTuple):
    seconds: float
    bytes: int
    keys: set[int]


def piped(sender: Side, sending: str, receiver: Side, receiving: str) -> Diff:
    with (
        sender.job("manage", sending, "--cqrs-id", "product") as (first, finish_first),
        receiver.job("manage", receiving, stdin=subprocess.PIPE) as (second, finish_second),
    ):
        size = 0
        for line in first.stdout:
            size += len(line.encode())
            print(line, end="", file=second.stdin, flush=True)
        second.stdin.close()
        sent, received = finish_first(), finish_second()
    keys = {key for line in received.output.splitlines()[1:] for key in json.loads(line)}
    return Diff(received.ended - sent.started, size + len(received.output.encode()), keys)


def compare(rows: int) -> tuple[Diff, bool]:
    """Both pairs together, and whether they name a row with a wrong value."""
    wrong, missing, left_over = rows // 2, rows // 3, rows // 4
    with pair("django-cqrs") as both:
        for database, absent in zip(both.databases, (left_over, missing), strict=True):
            tables.fill(database, rows, revisions=True)
            database.execute(f"DELETE FROM {tables.PRODUCTS} WHERE id = {absent}")
        tables.spoil(both.replica.database, wrong)
        tables.settle(*both.databases)
        changed = piped(both.source, "cqrs_diff_master", both.replica, "cqrs_diff_replica")
        deleted = piped(both.replica, "cqrs_deleted_diff_replica", both.source, "cqrs_deleted_diff_master")
    keys = changed.keys | deleted.keys
    if not keys >= {missing, left_over}:  # Otherwise their silence about the value would prove nothing.
        raise AssertionError(f"django-cqrs named the rows {keys}, not {missing} and {left_over}")
    return Diff(changed.seconds + deleted.seconds, changed.bytes + deleted.bytes, keys), wrong in keys
