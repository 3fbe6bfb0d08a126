import pkgutil
from importlib import import_module
from typing import Any

from django.core.management.base import BaseCommand, CommandError, CommandParser

from flu_django.exceptions import FluError
from flu_django.management import subcommands


def _load(name: str) -> type[subcommands.Subcommand]:
    command: type[subcommands.Subcommand] = import_module(f"{subcommands.__name__}.{name}").Command
    return command


class Command(BaseCommand):
    help = "Publish, consume and look after events."
    requires_system_checks = []

    def add_arguments(self, parser: CommandParser) -> None:
        choices = parser.add_subparsers(dest="subcommand", required=True, metavar="SUBCOMMAND")
        for module in pkgutil.iter_modules(subcommands.__path__):
            command = _load(module.name)
            summary = (command.__doc__ or "").partition("\n")[0]
            command(self).add_arguments(choices.add_parser(module.name, help=summary, description=command.__doc__))

    def handle(self, *args: Any, subcommand: str, **options: Any) -> None:
        command = _load(subcommand)(self)
        if command.needs_checks:
            self.check(tags=["flu_django"])
        try:
            command.handle(**options)
        except FluError as error:
            raise CommandError(str(error)) from error
