"""Compares the replica's tables with the source's, by SQL on each. It uses nothing of the product."""

from collections import Counter, defaultdict
from collections.abc import Callable, Collection
from typing import Any, NamedTuple

from benchmarks.soak.verdict import ReplicaTally
from tests.support.private_database import PrivateDatabase

Row = tuple[Any, ...]


class _Table(NamedTuple):
    rows: dict[int, Row]
    # Each is a row's key and a tag's.
    links: set[tuple[int, int]]


def compare_counters(source: PrivateDatabase, replica: PrivateDatabase, delivery: str) -> ReplicaTally:
    """Direct delivery does not order the writers that share a counter, so there its copy may hold earlier values."""
    original = _read(source, "app", "counter", "version, stamp, mark")
    copy = _read(replica, "replica", "counter", "revision, stamp, mark")
    stamps: dict[int, dict[int, str]] = defaultdict(lambda: {0: ""})
    for pk, version, stamp in source.rows(
        "SELECT counter, value, stamp FROM app_entry WHERE kind = 'committed' AND tag IS NULL"
    ):
        stamps[pk][version] = stamp

    def was_once_true(pk: int) -> bool:
        if pk not in original.rows or pk not in copy.rows:
            return False
        version, stamp, mark = copy.rows[pk]
        return stamps[pk].get(version) == stamp and mark in stamps[pk].values()

    return _compare(original, copy, lambda pk: delivery == "direct" and was_once_true(pk))


def compare_memos(
    source: PrivateDatabase,
    replica: PrivateDatabase,
    delivery: str,
    killed: Collection[str],
    displaced: Collection[int],
) -> ReplicaTally:
    """A memo has one writer, so even direct delivery must keep its copy equal, unless that writer was killed.

    `displaced` are the other exception: the memos with an event that was abandoned, or refused at first.
    """
    original = _read(source, "app", "memo", "writer, title, text")
    copy = _read(replica, "replica", "memo", "writer, title, text")
    assert original.rows and original.links, "the run was too short to leave memos with links"
    excused = {pk for pk, (writer, *_) in (copy.rows | original.rows).items() if writer in killed}.union(displaced)
    return _compare(original, copy, lambda pk: delivery == "direct" and pk in excused)


def _read(database: PrivateDatabase, app: str, model: str, columns: str) -> _Table:
    rows = database.rows(f"SELECT id, {columns} FROM {app}_{model}")
    links = database.rows(f"SELECT {model}_id, tag_id FROM {app}_{model}_tags")
    return _Table({row[0]: row[1:] for row in rows}, set(links))


def _compare(original: _Table, copy: _Table, is_excused: Callable[[int], bool]) -> ReplicaTally:
    keys = {
        "missing": original.rows.keys() - copy.rows.keys(),
        "left_over": copy.rows.keys() - original.rows.keys(),
        "different": [pk for pk, row in original.rows.items() if copy.rows.get(pk, row) != row],
        "wrong_links": [pk for pk, _ in original.links ^ copy.links],
    }
    counts = Counter("excused" if is_excused(pk) else kind for kind, pks in keys.items() for pk in pks)
    return ReplicaTally(len(original.rows), len(original.links), **counts)
