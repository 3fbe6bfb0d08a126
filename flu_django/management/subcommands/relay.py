from argparse import ArgumentParser
from typing import Any

from flu_django.advice import LEAVE_MEMORY
from flu_django.conf import get_settings, require_enabled
from flu_django.delivery.relay import make_relays
from flu_django.exceptions import ConfigurationError
from flu_django.history import pruning
from flu_django.management.serving import WorkerCommand


class Command(WorkerCommand):
    """Publish every event that waits in the outbox, in the place of the application's own processes.

    Run two or more: for each database one is active, and the others stand by.
    """

    def add_arguments(self, parser: ArgumentParser) -> None:
        parser.add_argument("--once", action="store_true", help="Publish what waits now, and exit.")
        parser.add_argument(
            "--database",
            action="append",
            type=str.strip,
            metavar="ALIAS",
            help="May be repeated. Default: every database that has an outbox.",
        )
        super().add_arguments(parser)

    def handle(self, **options: Any) -> None:
        require_enabled()
        if get_settings().in_memory and not options["once"]:
            raise ConfigurationError(
                "Under memory:// each process relays its own events, and a relay would take them where nobody reads. "
                f"{LEAVE_MEMORY}"
            )
        relays = make_relays(options["database"] or (), options["priority"], once=options["once"])
        self.serve(relays, options, {} if options["once"] else pruning.pruners())
