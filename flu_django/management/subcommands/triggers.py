from argparse import ArgumentParser
from typing import Any

from django.core.management.base import CommandError
from django.db import connections

from flu_django.capture.triggers.installing import LOCK_SECONDS, Difference, compare, compare_with_none, mend
from flu_django.conf import require_enabled
from flu_django.events.printing import printable
from flu_django.management.base import Subcommand
from flu_django.operations.triggers import explain, trigger_databases


class Command(Subcommand):
    """Install, remove or check the triggers of trigger capture. `migrate` installs them by itself."""

    def add_arguments(self, parser: ArgumentParser) -> None:
        parser.add_argument(
            "action",
            choices=["install", "remove", "check"],
            type=str.lower,
            help="install makes them match the models, remove drops them all, and check exits with 1 if they differ.",
        )
        parser.add_argument("--database", action="append", help="Only this one. May be given more than once.")
        parser.add_argument("--sql", "--dry-run", action="store_true", help="Print the statements, and run none.")

    def handle(self, **options: Any) -> None:
        if (action := options["action"]) != "remove":
            require_enabled()
        problems = []
        for alias in _chosen(options["database"]):
            differences = (compare_with_none if action == "remove" else compare)(connections[alias])
            if options["sql"]:
                self._print(alias, differences)
            elif action != "check":
                self._mend(alias, differences)
            differences = [difference for difference in differences if difference.is_reported]
            problems += [explain(alias, each) for each in differences if action == "check" or each.obstacle]
            if not (differences or options["sql"]):
                state = "There are no triggers" if action == "remove" else "The triggers are current"
                self.stdout.write(f"{state} on database {alias!r}.")
        if problems:
            raise CommandError("\n".join(f"{printable(text)}\n  {advice}" for text, advice in problems))

    def _print(self, alias: str, differences: list[Difference]) -> None:
        self.stdout.write(f"-- Database {alias!r}")
        for difference in filter(lambda difference: difference.statements, differences):
            for statement in ("BEGIN", f"SET LOCAL lock_timeout = '{LOCK_SECONDS}s'", *difference.statements, "COMMIT"):
                self.stdout.write(f"{statement};")

    def _mend(self, alias: str, differences: list[Difference]) -> None:
        for difference in differences:
            mend(connections[alias], difference)
            if difference.statements and difference.is_reported:
                self.stdout.write(printable(difference.report))


def _chosen(given: list[str] | None) -> list[str]:
    if not (possible := trigger_databases()):
        raise CommandError("Triggers need PostgreSQL, and no database with an outbox is one.")
    for alias in given or ():
        if alias not in possible:
            raise CommandError(
                f"{alias!r} is no PostgreSQL database with an outbox. Choose from: {', '.join(possible)}."
            )
    return given or possible
