"""What a run found."""

from dataclasses import asdict, dataclass


@dataclass
class Tally:
    """Of the changes of counters, or of links."""

    committed: int
    # Committed, and not both delivered and handled. A replay counts as a delivery only for the changes of a gap.
    lost: int
    # Delivered, handled or recorded, and never committed.
    phantom: int
    # First delivered, handled or dated after a later change of its row or link.
    reordered: int
    # Delivered again with other bytes.
    altered: int
    twice_handled: int
    abandoned: int
    # Committed, and not in the history.
    unrecorded: int
    # In the history twice, or with bytes that were never delivered.
    misrecorded: int
    # With a sequence that is not above that of the change before, of its row or link.
    misnumbered: int
    # Fields, or links, that differ from the table in a copy that keeps the highest sequence.
    miscopied: int
    # The rest break no promise.
    repeated: int
    # Later events were on their way when the broker refused these, so their order is not checked.
    refused_at_first: int
    # Committed around the loss of an exchange, from the last moment when all were sent until all queues were bound.
    in_gaps: int
    # Those of them that only a replay brought to the checker's queue, and those that were handled after a later change,
    # as a replayed one is. The order of either kind is checked only among themselves, and in the history.
    delivered_by_replay: int
    handled_late: int

    @property
    def is_sound(self) -> bool:
        wrong = self.lost or self.phantom or self.reordered or self.altered or self.twice_handled or self.abandoned
        return not (wrong or self.unrecorded or self.misrecorded or self.misnumbered or self.miscopied)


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

    @property
    def wrong(self) -> int:
        return self.missing + self.left_over + self.different + self.wrong_links


@dataclass
class Verdict:
    counters: Tally
    links: Tally
    copied_counters: ReplicaTally
    copied_memos: ReplicaTally
    # Rows and links of memos that differ from the table once it is rebuilt from the history.
    misrecorded_memos: int
    # In either project.
    parked: int
    # Long transactions during which the other writers' events stopped reaching the handlers.
    stalled: int
    # All that reached the exchange, of counters, links and memos, without the repeats.
    events: int
    # Attempts that the handler failed on purpose, each of which deferred an event and those behind it.
    retries: int = 0
    # Those of `events` that the database broker passed on.
    through_database: int = 0
    # What waited at the switch to RabbitMQ: in the queue table, for either project, and in the outbox.
    queued_at_switch: int = 0
    unsent_at_switch: int = 0

    @property
    def is_sound(self) -> bool:
        is_delivered = self.counters.is_sound and self.links.is_sound
        is_copied = not (self.copied_counters.wrong or self.copied_memos.wrong)
        return is_delivered and is_copied and not (self.misrecorded_memos or self.parked or self.stalled)

    def replica_rows(self) -> list[tuple[str, object, object]]:
        """For a table with a column for counters and one for memos."""
        counters, memos = asdict(self.copied_counters), asdict(self.copied_memos)
        return [(name, counters[name], memos[name]) for name in counters]

    def rows(self) -> list[tuple[str, object, object]]:
        """For a table with a column for counters and one for links."""
        counters, links = asdict(self.counters), asdict(self.links)
        totals = "events", "misrecorded_memos", "parked", "stalled", "retries"
        return [
            *((name, counters[name], links[name]) for name in counters),
            *((f"{name}, in all", getattr(self, name), "") for name in totals),
        ]
