import contextlib
from argparse import ArgumentParser
from collections.abc import Iterator
from typing import Any

from flu_django.advice import command
from flu_django.broker.families import open_queue
from flu_django.broker.protocol import QueueLink
from flu_django.conf import get_settings, require_enabled
from flu_django.consumers.handlers import subscriptions
from flu_django.consumers.intake import prefetch
from flu_django.consumers.queue import bindings
from flu_django.consumers.queue.lag import count_queued
from flu_django.consumers.queue.table import DeferredTable
from flu_django.db.tables import own_rows, require_tables
from flu_django.delivery import routing
from flu_django.events.printing import printable
from flu_django.management.base import Subcommand
from flu_django.models.consumers import QueueBinding, QueuePrefetch, Route
from flu_django.models.deferred import DeferredEvent
from flu_django.operations.readable import counted


class Command(Subcommand):
    """Create the queues and bindings that the handlers need, so that events are kept before a consumer runs."""

    def add_arguments(self, parser: ArgumentParser) -> None:
        parser.add_argument(
            "--prune", action="store_true", help="Also remove the bindings of ours that no handler wants any more."
        )
        parser.add_argument(
            "--lower-prefetch",
            action="store_true",
            help="Let workers use a lowered prefetch before their queue is empty. That puts the order at risk.",
        )
        parser.add_argument(
            "--accept-gaps",
            action="store_true",
            help="Stop reporting that a queue or the exchange was lost.",
        )
        parser.add_argument("--dry-run", action="store_true", help="Say what would change, and change nothing.")

    def handle(self, **options: Any) -> None:
        require_enabled()
        tables_by_flag = {"prune": DeferredEvent, "lower_prefetch": QueuePrefetch}
        require_tables(QueueBinding, Route, *(table for flag, table in tables_by_flag.items() if options[flag]))
        if options["dry_run"]:
            self._foretell(options)
            return
        if not subscriptions.registry:
            self.stdout.write("No queue has a handler, so there is nothing to declare.")
        bindings.record(subscriptions.registry, get_settings())
        for queue in sorted(subscriptions.registry):
            with _opened(queue) as link:
                routing.note(bindings.declare(link), get_settings())
            self.stdout.write(f"Declared {queue!r} with {counted(len(subscriptions.patterns(queue)), 'binding')}.")
            if options["lower_prefetch"] and prefetch.lower(queue):
                self.stdout.write(f"Lowered the prefetch of {queue!r} to {prefetch.wanted(queue)}.")
        for binding in bindings.unwanted_bindings():
            subject = _describe(binding)
            if options["prune"]:
                with _opened(binding.queue) as link:
                    bindings.unbind(link, binding)
                DeferredTable(binding.queue).recheck_deploys()
            self.stdout.write(f"Unbound {subject}." if options["prune"] else f"--prune would unbind {subject}.")
        if options["prune"]:
            self._defer_leftovers()
        if options["accept_gaps"]:
            self.stdout.write(f"Accepted {counted(routing.close_gaps(), 'gap')}.")

    def _defer_leftovers(self) -> None:
        """So that `flu deferred` can reach the rows of queues that are gone, whichever run has unbound those."""
        bound = set(own_rows(QueueBinding).values_list("queue", flat=True))
        for queue, count in sorted(count_queued().items()):
            if queue not in bound:
                (table := DeferredTable(queue)).defer_queued()
                table.mark_all_firsts()
                way_out = command("deferred", "park", "--queue", queue)
                self.stdout.write(f"Deferred {counted(count, 'event')} of {queue!r}. To park them, run {way_out}.")

    def _foretell(self, options: dict[str, Any]) -> None:
        for queue in sorted(subscriptions.registry):
            self.stdout.write(f"Would declare {queue!r} with {counted(len(subscriptions.patterns(queue)), 'binding')}.")
        for binding in bindings.unwanted_bindings():
            self.stdout.write(f"--prune would unbind {_describe(binding)}.")
        if options["accept_gaps"]:
            self.stdout.write(f"Would accept {counted(len(routing.list_gaps()), 'gap')}.")


def _describe(binding: QueueBinding) -> str:
    return printable(f"{binding.queue!r} from {binding.pattern!r}")


@contextlib.contextmanager
def _opened(queue: str) -> Iterator[QueueLink]:
    with contextlib.closing(open_queue(get_settings().broker_urls, get_settings(), queue)) as link:
        yield link
