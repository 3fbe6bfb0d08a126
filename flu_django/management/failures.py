"""`retry` and `purge`, which `flu abandoned` and `flu parked` share."""

from argparse import ArgumentParser
from typing import Any

from django.core.management.base import CommandError

from flu_django.advice import command
from flu_django.db.tables import own_rows
from flu_django.events.printing import printable
from flu_django.exceptions import OutageError
from flu_django.management.selection import SelectionCommand
from flu_django.models.deferred import DeferredEvent
from flu_django.models.failures import AbandonedEvent, FailedEvent, ParkedEvent
from flu_django.models.history import RecordedEvent
from flu_django.operations import failures, retrying
from flu_django.operations.readable import counted
from flu_django.operations.selections import Rows, Selection

_INSIST = "To send those all the same, add --overtaken."


class FailuresCommand(SelectionCommand):
    actions = {"retry": "Send them again, oldest first.", "purge": "Delete them for good."}

    def add_flags(self, action: str, parser: ArgumentParser) -> None:
        if action == "retry":
            parser.add_argument(
                "--overtaken", action="store_true", help="Also send those that a later event of their key has passed."
            )

    def act(self, action: str, selection: Selection, options: dict[str, Any]) -> None:
        if action == "retry":
            self._retry(selection, overtaken=options["overtaken"])
        else:
            self.perform(selection, failures.purge(selection), "Purged {}.")
            self._mention_other_tables(options["key"])

    def foretell(self, action: str, rows: Rows, options: dict[str, Any]) -> str:
        if action != "retry" or options["overtaken"] or not (count := rows.exclude(overtaken_by="").count()):
            return super().foretell(action, rows, options)
        rest = super().foretell(action, rows.filter(overtaken_by=""), options)
        return f"{rest} Would keep {self.counted(count)}. {retrying.OVERTAKEN} {_INSIST}"

    def columns(self, row: Any) -> dict[str, object]:
        return {**super().columns(row), "reason": row.reason + (", overtaken" if row.overtaken_by else "")}

    def to_json(self, row: Any) -> dict[str, Any]:
        return {**super().to_json(row), "overtaken_by": row.overtaken_by or None}

    def _retry(self, selection: Selection, *, overtaken: bool) -> None:
        summary = "Retried {} through the outbox." if self.model is AbandonedEvent else "Retried {}."
        try:
            tally = self.perform(selection, retrying.retry(selection, overtaken=overtaken), summary)
        except OutageError as outage:
            raise CommandError(printable(f"{outage} The rest are kept; retry once the broker is back.")) from None
        if tally.done and self.model is ParkedEvent:
            self.stdout.write(retrying.what_follows(self.model))
        if kept := tally.kept.total():
            late = tally.kept[retrying.OVERTAKEN]
            why = (
                f", of which {late:,} overtaken. {retrying.OVERTAKEN} {_INSIST}" if late else " that could not be sent."
            )
            raise CommandError(f"Kept {self.counted(kept)}{why}")

    def _mention_other_tables(self, key: str | None) -> None:
        """An erasure is complete only once every table is clear of the key."""
        if not key:
            return
        purge_parked = command("parked", "purge", "--key", key)
        erasing: dict[type[FailedEvent | RecordedEvent], str] = {
            AbandonedEvent: command("abandoned", "purge", "--key", key),
            ParkedEvent: purge_parked,
            DeferredEvent: f"{command('deferred', 'park', '--key', key)} and then {purge_parked}",
            RecordedEvent: command("forget", key),
        }
        for other, way in erasing.items():
            if other is not self.model and (count := own_rows(other).filter(failures.with_key(key)).count()):
                self.stdout.write(
                    f"This key still has {counted(count, str(other._meta.verbose_name))}. "
                    f"To erase those too, run {way}."
                )
