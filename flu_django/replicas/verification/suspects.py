"""Tells a row that differs from one whose events are on their way, and mends the first."""

import base64
import time
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeVar

import orjson

from flu_django.broker.publisher import in_windows
from flu_django.capture.changes import Values
from flu_django.capture.export import PAGE_SIZE, Export
from flu_django.conf import get_settings
from flu_django.db.tables import chunks
from flu_django.replicas.verification.conversation import LEFT_OVER, MISSING, Conversation
from flu_django.replicas.verification.results import Difference
from flu_django.replicas.verification.source import Source

Item = TypeVar("Item")

# Before each look. They give an event time that another thread of the consumer has in hand.
PAUSE_SECONDS = (0.0, 0.5, 1.0)

_QUESTION_ROWS, _QUESTION_BYTES = 20_000, 512 * 1024


@dataclass(slots=True, eq=False)
class Suspect:
    # As events show it.
    key: Any
    # By each thing that differs: the sequence that the replica has for it.
    marks: dict[str, Any] = field(default_factory=dict)

    @property
    def kind(self) -> str:
        return "missing" if MISSING in self.marks else "left_over" if LEFT_OVER in self.marks else "different"

    def difference(self, *, repaired: bool) -> Difference:
        fields = sorted({item.partition(" ")[0] for item in self.marks} - {MISSING, LEFT_OVER})
        return Difference(self.key, self.kind, fields, repaired)


class Examiner:
    def __init__(self, source: Source, conversation: Conversation) -> None:
        self.changing = 0
        self._source = source
        self._conversation = conversation

    def screen(self, rows: Iterable[Values]) -> Iterator[Suspect]:
        """Those of the source's rows whose digests the replica does not have."""
        table = self._source.table
        pairs = ((table.keys.show(table.key_of(row)), table.digest(row)) for row in rows)
        questions = (
            (keys, {"keys": keys, "digests": base64.b64encode(b"".join(digest for _, digest in part)).decode()})
            for part in _in_parts((pair, len(str(pair[0])) + 64) for pair in pairs)
            for keys in [[key for key, _ in part]]
        )
        for keys, answer in self._conversation.ask_each("rows", questions):
            missing = set(answer["missing"])
            for place in sorted([*missing, *answer["unequal"]]):
                yield Suspect(keys[place], {MISSING: None} if place in missing else {})

    def confirm(self, suspects: Sequence[Suspect]) -> list[Suspect]:
        """Those in which something differs at each look, and no event has written it in between.

        Each look reads the source anew, and its question follows the events of all that it has read. So a value that
        differs only because of such an event has been written by the next look, which changes its mark.
        """
        for number, seconds in enumerate(PAUSE_SECONDS):
            if not suspects:
                break
            self._conversation.pause_until(time.monotonic() + seconds)
            lasting = set()
            for suspect, marks in self._look(suspects):
                earlier = suspect.marks if number else marks
                suspect.marks = {item: mark for item, mark in marks.items() if earlier.get(item) == mark}
                if suspect.marks:
                    lasting.add(suspect)
                elif marks:
                    self.changing += 1
            suspects = [each for each in suspects if each in lasting]  # A look has them in the database's order.
        return list(suspects)

    def repair(self, suspects: Sequence[Suspect], export: Export) -> list[Suspect]:
        """Returns those that still differ, such as a row with a value that does not fit."""
        self._mend(suspects, export)
        anew = {Suspect(each.key): each for each in suspects}
        remaining = self.confirm(list(anew))
        # A row that is restored can bring back a link that the source has lost since.
        if again := [each for each in remaining if each.marks.keys() - anew[each].marks.keys()]:
            self._mend(again, export)
            remaining = [*set(remaining).difference(again), *self.confirm(again)]
        return [anew[each] for each in remaining]

    def _mend(self, suspects: Sequence[Suspect], export: Export) -> None:
        event_key = self._source.event_key
        surplus = [[each.key, event_key(each.key), marks] for each in suspects if (marks := _surplus(each.marks))]
        questions = ((None, {"rows": part}) for part in _in_parts((row, len(orjson.dumps(row))) for row in surplus))
        for _ in self._conversation.ask_each("remove", questions):
            pass
        keys = [self._source.table.keys.find(each.key) for each in suspects if _surplus(each.marks) != each.marks]
        for chunk in chunks(filter(None, keys), PAGE_SIZE):
            export.store(chunk)
            self._conversation.keep_pace(len(chunk))

    def _look(self, suspects: Sequence[Suspect]) -> Iterator[tuple[Suspect, dict[str, Any]]]:
        sized = ((each, len(orjson.dumps(each[1]))) for each in self._read(suspects))
        questions = (([each for each, _ in part], {"rows": [row for _, row in part]}) for part in _in_parts(sized))
        for asked, answer in self._conversation.ask_each("look", questions):
            yield from zip(asked, answer["marks"], strict=True)

    def _read(self, suspects: Sequence[Suspect]) -> Iterator[tuple[Suspect, list[Any]]]:
        absent = dict(enumerate(suspects))
        for places, row in self._source.find([each.key for each in suspects]):
            for suspect in map(absent.pop, places):
                if self._source.sent([row]):  # There is nothing to compare with the values of a row that is missing.
                    yield suspect, [suspect.key, {} if MISSING in suspect.marks else self._source.values(row)]
        yield from ((suspect, [suspect.key, None]) for suspect in absent.values())


def _surplus(marks: dict[str, Any]) -> dict[str, Any]:
    """What the replica has and the source lacks. No export can remove that."""
    return {item: mark for item, mark in marks.items() if item == LEFT_OVER or item.split(" ")[1:2] == ["-"]}


def _in_parts(sized: Iterable[tuple[Item, int]]) -> Iterator[list[Item]]:
    """Each fits one question."""
    return in_windows(sized, _QUESTION_ROWS, min(_QUESTION_BYTES, get_settings().max_event_bytes // 2))
