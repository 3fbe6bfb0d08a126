"""Compares the database with what was delivered and handled. It uses nothing of the product."""

import json
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable
from dataclasses import dataclass

import psycopg

Change = tuple[int, int, str]


@dataclass
class Verdict:
    committed: int
    # Committed, and neither delivered and handled nor abandoned.
    lost: int
    # Delivered or handled, and never committed.
    phantom: int
    # First delivered, or handled, after a later change of its row. Under direct delivery: of its row by its process.
    reordered: int
    # Delivered again with other bytes.
    altered: int
    twice_handled: int
    parked: int
    # These three are allowed; the last two under direct delivery alone.
    repeated: int
    abandoned: int
    lost_with_killed_writers: int

    def is_sound(self, delivery: str) -> bool:
        excused = self.abandoned or self.lost_with_killed_writers
        wrong = self.lost or self.phantom or self.reordered or self.altered or self.twice_handled or self.parked
        return not wrong and not (excused and delivery == "outbox")


def change_in(body: bytes) -> Change:
    data = json.loads(body)["data"]
    return data["entityId"], data["changes"]["version"][1], data["changes"]["stamp"][1]


def check(dsn: str, delivered: list[bytes], delivery: str, killed: Collection[str]) -> Verdict:
    with psycopg.connect(dsn) as database:
        entries = database.execute(
            "SELECT kind, counter, version, stamp, process FROM app_entry ORDER BY id"
        ).fetchall()
        abandoned = {change_in(body) for (body,) in database.execute("SELECT body FROM flu_django_abandonedevent")}
        (parked,) = database.execute("SELECT count(*) FROM flu_django_parkedevent").fetchone()
        (versions,) = database.execute("SELECT sum(version) FROM app_counter").fetchone()
    writers = {tuple(change): process for kind, *change, process in entries if kind == "committed"}
    assert len(writers) == versions, "the writers' own record does not match their table"
    handled = Counter(tuple(change) for kind, *change, _ in entries if kind == "handled")
    arrived = Counter(map(change_in, delivered))
    missing = writers.keys() - (arrived.keys() & handled.keys()) - abandoned
    excused = {change for change in missing if delivery == "direct" and writers[change] in killed}

    def count_late(changes: Iterable[Change]) -> int:
        newest, late = defaultdict(int), 0
        for change in changes:
            if change not in abandoned:
                counter, version, _ = change
                lane = counter, writers.get(change) if delivery == "direct" else None
                late += version < newest[lane]
                newest[lane] = max(version, newest[lane])
        return late

    return Verdict(
        committed=len(writers),
        lost=len(missing - excused),
        phantom=len((arrived.keys() | handled.keys()) - writers.keys()),
        reordered=count_late(arrived) + count_late(handled),
        altered=len(set(delivered)) - len(arrived),
        twice_handled=handled.total() - len(handled),
        parked=parked,
        repeated=arrived.total() - len(arrived),
        abandoned=len(abandoned),
        lost_with_killed_writers=len(excused),
    )
