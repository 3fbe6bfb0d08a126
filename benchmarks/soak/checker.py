"""Compares the database with what was delivered, handled, recorded and copied. It uses nothing of the product."""

import json
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from benchmarks.soak.changes import ADDED, REMOVED, Change, changes_in
from benchmarks.soak.replica_checker import compare_counters, compare_memos
from benchmarks.soak.sequences import Cell, count_miscopied, sequence_of
from benchmarks.soak.verdict import Tally, Verdict
from tests.support.private_database import PrivateDatabase

_FIRST_VALUES = {"version": 0, "stamp": "", "mark": ""}


@dataclass
class _Evidence:
    """About counters, or about links."""

    # In commit order, each with its writer.
    committed: dict[Change, str]
    handled: list[Change]
    delivered: list[bytes]
    # The history, in the order of its times.
    recorded: list[bytes]
    abandoned: set[Change]
    # The table before and after the run.
    start: dict[Cell, Any]
    end: dict[Cell, Any]


def check(
    database: PrivateDatabase,
    replica: PrivateDatabase,
    delivered: list[bytes],
    delivery: str,
    killed: Collection[str],
    refused_ids: Collection[str],
    stalled: int,
) -> Verdict:
    counters = _gather(database, delivered, *_read_counters(database), of_links=False)
    links = _gather(database, delivered, *_read_links(database), of_links=True)
    _require_true_record(counters, links)
    parked = sum(len(each.rows("SELECT id FROM flu_django_parkedevent")) for each in (database, replica))
    of_counters, of_links = (_tally(evidence, delivery, killed, refused_ids) for evidence in (counters, links))
    copied_memos = compare_memos(
        database, replica, delivery, killed, _displaced_memos(database, delivered, refused_ids)
    )
    copied_counters = compare_counters(database, replica, delivery)
    return Verdict(of_counters, of_links, copied_counters, copied_memos, parked, stalled, len(set(delivered)))


def _displaced_memos(database: PrivateDatabase, delivered: list[bytes], refused_ids: Collection[str]) -> set[int]:
    refused = [event for event in map(json.loads, delivered) if event["meta"]["id"] in refused_ids]
    events = [*refused, *map(json.loads, _abandoned_bodies(database))]
    return {event["data"]["entityId"] for event in events if _is_of_memo(event)}


def _abandoned_bodies(database: PrivateDatabase) -> list[bytes]:
    return [body for (body,) in database.rows("SELECT body FROM flu_django_abandonedevent")]


def _is_of_memo(event: dict[str, Any]) -> bool:
    return event["meta"]["name"].endswith(" memo")


def _read_counters(database: PrivateDatabase) -> tuple[dict[Cell, Any], dict[Cell, Any]]:
    rows = database.rows(f"SELECT id, {', '.join(_FIRST_VALUES)} FROM app_counter")
    end = {(pk, field): value for pk, *values in rows for field, value in zip(_FIRST_VALUES, values, strict=True)}
    return {(pk, field): _FIRST_VALUES[field] for pk, field in end}, end


def _read_links(database: PrivateDatabase) -> tuple[dict[Cell, Any], dict[Cell, Any]]:
    start = dict.fromkeys(database.rows("SELECT app_counter.id, app_tag.id FROM app_counter, app_tag"), False)
    return start, start | dict.fromkeys(database.rows("SELECT counter_id, tag_id FROM app_counter_tags"), True)


def _gather(
    database: PrivateDatabase, delivered: list[bytes], start: dict[Cell, Any], end: dict[Cell, Any], *, of_links: bool
) -> _Evidence:
    def entries(kind: str) -> list[tuple[Change, str]]:
        rows = database.rows(
            f"SELECT counter, tag, value, stamp, process FROM app_entry WHERE kind = '{kind}' ORDER BY id"
        )
        return [(Change(*change), process) for *change, process in rows if (change[1] is not None) == of_links]

    def relevant(bodies: Iterable[bytes]) -> list[bytes]:
        events = ((body, json.loads(body)) for body in bodies)
        return [body for body, event in events if not _is_of_memo(event) and ("relations" in event["data"]) == of_links]

    abandoned = relevant(_abandoned_bodies(database))
    history = database.rows("SELECT body FROM flu_django_recordedevent ORDER BY occurred_at, sequence, id")
    return _Evidence(
        committed=dict(entries("committed")),
        handled=[change for change, _ in entries("handled")],
        delivered=relevant(delivered),
        recorded=relevant(body for (body,) in history),
        abandoned={change for body in abandoned for change in changes_in(json.loads(body)["data"])},
        start=start,
        end=end,
    )


