"""What the soak counts: one change of one counter, or of one link."""

from collections.abc import Mapping
from typing import Any, NamedTuple

REMOVED, ADDED = 0, 1


class Delivery(NamedTuple):
    """One message in the checker's own queue."""

    body: bytes
    # It was sent straight to that queue, and not through the exchange.
    is_replayed: bool


class Change(NamedTuple):
    counter: int
    # The link's other end. None if the counter's own row changed.
    tag: int | None
    # The counter's new version, or ADDED or REMOVED.
    value: int
    stamp: str

    @property
    def subject(self) -> tuple[int, int | None]:
        """What changed. Order is promised among the changes of one subject."""
        return self.counter, self.tag


def changes_in(data: Mapping[str, Any]) -> list[Change]:
    """Those that an event's `data` reports."""
    counter, fields = data["entityId"], data["changes"]
    if fields:
        return [Change(counter, None, fields["version"][1], fields["stamp"][1])]
    tags, stamp = data["relations"]["tags"], data["requestMetadata"]["stamp"]
    return [
        *(Change(counter, tag, REMOVED, stamp) for tag in tags["removed"]),
        *(Change(counter, tag, ADDED, stamp) for tag in tags["added"]),
    ]
