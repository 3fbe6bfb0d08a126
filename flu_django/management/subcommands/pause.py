from argparse import ArgumentParser
from typing import Any

from flu_django.consumers.queue import lag, pausing
from flu_django.management.base import Subcommand


class Command(Subcommand):
    """Have every worker stop handling a queue's events, until `flu resume`."""

    def add_arguments(self, parser: ArgumentParser) -> None:
        parser.add_argument("queue", metavar="QUEUE")

    def handle(self, **options: Any) -> None:
        queue = lag.find_queue(options["queue"])
        self.stdout.write(f"Paused {queue!r}." if pausing.pause(queue) else f"{queue!r} is paused already.")
