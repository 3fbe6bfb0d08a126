"""What a run found."""

from dataclasses import asdict, dataclass


@dataclass
class Tally:
    """Of the changes of counters, or of links."""

    committed: int
    # Committed, and neither delivered and handled nor abandoned.
    lost: int
    # Delivered or handled, and never committed.
    phantom: int
    # First delivered, handled or dated after a later change of its row or link. Under direct delivery: by its process.
    reordered: int
    # Delivered again with other bytes.
    altered: int
    twice_handled: int
    # Delivered, and not in the history.
    unrecorded: int
    # In the history twice, or with bytes that were never delivered.
    misrecorded: int
    # Under the outbox: with a sequence that is not above that of the change before, of its row or link.
    misnumbered: int | None
    # Under the outbox: fields, or links, that differ from the table in a copy that keeps the highest sequence.
    miscopied: int | None
    # These five are allowed; the last three under direct delivery alone.
    repeated: int
    refused_at_first: int
    abandoned: int
    lost_with_killed_writers: int
    unrecorded_by_killed_writers: int

    def is_sound(self, delivery: str) -> bool:
        excused = self.abandoned or self.lost_with_killed_writers
        wrong = self.lost or self.phantom or self.reordered or self.altered or self.twice_handled
        wrong = wrong or self.unrecorded or self.misrecorded or self.misnumbered or self.miscopied
        return not (wrong or (excused and delivery == "outbox"))


@dataclass
class ReplicaTally:
    """Of one model's replica, at the end of the run."""

    # These two are what the source has.
    rows: int
    links: int
    missing: int = 0
    left_over: int = 0
    different: int = 0
    # Links that only one side has.
    wrong_links: int = 0
    # Differences of those four kinds that direct delivery allows. They are counted here alone.
    excused: int = 0

    @property
    def wrong(self) -> int:
        return self.missing + self.left_over + self.different + self.wrong_links


@dataclass
class Verdict:
    counters: Tally
    links: Tally
    copied_counters: ReplicaTally
    copied_memos: ReplicaTally
    # In either project.
    parked: int
    # Long transactions during which the other writers' events stopped reaching the handlers.
    stalled: int
    # All that reached the exchange, of counters, links and memos, without the repeats.
    events: int
    # Attempts that the handler failed on purpose, each of which deferred an event and those behind it.
    retries: int = 0

    def is_sound(self, delivery: str) -> bool:
        is_delivered = self.counters.is_sound(delivery) and self.links.is_sound(delivery)
        is_copied = not (self.copied_counters.wrong or self.copied_memos.wrong)
        return is_delivered and is_copied and not (self.parked or self.stalled)

    def replica_rows(self) -> list[tuple[str, object, object]]:
        """For a table with a column for counters and one for memos."""
        counters, memos = asdict(self.copied_counters), asdict(self.copied_memos)
        return [(name, counters[name], memos[name]) for name in counters]

    def rows(self) -> list[tuple[str, object, object]]:
        """For a table with a column for counters and one for links."""
        counters, links = asdict(self.counters), asdict(self.links)
        tallies = [(name, counters[name], links[name]) for name in counters if counters[name] is not None]
        return [
            *tallies,
            *((f"{name}, in all", getattr(self, name), "") for name in ("events", "parked", "stalled", "retries")),
        ]
