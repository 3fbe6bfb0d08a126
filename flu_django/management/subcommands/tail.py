import contextlib
import itertools
import json
from argparse import ArgumentParser
from typing import Any

from flu_django.broker.protocol import Sighting
from flu_django.conf import get_settings
from flu_django.events import wire
from flu_django.events.printing import printable
from flu_django.exceptions import InvalidEventError
from flu_django.management.base import Subcommand
from flu_django.management.terminal import interruptible, positive_count, until_pipe_closes
from flu_django.operations.readable import format_event
from flu_django.operations.tailing import follow


class Command(Subcommand):
    """Print events as they flow, without taking them from any queue."""

    def add_arguments(self, parser: ArgumentParser) -> None:
        parser.add_argument(
            "pattern",
            nargs="?",
            default="#",
            metavar="PATTERN",
            help="A topic pattern such as 'new.shop.manual.*', or without dots a part of the name, such as order.",
        )
        parser.add_argument("--json", action="store_true", help="Print each event's body, one a line.")
        parser.add_argument("--limit", type=positive_count, help="Exit after this many events.")

    def handle(self, **options: Any) -> None:
        if get_settings().mandatory:
            self._note("MANDATORY is on: while this runs, an event that only it receives counts as delivered.")
        sightings = follow(options["pattern"], self._note)
        with (
            contextlib.suppress(KeyboardInterrupt),
            until_pipe_closes(),
            interruptible(),
            contextlib.closing(sightings),
        ):
            for sighting in itertools.islice(sightings, options["limit"]):
                self._show(sighting, as_json=options["json"])

    def _show(self, sighting: Sighting, *, as_json: bool) -> None:
        try:
            event = wire.decode(sighting.body)
        except InvalidEventError as error:
            self._note(f"Skipped {len(sighting.body):,} bytes sent to {sighting.routing_key!r}. {error}")
            return
        if as_json:
            self.stdout.write(json.dumps(wire.parse(sighting.body), separators=(",", ":")))
        else:
            self.write_event(format_event(event))
        self.stdout.flush()

    def _note(self, text: str) -> None:
        self.stderr.write(printable(text), style_func=str)