def _require_true_record(counters: _Evidence, links: _Evidence) -> None:
    """The writers' record, taken step by step, must lead to the tables. Otherwise the soak itself is at fault."""
    assert counters.committed and links.committed, "the run was too short to change both counters and links"
    values: Counter[tuple[int, int | None]] = Counter()
    for change in (*counters.committed, *links.committed):
        before = values[change.subject]
        expected = before + 1 if change.tag is None else (REMOVED if before == ADDED else ADDED)
        assert change.value == expected, f"the writers' own record has {change} after {before}"
        values[change.subject] = change.value
    versions = {(pk, None): value for (pk, field), value in counters.end.items() if field == "version"}
    present = {link: ADDED for link, is_there in links.end.items() if is_there}
    assert values == Counter(versions | present), "the writers' own record does not match their tables"


def _tally(evidence: _Evidence, delivery: str, killed: Collection[str], refused_ids: Collection[str]) -> Tally:
    writers, abandoned = evidence.committed, evidence.abandoned
    events = {body: json.loads(body) for body in evidence.delivered}
    copies = [(change, body) for body in evidence.delivered for change in changes_in(events[body]["data"])]
    arrived, handled = Counter(change for change, _ in copies), Counter(evidence.handled)
    recorded = [change for body in evidence.recorded for change in changes_in(json.loads(body)["data"])]
    missing = writers.keys() - (arrived.keys() & handled.keys()) - abandoned
    unrecorded = arrived.keys() - set(recorded) - abandoned
    excused = {change for change, writer in writers.items() if delivery == "direct" and writer in killed}
    # No order is promised for these: later events were on their way when the broker refused them.
    refused = {change for change, body in copies if events[body]["meta"]["id"] in refused_ids} - abandoned
    unordered = refused | abandoned
    places = {change: place for place, change in enumerate(writers) if change not in unordered}

    def lane_of(change: Change) -> object:
        return change.subject, writers[change] if delivery == "direct" else None

    def count_late(changes: Iterable[Change], how: str) -> int:
        if late := list(_late(changes, places, lane_of)):  # A count alone gives nothing to look for in the logs.
            print(f"The first that was {how} out of order: {late[0]}")
        return len(late)

    misnumbered = miscopied = None
    if delivery == "outbox":
        sequences = {change: sequence_of(events[body]) for change, body in copies}
        misnumbered = len(list(_late(writers, sequences, lambda change: change.subject)))
        miscopied = count_miscopied(events.values(), evidence.start, evidence.end)
    return Tally(
        committed=len(writers),
        lost=len(missing - excused),
        phantom=len((arrived.keys() | handled.keys()) - writers.keys()),
        reordered=count_late(arrived, "delivered") + count_late(handled, "handled") + count_late(recorded, "dated"),
        altered=len(set(copies)) - len(arrived),
        twice_handled=handled.total() - len(handled),
        unrecorded=len(unrecorded - excused),
        misrecorded=len(evidence.recorded) - len(events.keys() & evidence.recorded),
        misnumbered=misnumbered,
        miscopied=miscopied,
        repeated=arrived.total() - len(arrived),
        refused_at_first=len(refused),
        abandoned=len(abandoned),
        lost_with_killed_writers=len(missing & excused),
        unrecorded_by_killed_writers=len(unrecorded & excused),
    )


def _late(
    changes: Iterable[Change], numbers: Mapping[Change, int], lane_of: Callable[[Change], object]
) -> Iterator[Change]:
    """Those that have a number, which is not above the numbers of all earlier changes of their lane."""
    highest: dict[object, int] = {}
    for change in filter(numbers.__contains__, changes):
        if (lane := lane_of(change)) in highest and numbers[change] <= highest[lane]:
            yield change
        else:
            highest[lane] = numbers[change]
