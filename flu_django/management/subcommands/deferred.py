from typing import Any

from django.core.management.base import CommandError

from flu_django.events.values import format_instant
from flu_django.management.selection import SelectionCommand
from flu_django.models.deferred import DeferredEvent
from flu_django.operations import deferred
from flu_django.operations.selections import Selection


class Command(SelectionCommand):
    """List, run or park events that wait for a retry, for a deploy, or behind another of their key.

    An event that is run now overtakes none: the first that is ahead of it is run now too.
    """

    model = DeferredEvent
    extra_fields = ("queue", "handler")
    actions = {"run": "End their wait.", "park": "Set them aside, so that later events go on."}
    oldest_first = True

    def act(self, action: str, selection: Selection, options: dict[str, Any]) -> None:
        if action == "run":
            self.perform(selection, deferred.run_now(selection), f"Ended the wait of {{}}. {deferred.IN_ORDER}")
        elif kept := self.perform(selection, deferred.park(selection), "Parked {}.").kept.total():
            raise CommandError(f"Kept {self.counted(kept)}. {deferred.IN_HAND}")

    def prepare(self, rows: list[Any]) -> None:
        deferred.note_ahead(rows)

    def columns(self, row: Any) -> dict[str, object]:
        return {**super().columns(row), "attempts": row.attempts, "due": deferred.describe_due(row)}

    def to_json(self, row: Any) -> dict[str, Any]:
        due_at = deferred.due_at(row)
        behind = row.ahead and row.ahead.reference
        return {**super().to_json(row), "due_at": due_at and format_instant(due_at), "behind": behind}
