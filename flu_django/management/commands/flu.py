import pkgutil
from argparse import SUPPRESS
from importlib import import_module
from typing import Any

from django.core.management.base import BaseCommand, CommandError, CommandParser
from django.db import Error

from flu_django import advice
from flu_django.db.errors import first_line
from flu_django.exceptions import FluError
from flu_django.management import reloading, subcommands
from flu_django.management.base import Subcommand


def _load(name: str) -> type[Subcommand]:
    command: type[Subcommand] = import_module(f"{subcommands.__name__}.{name}").Command
    return command


class _SubcommandParser(CommandParser):
    """Takes Django's own flags too, since people type them last."""

    def __init__(self, **options: Any) -> None:
        super().__init__(**options)
        hidden: dict[str, Any] = {"default": SUPPRESS, "help": SUPPRESS}
        self.add_argument("-v", "--verbosity", type=int, choices=range(4), **hidden)
        for flag in ("--settings", "--pythonpath"):
            self.add_argument(flag, **hidden)
        for flag in ("--traceback", "--no-color", "--force-color"):
            self.add_argument(flag, action="store_true", **hidden)


class Command(BaseCommand):
    help = "Publish, consume and look after events."
    requires_system_checks = []

    def add_arguments(self, parser: CommandParser) -> None:
        choices = parser.add_subparsers(
            dest="subcommand", required=True, metavar="SUBCOMMAND", parser_class=_SubcommandParser
        )
        for module in pkgutil.iter_modules(subcommands.__path__):
            command = _load(module.name)
            summary = (command.__doc__ or "").partition("\n")[0]
            command(self).add_arguments(choices.add_parser(module.name, help=summary, description=command.__doc__))

    def handle(self, *args: Any, subcommand: str, **options: Any) -> None:
        command = _load(subcommand)(self)
        if command.needs_checks and not reloading.is_watcher(options.get("reload", False)):
            self.check(tags=["flu_django"])
        try:
            command.handle(**options)
        except FluError as error:
            raise CommandError(str(error)) from error
        except Error as error:
            way_out = (
                f"If a table is missing, run {advice.manage('migrate')}. {advice.command('doctor')} checks the rest."
            )
            raise CommandError(f"The database failed ({first_line(error)}). {way_out}") from error
