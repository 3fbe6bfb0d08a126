"""The source's side: from digests of whole ranges of keys down to the rows that differ."""

import math
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from django.db import router

from flu_django.broker.protocol import Tap
from flu_django.capture.build.columns import columns_for
from flu_django.capture.build.entities import Entity
from flu_django.capture.build.options import fixed_emitter
from flu_django.capture.changes import Values
from flu_django.capture.export import Export
from flu_django.capture.meta import Key
from flu_django.db.tables import chunks
from flu_django.delivery import sequences
from flu_django.replicas.verification import results
from flu_django.replicas.verification.conversation import Conversation, VerificationError
from flu_django.replicas.verification.results import Result
from flu_django.replicas.verification.source import Source
from flu_django.replicas.verification.suspects import Examiner, Suspect
from flu_django.replicas.verification.tables import PAGE_SIZE, Page, range_digest

# The keys after one, and up to another. None is no bound.
Range = tuple[Key | None, Key | None]

_SUSPECTS_TOGETHER = 20_000


class Comparison:
    """Making it asks the first question. `note` hears how many more rows have been compared, and a remark."""

    def __init__(
        self,
        entity: Entity,
        tap: Tap,
        queue: str,
        note: Callable[[int, str], None],
        *,
        repair: bool,
        rate: float | None,
        timeout: float,
    ) -> None:
        self.result = Result(entity.model._meta.label)
        if any(column.masked for column in columns_for(entity.model).pk):
            raise VerificationError(f"The key of {self.result.model} is masked, so no replica can tell its rows apart.")
        self._note = note
        self._using = router.db_for_write(entity.model)
        self._export = Export(entity, {}, queue=queue) if repair else None
        self._page_size = min(PAGE_SIZE, math.ceil(rate or PAGE_SIZE))
        emitter = fixed_emitter(entity.options.emitter)
        self._conversation = Conversation(tap, queue, entity.name, emitter, self._using, timeout, rate)
        self._description = self._conversation.ask("describe")
        self._source = source = Source(entity, self._description)
        self._examiner = Examiner(source, self._conversation)
        self._conversation.fields = source.compared
        self.result.replica = self._description["replica"]
        self.result.not_sent, self.result.not_compared = source.not_sent, source.not_compared

    def run(self) -> Result:
        result, conversation = self.result, self._conversation
        self._check_sequences()
        ranges = self._unequal_ranges()
        # These first, since one of them may hold a unique value that another row needs.
        self._settle(self._left_over(ranges), {"left_over"})
        self._settle(self._examiner.screen(self._rows_in(ranges)), {"missing", "different"})
        results.record(results.Side.SOURCE, result.model, conversation.queue, result.counts)
        conversation.ask("report", **result.counts)
        result.changing, result.bytes = self._examiner.changing, conversation.bytes
        return result

    def _check_sequences(self) -> None:
        """A source that was restored from a backup gives out sequences again, and its replica ignores those events."""
        highest, sequence = self._description["highest"], self._description["sequence"]
        # An event may have overtaken the first question, but not one that is asked after it was seen.
        if sequence and sequence <= highest and (sequence := self._conversation.ask("describe")["sequence"]) <= highest:
            self.result.sequences_fell = True
            if self._export:
                sequences.skip(self._using, highest - sequence)

    def _unequal_ranges(self) -> list[Range]:
        """Neighbours are joined. So where the two databases sort keys otherwise, each table is still read only once."""
        ranges: list[Range] = []
        for (after, upto), answer in self._conversation.ask_each("range", self._range_questions()):
            if not answer["equal"]:
                ranges.append((ranges.pop()[0] if ranges and ranges[-1][1] == after else after, upto))
        return ranges

    def _range_questions(self) -> Iterator[tuple[Range, dict[str, Any]]]:
        table, after = self._source.table, None

        def question(bounds: Range, rows: list[Values]) -> tuple[Range, dict[str, Any]]:
            return bounds, {**self._shown(bounds), "count": len(rows), "digest": range_digest(map(table.digest, rows))}

        for page in self._pages((None, None)):
            yield question((after, page.last_key), rows := self._source.sent(page.rows))
            after = page.last_key
            self.result.rows += len(rows)
            self._note(page.size, "")
        yield question((after, None), [])

    def _left_over(self, ranges: Iterable[Range]) -> Iterator[Suspect]:
        for bounds in map(self._shown, ranges):
            while keys := self._conversation.ask("keys", **bounds)["keys"]:
                here = {place for places, _ in self._source.find(keys) for place in places}
                yield from (Suspect(key) for place, key in enumerate(keys) if place not in here)
                bounds["after"] = keys[-1]
                self._conversation.keep_pace(len(keys))
                self._note_progress()

    def _rows_in(self, ranges: Iterable[Range]) -> Iterator[Values]:
        for page in (page for bounds in ranges for page in self._pages(bounds)):
            yield from self._source.sent(page.rows)
            self._note_progress()

    def _pages(self, bounds: Range) -> Iterator[Page]:
        for page in self._source.table.pages(*bounds, self._page_size):
            yield page
            self._conversation.keep_pace(page.size)

    def _settle(self, suspects: Iterable[Suspect], kinds: set[str]) -> None:
        for some in chunks(suspects, _SUSPECTS_TOGETHER):
            found = [each for each in self._examiner.confirm(some) if each.kind in kinds]
            remaining = set(self._examiner.repair(found, self._export) if self._export else found)
            self.result.add(each.difference(repaired=each not in remaining) for each in found)
            self._note_progress()

    def _note_progress(self) -> None:
        result = self.result
        self._note(0, f"Looking closer: {result.found:,} differ, {result.repaired:,} repaired.")

    def _shown(self, bounds: Range) -> dict[str, Any]:
        after, upto = (key and self._source.table.keys.show(key) for key in bounds)
        return {"after": after, "upto": upto}
