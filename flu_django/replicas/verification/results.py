"""What a comparison found. Each side keeps the counts of its last one, for the overview and the metrics."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from datetime import timedelta
from typing import Any, NamedTuple

from flu_django.db.tables import own_rows
from flu_django.models.clock import UtcNow, age_of
from flu_django.models.consumers import digest
from flu_django.models.replicas import Verification
from flu_django.replicas.mapping import replicas

Side = Verification.Side

KINDS = ("missing", "left_over", "different")
COUNTS = ("rows", *KINDS, "repaired")
MAX_NAMED = 10_000
# The source is not told when a replica is given up, so its result is shown for this long.
_SHOWN_AT_SOURCE = timedelta(days=30)


class Difference(NamedTuple):
    # As events show it.
    key: Any
    kind: str
    # By the replica's names.
    fields: list[str]
    repaired: bool


@dataclass
class Result:
    model: str
    replica: str = ""
    rows: int = 0
    missing: int = 0
    left_over: int = 0
    different: int = 0
    repaired: int = 0
    # Rows that events were rewriting each time that they seemed to differ.
    changing: int = 0
    # The replica's fields that the source has no value for, and those that it masks or sets with `auto_now`.
    not_sent: list[str] = field(default_factory=list)
    not_compared: list[str] = field(default_factory=list)
    # The replica has seen higher sequences than the source gives out.
    sequences_fell: bool = False
    # Of all questions and answers.
    bytes: int = 0
    # The first MAX_NAMED.
    differences: list[Difference] = field(default_factory=list)

    @property
    def counts(self) -> dict[str, int]:
        return {name: getattr(self, name) for name in COUNTS}

    @property
    def found(self) -> int:
        return self.missing + self.left_over + self.different

    @property
    def unrepaired(self) -> int:
        return self.found - self.repaired

    def add(self, differences: Iterable[Difference]) -> None:
        for each in differences:
            setattr(self, each.kind, getattr(self, each.kind) + 1)
            self.repaired += each.repaired
            if len(self.differences) < MAX_NAMED:
                self.differences.append(each)


@dataclass(frozen=True)
class ReplicaStatus:
    """The rest is None for a replica that has never been verified."""

    side: str
    model: str
    queue: str
    age: float | None = None
    rows: int | None = None
    missing: int | None = None
    left_over: int | None = None
    different: int | None = None
    repaired: int | None = None

    @property
    def unrepaired(self) -> int | None:
        found = sum(getattr(self, kind) or 0 for kind in KINDS)
        return None if self.repaired is None else found - self.repaired

    @property
    def state(self) -> str:
        if self.age is None:
            return "unverified"
        return "different" if self.unrepaired else "repaired" if self.repaired else "equal"


def record(side: str, model: str, queue: str, counts: Mapping[str, int]) -> None:
    values = {"side": side, "model": model, "queue": queue, "finished_at": UtcNow(), **counts}
    own_rows(Verification).update_or_create(values, digest=digest(side, model, queue))


def list_replicas() -> list[ReplicaStatus]:
    """This project's replicas, and then the replicas of its models that it has verified lately."""
    known = {(str(Side.REPLICA), each.label, each.queue) for each in replicas.values()}
    found = {name: ReplicaStatus(*name) for name in known}
    rows = own_rows(Verification).annotate(age=age_of("finished_at"))
    for side, model, queue, age, *counts in rows.values_list("side", "model", "queue", "age", *COUNTS):
        if (side, model, queue) in known or (side == Side.SOURCE and age < _SHOWN_AT_SOURCE):
            found[side, model, queue] = ReplicaStatus(side, model, queue, max(0, age.total_seconds()), *counts)
    return [found[name] for name in sorted(found)]
