import contextlib
import math
import time
from argparse import ArgumentParser, ArgumentTypeError
from dataclasses import replace
from typing import Any

from django.core.management.base import CommandError
from django.db import Error
from django.utils import timezone

from flu_django.broker.publisher import WINDOW_EVENTS
from flu_django.conf import get_settings
from flu_django.delivery import routing
from flu_django.events.printing import printable
from flu_django.events.values import format_instant
from flu_django.exceptions import FluError
from flu_django.history.catching_up import record_all
from flu_django.history.reading import Filters, Position
from flu_django.history.replay import Replay, new_replay_id
from flu_django.management.base import Subcommand
from flu_django.management.history import IS_OFF, KEY_HELP, add_filters, read_filters
from flu_django.management.terminal import Progress, interruptible, positive_rate, queue_name
from flu_django.operations.readable import counted


class Command(Subcommand):
    """Send recorded events to one queue again, in order, with their own ids."""

    def add_arguments(self, parser: ArgumentParser) -> None:
        parser.add_argument("--queue", type=queue_name, required=True, help="The one queue that gets them.")
        parser.add_argument("--key", help=KEY_HELP)
        add_filters(parser)
        parser.add_argument("--again", action="store_true", help="Have handlers run for those that they have handled.")
        parser.add_argument("--rate", type=positive_rate, metavar="N", help="At most N events a second.")
        parser.add_argument("--resume-after", type=_place, metavar="PLACE", help="As a stopped replay says.")
        parser.add_argument("--dry-run", action="store_true", help="Count the events, and send nothing.")

    def handle(self, **options: Any) -> None:
        filters, dry_run = read_filters(options), options["dry_run"]
        record_all()
        after, replay_id = options["resume_after"] or (None, new_replay_id())
        # An age means a later time by now. The place stands for the start, and the hint gives the end as a date.
        rows = (replace(filters, since=None) if after else filters).rows()
        self._end = f" --before={format_instant(filters.before)}" if filters.before else ""
        replay = Replay(rows, options["queue"], again=options["again"], replay_id=replay_id, after=after)
        replay.require_queue()
        if not get_settings().keeps_history:
            self.stderr.write(IS_OFF, style_func=str)
        if risk := replay.find_risk():
            days = get_settings().inbox_days
            raise CommandError(
                f"{risk} Leave those out with --since {days:g}d, or add --again to have all handled anew."
            )
        started, gaps = time.monotonic(), [] if dry_run else _gaps_covered(replay.queue, filters)
        try:
            with interruptible():
                self._run(replay, None if dry_run else options["rate"], sends=not dry_run)
        except (FluError, Error, KeyboardInterrupt) as error:
            why = printable(" ".join(str(error).split())) or "Interrupted."
            if dry_run:
                raise CommandError(why) from None
            sent = counted(replay.sent, "event")
            raise CommandError(f"The replay stopped after {sent}. {why}\n{self._how_to_go_on(replay)}") from None
        self.stdout.write(printable(replay.describe(is_done=not dry_run)))
        if gaps and routing.close_gaps(gaps, older_than=time.monotonic() - started):
            self.stdout.write("That covers the gap that `flu status` reported.")

    def _run(self, replay: Replay, rate: float | None, *, sends: bool) -> None:
        size, started = min(WINDOW_EVENTS, math.ceil(rate / 10)) if rate else WINDOW_EVENTS, time.monotonic()
        progress = Progress(self.stderr, "Replayed" if sends else "Read", replay.rows.count())
        with contextlib.closing(progress), contextlib.closing(replay.steps(size, sends=sends)) as steps:
            for count in steps:
                progress.advance(count, self._how_to_go_on(replay) if sends else "")
                if rate:
                    time.sleep(max(0, started + replay.sent / rate - time.monotonic()))

    def _how_to_go_on(self, replay: Replay) -> str:
        if replay.position is None:
            return "To go on, run it again."
        return f"To go on from there, add --resume-after={replay.position}.{replay.id}{self._end}"


def _gaps_covered(queue: str, filters: Filters) -> list[str]:
    """The queue, if the replay sends all that it may have missed while the broker had lost its routing."""
    if not get_settings().keeps_history or replace(filters, since=None) != Filters():
        return []
    reach = (timezone.now() - filters.since).total_seconds() if filters.since else math.inf
    return [gap.queue for gap in routing.list_gaps() if gap.queue == queue and gap.start_age <= reach + 1]


def _place(text: str) -> tuple[Position, str]:
    position, _, replay_id = text.strip().lower().partition(".")
    with contextlib.suppress(ValueError):
        if replay_id.isascii() and replay_id.isalnum() and len(replay_id) <= 32:
            return Position.parse(position), replay_id
    raise ArgumentTypeError("copy it whole from the last line of the replay that stopped")
