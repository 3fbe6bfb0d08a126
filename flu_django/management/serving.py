"""What `flu relay` and `flu consume` share: their flags, their log, and how they end."""

import contextlib
import logging
import os
import threading
from argparse import ArgumentParser, ArgumentTypeError
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from django.core.management.base import CommandError

from flu_django.conf import get_settings
from flu_django.db.errors import first_line
from flu_django.delivery.process import shut_down, stop_sending
from flu_django.exceptions import FluError
from flu_django.management import metrics
from flu_django.management.base import Subcommand
from flu_django.workers import drain, probe, pruning
from flu_django.workers.pruning import Pruner

logger = logging.getLogger("flu_django")

_MAX_PRIORITY = 2**31 - 1
_EXIT_SECONDS = 0.5


class WorkerCommand(Subcommand):
    """Its `handle` builds the work loops with `options["priority"]`, and calls `serve`."""

    def add_arguments(self, parser: ArgumentParser) -> None:
        parser.add_argument(
            "--priority", type=_priority, default=0, metavar="N", help="The highest is preferred. Default: 0."
        )
        parser.add_argument(
            "--probe",
            type=metrics.parse_address,
            metavar="[HOST:]PORT",
            help="Answer liveness probes over HTTP. HOST is 127.0.0.1 unless given.",
        )
        metrics.add_argument(parser)

    def serve(self, loops: Sequence[drain.WorkLoop], options: dict[str, Any], pruners: Mapping[str, Pruner]) -> None:
        """Run until stopped. Raises CommandError, for exit status 1, after a failure or with events stranded."""
        metrics.serve(options["metrics"])
        with contextlib.ExitStack() as stack:
            stack.enter_context(self._showing_the_log(options.get("verbosity", 1)))
            if options["probe"]:
                stack.enter_context(probe.answering(options["probe"], {loop.worker for loop in loops}))
            stack.enter_context(pruning.in_the_background(pruners))
            # Under --reload one Ctrl-C arrives twice, from the terminal and from the watcher, which does the counting.
            report = drain.serve(loops, get_settings().shutdown_timeout, second_signal_exits=not options.get("reload"))
            (shut_down if self.owns_process else stop_sending)(deadline=report.deadline)
            problems = [
                f"Stranded in {name!r}: {count}. They will be delivered again."
                for name, count in sorted(report.stranded.items())
            ]
            if isinstance(report.failure, FluError):
                problems.insert(0, str(report.failure))
            elif report.failure:
                logger.error("A work loop failed.", exc_info=report.failure)
                problems.insert(0, f"Stopped by {first_line(report.failure)}")
        if problems and self.owns_process:
            _exit_soon()
        if problems:
            raise CommandError("\n".join(problems)) from report.failure

    @contextlib.contextmanager
    def _showing_the_log(self, verbosity: int) -> Iterator[None]:
        """Where the project's LOGGING has no place for our lines, they go to standard error."""
        if logger.hasHandlers():
            yield
            return
        handler, level = logging.StreamHandler(), logger.level
        handler.setFormatter(logging.Formatter("%(asctime)s %(levelname)s %(message)s"))
        logger.addHandler(handler)
        logger.setLevel(level or (logging.INFO if verbosity else logging.WARNING))
        try:
            yield
        finally:
            logger.removeHandler(handler)
            logger.setLevel(level)


def _exit_soon() -> None:
    """Before it exits, Python waits for the threads of a stuck async handler, and for any of a handler's own."""
    watchdog = threading.Timer(_EXIT_SECONDS, os._exit, [1])
    watchdog.daemon = True
    watchdog.start()


def _priority(text: str) -> int:
    with contextlib.suppress(ValueError):
        if abs(priority := int(text)) <= _MAX_PRIORITY:
            return priority
    raise ArgumentTypeError(f"give a whole number from -{_MAX_PRIORITY} to {_MAX_PRIORITY}")
