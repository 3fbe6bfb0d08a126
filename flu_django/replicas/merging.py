"""What a row becomes after any events, in any order, any number of times. It knows no database.

Each field and each link keeps the value that came with the highest sequence. A destroy ends whatever is not newer than
itself, and the row exists once a create is newer than every destroy.
"""

from collections.abc import Collection
from dataclasses import dataclass, field
from typing import Any, NamedTuple

# By a many-to-many field's name, then by the key at the other end, as text.
ByLink = dict[str, dict[str, int]]


class Delta(NamedTuple):
    """What one event says of a row, in the replica's names. Values are still as the wire has them."""

    action: str
    sequence: int | None
    values: dict[str, Any]
    # Each is a field's name, the key at the other end as text, and whether the two are linked now.
    links: list[tuple[str, str, bool]]


def link_stamp(sequence: int, is_linked: bool) -> int:
    """One number that orders a link's changes. It is odd for a removal, which so outranks an addition that ties."""
    return 2 * sequence + (not is_linked)


@dataclass(slots=True)
class Sequences:
    """All that is remembered of one key. 0 stands for never."""

    created: int = 0
    destroyed: int = 0
    fields: dict[str, int] = field(default_factory=dict)
    # The `link_stamp` of each link that has changed since `link_floor`.
    links: ByLink = field(default_factory=dict)
    # No event up to this sequence changes a link any more.
    link_floor: int = 0
    # What `link_floor` becomes once the stamps that are there now have expired.
    next_floor: int = 0

    @property
    def highest(self) -> int:
        return max(self.created, self.destroyed, self.highest_of_links, *self.fields.values())

    @property
    def highest_of_links(self) -> int:
        return max((stamp // 2 for stamps in self.links.values() for stamp in stamps.values()), default=self.link_floor)

    def stamp_of(self, name: str, target: str) -> int:
        return self.links.get(name, {}).get(target) or link_stamp(self.link_floor, False)

    def raise_floor(self, sequence: int) -> None:
        self.link_floor = floor = max(self.link_floor, sequence)
        newer = {
            name: {target: stamp for target, stamp in stamps.items() if stamp // 2 > floor}
            for name, stamps in self.links.items()
        }
        self.links = {name: stamps for name, stamps in newer.items() if stamps}


class MergedRow:
    """One key during a batch: what it was in the table, and what must be written for it."""

    def __init__(self, sequences: Sequences, held: dict[str, Any], *, in_table: bool) -> None:
        """`held` are the values of updates that came before the row's create."""
        self.sequences = sequences
        self.was_in_table = self.exists = in_table
        # The row that was in the table is still the one that exists.
        self.is_kept = in_table
        # To be written, or to be held while the row does not exist.
        self.values = {} if in_table else held
        # The links to add and to remove. With `drops_links`, all others go.
        self.links: dict[tuple[str, str], bool] = {}
        self.drops_links = False
        if not in_table:  # Also after someone deleted it by hand: what is gone must not outrank what can restore it.
            sequences.created, sequences.link_floor = 0, sequences.destroyed
            sequences.fields = {name: sequence for name, sequence in sequences.fields.items() if name in held}

    def merge(self, delta: Delta) -> None:
        if delta.sequence is not None:
            self._merge(delta, delta.sequence)
            return
        # It wins by coming last, and leaves no sequence that a real one could lose to.
        self._forget_order()
        self._merge(delta, 1)
        self._forget_order()

    def take_outdated(self) -> Collection[str]:
        """The fields that still hold what an earlier row with this key had, as the new row's create lacked them."""
        sequences = self.sequences
        if not (self.is_kept and sequences.created > sequences.destroyed > 0):
            return ()
        names = [name for name, sequence in sequences.fields.items() if 0 < sequence <= sequences.destroyed]
        sequences.fields.update(dict.fromkeys(names, 0))
        return names

    def _merge(self, delta: Delta, sequence: int) -> None:
        sequences = self.sequences
        if delta.action == "destroy":
            self._destroy(max(sequence, sequences.destroyed))
            return
        if sequence > sequences.destroyed:
            for name, value in delta.values.items():
                if sequence >= sequences.fields.get(name, 0):
                    sequences.fields[name], self.values[name] = sequence, value
            if delta.action == "create":
                sequences.created = max(sequences.created, sequence)
                if not self.exists:
                    self.exists = True
                    self._start_links_anew()
        # An export only adds links. One that it lacks may have a lower sequence, and be committed after it.
        for name, target, is_linked in delta.links:
            if (stamp := link_stamp(sequence, is_linked)) >= sequences.stamp_of(name, target):
                sequences.links.setdefault(name, {})[target], self.links[name, target] = stamp, is_linked

    def _destroy(self, sequence: int) -> None:
        sequences = self.sequences
        sequences.destroyed = sequence
        newer = {name: each for name, each in sequences.fields.items() if each > sequence}
        self.values = {name: value for name, value in self.values.items() if name in newer}
        # If the table has a value that is newer, the key is in use again, and the create of that row is on its way.
        if sequences.created <= sequence and not (self.is_kept and newer):
            self.exists = self.is_kept = False
        if not self.is_kept:
            sequences.fields = newer
        if sequence >= sequences.link_floor or not self.exists:
            sequences.raise_floor(sequence)
            self._start_links_anew()

    def _start_links_anew(self) -> None:
        stamps = ((name, *each) for name, by_target in self.sequences.links.items() for each in by_target.items())
        self.links = {(name, target): True for name, target, stamp in stamps if stamp % 2 == 0}
        self.drops_links = True

    def _forget_order(self) -> None:
        self.sequences = Sequences()
        if not self.exists:
            self.values = {}
