import contextlib
import json
from argparse import ArgumentParser
from dataclasses import replace
from typing import Any

from django.core.management.base import CommandError

from flu_django.advice import command
from flu_django.capture.remasking import remasked
from flu_django.conf import get_settings
from flu_django.events import wire
from flu_django.events.printing import printable
from flu_django.history import pruning, timeline
from flu_django.history.catching_up import record_all
from flu_django.history.reading import Filters, Position, Recorded, in_order
from flu_django.history.timeline import Entry
from flu_django.management.base import Subcommand
from flu_django.management.history import IS_OFF, KEY_HELP, add_filters, read_filters
from flu_django.management.terminal import Progress, interruptible, positive_count, until_pipe_closes
from flu_django.operations.readable import actor_of, counted, format_event, local_time

_STATES = {"waiting": "It waits in the outbox.", "abandoned": "It was abandoned, and has not been published."}


class Command(Subcommand):
    """Show the latest recorded events, oldest first, or remove those that have expired."""

    def add_arguments(self, parser: ArgumentParser) -> None:
        parser.add_argument("key", nargs="?", metavar="KEY", help=KEY_HELP)
        add_filters(parser)
        parser.add_argument("--limit", type=positive_count, default=50, help="Show this many (default: 50).")
        parser.add_argument("--json", action="store_true", help="Print each event's body, one a line.")
        parser.add_argument(
            "--prune", action="store_true", help="Remove what is older than HISTORY_DAYS, or else than --before."
        )
        parser.add_argument("--dry-run", action="store_true", help="With --prune, count the events and remove none.")

    def handle(self, **options: Any) -> None:
        filters = read_filters(options)
        if options["prune"]:
            self._prune(filters, dry_run=options["dry_run"])
            return
        if options["dry_run"]:
            raise CommandError("--dry-run goes with --prune. Without that, this command changes nothing.")
        if not get_settings().keeps_history:
            self._note(IS_OFF)
        record_all()
        rows, limit = filters.rows(), options["limit"]
        left_out = rows.order_by("-occurred_at", "-id").values_list("occurred_at", "id")[limit:].first()
        after = left_out and Position(*left_out)
        with until_pipe_closes():
            if options["json"]:
                for run in in_order(rows, after, limit=limit):
                    for row in run:
                        self.stdout.write(json.dumps(wire.parse(remasked(bytes(row.body))), separators=(",", ":")))
            else:
                self._show(rows, after, limit)
        if after:
            self._note(f"These are the latest {limit:,}. For earlier ones, raise --limit or give --before.")

    def _show(self, rows: Recorded, after: Position | None, limit: int) -> None:
        is_empty = True
        for run in in_order(rows, after, limit=limit):
            self._write(timeline.entries_of(run))
            is_empty = False
        if is_empty:
            self.stdout.write("No recorded event matches. Give a whole key or name, as order:17 or 'update order'.")

    def _write(self, entries: list[Entry]) -> None:
        for entry in entries:
            event = entry.event
            heading = "  ".join(filter(None, [local_time(entry.occurred_at), event.name, event.key, event.id]))
            origin = {"by": actor_of(event), "request": event.request_id, "caused by": event.causation_id}
            facts = ["; ".join(f"{label} {text}" for label, text in origin.items() if text), _STATES.get(entry.state)]
            facts += [f"{fate.state} in queue {fate.queue} ({fate.handler}). {fate.detail}" for fate in entry.fates]
            self.write_event(format_event(event, heading))
            for fact in filter(None, facts):
                self.stdout.write(f"  {printable(fact)}")

    def _prune(self, filters: Filters, *, dry_run: bool) -> None:
        if replace(filters, before=None) != Filters():
            forget = command("forget", filters.key or "--help")
            raise CommandError(f"--prune takes no filter but --before. For erasing a key's events, there is {forget}.")
        if not (before := filters.before or pruning.horizon()):
            why = "HISTORY_DAYS is None" if get_settings().keeps_history else "History is off"
            self.stdout.write(f"{why}, so nothing expires. To remove old events all the same, add --before TIME.")
            return
        if dry_run:
            count = Filters(before=before).rows().count()
            self.stdout.write(f"Would remove {counted(count, 'event')} from before {local_time(before)}.")
            return
        with contextlib.closing(Progress(self.stderr, "Removed")) as progress:
            try:
                with interruptible():
                    for count in pruning.prune(before):
                        progress.advance(count)
            except KeyboardInterrupt:
                raise CommandError(f"Stopped after {counted(progress.done, 'event')}. Run it again to go on.") from None
        self.stdout.write(f"Removed {counted(progress.done, 'event')} from before {local_time(before)}.")

    def _note(self, text: str) -> None:
        self.stderr.write(text, style_func=str)
