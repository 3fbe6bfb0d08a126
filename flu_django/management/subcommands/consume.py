from argparse import ArgumentParser
from typing import Any

from flu_django.advice import LEAVE_MEMORY
from flu_django.conf import get_settings, require_enabled
from flu_django.consumers.consumer import DEFAULT_THREADS, Consumer
from flu_django.consumers.handlers import subscriptions
from flu_django.consumers.queue.lag import list_queues
from flu_django.history import pruning
from flu_django.management import reloading
from flu_django.management.serving import WorkerCommand
from flu_django.management.terminal import positive_count


class Command(WorkerCommand):
    """Hand the events of queues to their handlers."""

    def add_arguments(self, parser: ArgumentParser) -> None:
        parser.add_argument("queues", nargs="*", metavar="QUEUE", help="Default: every queue that has a handler.")
        parser.add_argument(
            "--threads",
            type=positive_count,
            metavar="N",
            help=f"Handler threads, which all queues share. Default: {DEFAULT_THREADS}, or the largest concurrency.",
        )
        ending = parser.add_mutually_exclusive_group()
        ending.add_argument("--once", action="store_true", help="Handle the events that are due, and exit.")
        ending.add_argument("--reload", action="store_true", help="Start again when the code changes. For development.")
        super().add_arguments(parser)

    def handle(self, **options: Any) -> None:
        if reloading.is_watcher(options["reload"]):
            reloading.Watcher(self.stdout.write).run()
            return
        if options["reload"]:
            reloading.end_with_watcher()
        require_enabled()
        queues = list(dict.fromkeys(map(subscriptions.find_queue, options["queues"]))) or subscriptions.known_queues()
        if get_settings().in_memory:
            self.stderr.write(f"memory:// brings no events from other processes. {LEAVE_MEMORY}")
        consumer = Consumer(queues, options["priority"], options["threads"], once=options["once"])
        self.serve(consumer.loops, options, consumer.pruners | pruning.pruners())
        if options["once"]:
            self._tell_what_is_left(queues)

    def _tell_what_is_left(self, names: list[str]) -> None:
        for queue in list_queues():
            if queue.name in names and queue.paused:
                self.stdout.write(f"Queue {queue.name!r} is paused, so its events were left.")
            elif queue.name in names and queue.deferred:
                self.stdout.write(f"Deferred in {queue.name!r}, and not due yet: {queue.deferred}.")
