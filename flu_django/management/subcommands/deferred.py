from typing import Any

from django.core.management.base import CommandError

from flu_django.events.values import format_instant
from flu_django.management.selection import SelectionCommand
from flu_django.models.deferred import DeferredEvent
from flu_django.operations import deferred
from flu_django.operations.failures import Rows


class Command(SelectionCommand):
    """List, run or park events that wait for a retry, for a deploy, or behind another of their key.

    An event that is run now overtakes none: the first that is ahead of it is run now too.
    """

    model = DeferredEvent
    extra_fields = ("queue", "handler")
    actions = {"run": "End their wait.", "park": "Set them aside, so that later events go on."}
    oldest_first = True

    def act(self, action: str, rows: Rows, options: dict[str, Any]) -> None:
        if action == "run":
            count = sum(deferred.run_now(rows))
            self.stdout.write(f"Ended the wait of {self.counted(count)}. {deferred.IN_ORDER}")
            return
        parked = kept = 0
        for moved, left in deferred.park(rows):
            parked, kept = parked + len(moved), kept + left
        self.stdout.write(f"Parked {self.counted(parked)}.")
        if kept:
            raise CommandError(f"Kept {self.counted(kept)}. {deferred.IN_HAND}")

    def columns(self, row: Any) -> dict[str, object]:
        return {**super().columns(row), "attempts": row.attempts, "due": deferred.describe_due(row)}

    def to_json(self, row: Any) -> dict[str, Any]:
        due_at = deferred.due_at(row)
        return {**super().to_json(row), "due_at": due_at and format_instant(due_at)}
