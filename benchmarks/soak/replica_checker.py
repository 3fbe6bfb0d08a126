"""Compares the source's tables with their copies, by SQL on each. It uses nothing of the product."""

from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

from benchmarks.soak.verdict import ReplicaTally
from tests.support.private_database import PrivateDatabase

Row = tuple[Any, ...]

_MEMO_FIELDS = "writer", "title", "text"


class _Table(NamedTuple):
    rows: dict[int, Row]
    # Each is a row's key and a tag's.
    links: set[tuple[int, int]]


def compare_counters(source: PrivateDatabase, replica: PrivateDatabase) -> ReplicaTally:
    original = _read(source, "app", "counter", "version, stamp, mark")
    return _compare(original, _read(replica, "replica", "counter", "revision, stamp, mark"))


def compare_memos(source: PrivateDatabase, replica: PrivateDatabase) -> ReplicaTally:
    return _compare(_read_memos(source), _read(replica, "replica", "memo", ", ".join(_MEMO_FIELDS)))


def compare_memos_with_events(source: PrivateDatabase, events: Iterable[Mapping[str, Any]]) -> ReplicaTally:
    """With the table that these events of memos lead to, taken in their order."""
    values: dict[int, dict[str, Any]] = {}
    tags: dict[int, set[int]] = {}
    for event in events:
        pk = (data := event["data"])["entityId"]
        if event["meta"]["name"] == "destroy memo":
            values.pop(pk, None)
            tags.pop(pk, None)
            continue
        values.setdefault(pk, {}).update({field: after for field, (_, after) in data["changes"].items()})
        for relation in data.get("relations", {}).values():
            tags[pk] = tags.get(pk, set()).difference(relation["removed"]).union(relation["added"])
    rows = {pk: tuple(map(fields.get, _MEMO_FIELDS)) for pk, fields in values.items()}
    return _compare(_read_memos(source), _Table(rows, {(pk, tag) for pk in tags for tag in tags[pk]}))


def _read_memos(source: PrivateDatabase) -> _Table:
    memos = _read(source, "app", "memo", ", ".join(_MEMO_FIELDS))
    assert memos.rows and memos.links, "the run was too short to leave memos with links"
    return memos


def _read(database: PrivateDatabase, app: str, model: str, columns: str) -> _Table:
    rows = database.rows(f"SELECT id, {columns} FROM {app}_{model}")
    links = database.rows(f"SELECT {model}_id, tag_id FROM {app}_{model}_tags")
    return _Table({row[0]: row[1:] for row in rows}, set(links))


def _compare(original: _Table, copy: _Table) -> ReplicaTally:
    return ReplicaTally(
        rows=len(original.rows),
        links=len(original.links),
        missing=len(original.rows.keys() - copy.rows.keys()),
        left_over=len(copy.rows.keys() - original.rows.keys()),
        different=sum(copy.rows.get(pk, row) != row for pk, row in original.rows.items()),
        wrong_links=len(original.links ^ copy.links),
    )
