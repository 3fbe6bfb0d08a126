"""Compares the database with what was delivered, handled, recorded and copied. It uses nothing of the product."""

import json
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from benchmarks.soak.changes import ADDED, REMOVED, Change, Delivery, changes_in
from benchmarks.soak.replica_checker import compare_counters, compare_memos, compare_memos_with_events
from benchmarks.soak.sequences import Cell, count_miscopied, sequence_of
from benchmarks.soak.verdict import Tally, Verdict
from tests.support.private_database import PrivateDatabase

_FIRST_VALUES = {"version": 0, "stamp": "", "mark": ""}


@dataclass
class _Evidence:
    """About counters, or about links."""

    # In commit order.
    committed: list[Change]
    # Those that the broker may have dropped while it had lost the exchange.
    in_gaps: set[Change]
    handled: list[Change]
    delivered: list[Delivery]
    # The history, in the order of its times.
    recorded: list[bytes]
    abandoned: set[Change]
    # The table before and after the run.
    start: dict[Cell, Any]
    end: dict[Cell, Any]


def check(
    database: PrivateDatabase,
    replica: PrivateDatabase,
    delivered: list[Delivery],
    gaps: Collection[int],
    refused_ids: Collection[str],
    stalled: int,
) -> Verdict:
    """`gaps` has the ids of the entries that were committed around the loss of an exchange."""
    history = _read_bodies(database, "recordedevent", "occurred_at, sequence, id")
    counters = _gather(database, delivered, history, gaps, *_read_counters(database), of_links=False)
    links = _gather(database, delivered, history, gaps, *_read_links(database), of_links=True)
    _require_true_record(counters, links)
    return Verdict(
        counters=_tally(counters, refused_ids),
        links=_tally(links, refused_ids),
        copied_counters=compare_counters(database, replica),
        copied_memos=compare_memos(database, replica),
        misrecorded_memos=compare_memos_with_events(database, filter(_is_of_memo, map(json.loads, history))).wrong,
        parked=sum(len(each.rows("SELECT id FROM flu_django_parkedevent")) for each in {database, replica}),
        stalled=stalled,
        events=len({each.body for each in delivered}),
    )


def _read_bodies(database: PrivateDatabase, table: str, order: str = "id") -> list[bytes]:
    return [body for (body,) in database.rows(f"SELECT body FROM flu_django_{table} ORDER BY {order}")]


def _changes_of(bodies: Iterable[bytes]) -> list[Change]:
    return [change for body in bodies for change in changes_in(json.loads(body)["data"])]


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
    database: PrivateDatabase,
    delivered: list[Delivery],
    history: list[bytes],
    gaps: Collection[int],
    start: dict[Cell, Any],
    end: dict[Cell, Any],
    *,
    of_links: bool,
) -> _Evidence:
    def entries(kind: str) -> list[tuple[int, Change]]:
        rows = database.rows(f"SELECT id, counter, tag, value, stamp FROM app_entry WHERE kind = '{kind}' ORDER BY id")
        return [(pk, Change(*change)) for pk, *change in rows if (change[1] is not None) == of_links]

    def is_relevant(body: bytes) -> bool:
        return not _is_of_memo(event := json.loads(body)) and ("relations" in event["data"]) == of_links

    committed = entries("committed")
    return _Evidence(
        committed=[change for _, change in committed],
        in_gaps={change for pk, change in committed if pk in gaps},
        handled=[change for _, change in entries("handled")],
        delivered=[each for each in delivered if is_relevant(each.body)],
        recorded=list(filter(is_relevant, history)),
        abandoned=set(_changes_of(filter(is_relevant, _read_bodies(database, "abandonedevent")))),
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


def _tally(evidence: _Evidence, refused_ids: Collection[str]) -> Tally:
    committed, in_gaps = set(evidence.committed), evidence.in_gaps
    events = {body: json.loads(body) for body, _ in evidence.delivered}
    copies = [(change, each) for each in evidence.delivered for change in changes_in(events[each.body]["data"])]
    bodies = {(change, each.body) for change, each in copies}
    # Whether it first came by a replay. That reaches far back, and outside a gap it must not make up for a loss.
    arrived: dict[Change, bool] = {}
    for change, each in copies:
        if change in in_gaps or not each.is_replayed:
            arrived.setdefault(change, each.is_replayed)
    sent = Counter(change for change, each in copies if not each.is_replayed)
    calls = Counter(evidence.handled)
    recorded = _changes_of(evidence.recorded)
    refused = {change for change, body in bodies if events[body]["meta"]["id"] in refused_ids}
    places = {change: place for place, change in enumerate(evidence.committed) if change not in refused}
    sequences = {change: sequence_of(events[body]) for change, body in bodies}
    replayed = {change for change, is_replayed in arrived.items() if is_replayed}
    handled_late = in_gaps.intersection(_late(calls, places))  # A handler is not told whether an event is replayed.

    def count_late(how: str, changes: Collection[Change], apart: Collection[Change] = ()) -> int:
        runs = [each for each in changes if each not in apart], [each for each in changes if each in apart]
        if late := [change for run in runs for change in _late(run, places)]:
            print(f"The first that was {how} out of order: {late[0]}")  # A count gives nothing to look for in the logs.
        return len(late)

    reordered = count_late("delivered", arrived, replayed) + count_late("handled", calls, handled_late)
    return Tally(
        committed=len(committed),
        lost=len(committed - (calls.keys() & arrived.keys())),
        phantom=len({*sequences, *calls, *recorded} - committed),
        reordered=reordered + count_late("dated", recorded),
        altered=len(bodies) - len(sequences),
        twice_handled=calls.total() - len(calls),
        abandoned=len(evidence.abandoned),
        unrecorded=len(committed.difference(recorded)),
        misrecorded=len(evidence.recorded) - len(events.keys() & evidence.recorded),
        misnumbered=len(list(_late(evidence.committed, sequences))),
        miscopied=count_miscopied(events.values(), evidence.start, evidence.end),
        repeated=sent.total() - len(sent),
        refused_at_first=len(refused),
        in_gaps=len(in_gaps),
        delivered_by_replay=len(replayed),
        handled_late=len(handled_late),
    )


def _late(changes: Iterable[Change], numbers: Mapping[Change, int]) -> Iterator[Change]:
    """Those that have a number, which is not above the numbers of all earlier changes of their row or link."""
    highest: dict[object, int] = {}
    for change in filter(numbers.__contains__, changes):
        if change.subject in highest and numbers[change] <= highest[change.subject]:
            yield change
        else:
            highest[change.subject] = numbers[change]
