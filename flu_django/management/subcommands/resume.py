from argparse import ArgumentParser
from typing import Any

from flu_django.consumers.queue import lag, pausing
from flu_django.management.base import Subcommand


class Command(Subcommand):
    """Let the workers handle a paused queue's events again."""

    def add_arguments(self, parser: ArgumentParser) -> None:
        parser.add_argument("queue", metavar="QUEUE")

    def handle(self, **options: Any) -> None:
        queue = lag.find_queue(options["queue"])
        self.stdout.write(f"Resumed {queue!r}." if pausing.resume(queue) else f"{queue!r} is not paused.")
