"""What a comparison found. Each side keeps the counts of its last one, for the overview and the metrics."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from datetime import timedelta
from typing import Any, NamedTuple

from flu_django.capture.build.entities import Entity
from flu_django.capture.build.options import fixed_emitter
from flu_django.capture.build.registry import tracked_entities
from flu_django.db.tables import own_rows
from flu_django.models.clock import UtcNow, age_of
from flu_django.models.consumers import digest
from flu_django.models.replicas import Verification
from flu_django.replicas.mapping import Replica, replicas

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
    """The age and the counts are None for a replica that has never been verified."""

    side: str
    model: str
    queue: str
    # What `flu verify` is given as the model, and the project to run it in. That is empty if it is this one.
    source: str
    source_project: str = ""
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
    """This project's replicas, and then other projects' replicas of its models that it has verified lately."""
    rows = own_rows(Verification).annotate(age=age_of("finished_at"))
    last = {
        (side, model, queue): {"age": max(0, age.total_seconds()), **dict(zip(COUNTS, counts, strict=True))}
        for side, model, queue, age, *counts in rows.values_list("side", "model", "queue", "age", *COUNTS)
    }
    entities = {entity.model._meta.label: entity for entity in tracked_entities()}
    found, side = [], str(Side.REPLICA)
    for replica in replicas.values():
        sources = [label for label, entity in entities.items() if _feeds(entity, replica)]
        source = (sources[0], "") if sources else (replica.entity, replica.emitter)
        result = last.get((side, replica.label, replica.queue), {})
        found.append(ReplicaStatus(side, replica.label, replica.queue, *source, **result))
        for label in sources if result else ():  # With both sides in one project, a comparison is shown once.
            last.pop((Side.SOURCE, label, replica.queue), None)
    for (side, model, queue), result in last.items():
        if side == Side.SOURCE and model in entities and result["age"] < _SHOWN_AT_SOURCE.total_seconds():
            found.append(ReplicaStatus(side, model, queue, model, **result))
    return sorted(found, key=lambda each: (each.side, each.model, each.queue))


def _feeds(entity: Entity, replica: Replica) -> bool:
    return entity.name == replica.entity and fixed_emitter(entity.options.emitter) in (replica.emitter, None)
