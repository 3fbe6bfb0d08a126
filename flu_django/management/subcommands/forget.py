import contextlib
from argparse import ArgumentParser, ArgumentTypeError
from collections import Counter
from typing import Any

from django.core.management.base import CommandError

from flu_django.conf import get_settings
from flu_django.events.printing import printable
from flu_django.history.forgetting import Erasure
from flu_django.management.base import Subcommand
from flu_django.management.terminal import Progress, interruptible, table, until_pipe_closes
from flu_django.operations.readable import counted

_KEPT = "Only what must still delete or anonymize a copy stays, with no values but those that the row has now: {}."
_BROKER = "The broker's queues. Their events are handled as usual."
_OUT_OF_REACH = [
    "Other services, with their copies and their own tables. Run this same command in each.",
    "Backups, logs, and whatever events of other keys say, such as the user in their metadata.",
]


class Command(Subcommand):
    """Erase every stored event of these keys. What has yet to delete or anonymize a copy stays, without their data."""

    def add_arguments(self, parser: ArgumentParser) -> None:
        parser.add_argument("keys", nargs="+", type=_key, metavar="KEY", help="Such as customer:7.")
        parser.add_argument(
            "--related", action="store_true", help="Also the rows that point at these, and those that point at them."
        )
        parser.add_argument("--emitter", type=str.strip, help="Only this emitter's, where a project has several.")
        parser.add_argument("--dry-run", action="store_true", help="Count the events, and erase nothing.")
        parser.add_argument(
            "--list-keys", action="store_true", help="Print the keys too, so that you can give them to another service."
        )

    def handle(self, **options: Any) -> None:
        with contextlib.closing(Progress(self.stderr, "Went through")) as progress:
            erasure = Erasure(options["keys"], options["emitter"], progress.advance)
            try:
                with interruptible():
                    if options["related"]:
                        erasure.add_related()
                    erasure.erase(dry_run=options["dry_run"])
            except KeyboardInterrupt:
                erased = counted(0 if options["dry_run"] else erasure.erased.total(), "event")
                raise CommandError(f"Stopped with {erased} erased. Run it again to go on.") from None
        with until_pipe_closes():
            if options["list_keys"]:
                self._list_keys(erasure)
            self._report(erasure, "Would erase" if options["dry_run"] else "Erased")
        problems = [f"Cannot follow {field}, since {why}." for field, why in sorted(erasure.not_followed.items())]
        if problems:
            problems.append("Rows that pointed here in that way may be left. Find them, and give their keys too.")
        problems += [
            f"An overtaken update of {key} is not kept, and may have been the one to anonymize a copy. Check that copy."
            for key in sorted(erasure.in_doubt)
        ]
        if erasure.in_hand:
            kept = counted(len(erasure.in_hand), "event")
            problems.append(f"Kept {kept} that a worker has in hand. Run this again, or pause the queue first.")
        if problems:
            raise CommandError("\n".join(map(printable, problems)))

    def _list_keys(self, erasure: Erasure) -> None:
        self.stdout.write("Keys:")
        for keys in erasure.levels:
            for key in sorted(keys):
                self.stdout.write(f"  {printable(key)}")

    def _report(self, erasure: Erasure, verb: str) -> None:
        if related := Counter(key.partition(":")[0] for keys in erasure.levels[1:] for key in keys):
            counts = ", ".join(f"{count:,} of {entity}" for entity, count in related.items())
            self.stdout.write(printable(f"Related rows: {counts}."))
        self.stdout.write(f"{verb} {counted(erasure.erased.total(), 'event')}.\n\n")
        self.stdout.write(table(["table", "events"], [[name, f"{count:,}"] for name, count in erasure.erased.items()]))
        if erasure.kept:
            self.stdout.write(f"\n{_KEPT.format(counted(len(erasure.kept), 'waiting event'))}")
        elif not erasure.erased.total():
            self.stdout.write("\nA key must match exactly, in its letter case too, and looks like customer:7.")
        self.stdout.write("\nOut of this command's reach:")
        for place in _OUT_OF_REACH if get_settings().in_database else [_BROKER, *_OUT_OF_REACH]:
            self.stdout.write(f"- {place}")


def _key(text: str) -> str:
    if not text.strip():
        raise ArgumentTypeError("a key cannot be empty; give one such as customer:7")
    return text
