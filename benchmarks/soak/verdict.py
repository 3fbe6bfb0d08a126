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
    # First delivered, or handled, after a later change of its row or link. Under direct delivery: by its process.
    reordered: int
    # Delivered again with other bytes.
    altered: int
    twice_handled: int
    # Under the outbox: with a sequence that is not above that of the change before, of its row or link.
    misnumbered: int | None
    # Under the outbox: fields, or links, that differ from the table in a copy that keeps the highest sequence.
    miscopied: int | None
    # These four are allowed; the last two under direct delivery alone.
    repeated: int
    refused_at_first: int
    abandoned: int
    lost_with_killed_writers: int

    def is_sound(self, delivery: str) -> bool:
        excused = self.abandoned or self.lost_with_killed_writers
        wrong = self.lost or self.phantom or self.reordered or self.altered or self.twice_handled
        return not (wrong or self.misnumbered or self.miscopied or (excused and delivery == "outbox"))


@dataclass
class Verdict:
    counters: Tally
    links: Tally
    parked: int
    # Long transactions during which the other writers' events stopped reaching the handlers.
    stalled: int
    # Attempts that the handler failed on purpose, each of which deferred an event and those behind it.
    retries: int = 0

    def is_sound(self, delivery: str) -> bool:
        return self.counters.is_sound(delivery) and self.links.is_sound(delivery) and not (self.parked or self.stalled)

    def rows(self) -> list[tuple[str, object, object]]:
        """For a table with a column for counters and one for links."""
        counters, links = asdict(self.counters), asdict(self.links)
        tallies = [(name, counters[name], links[name]) for name in counters if counters[name] is not None]
        return [
            *tallies,
            *((f"{name}, of either", getattr(self, name), "") for name in ("parked", "stalled", "retries")),
        ]
