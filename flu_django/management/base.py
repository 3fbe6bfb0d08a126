"""What every subcommand of `manage.py flu` starts from."""

from argparse import ArgumentParser
from typing import Any

from django.core.management.base import BaseCommand


class Subcommand:
    """Its docstring is its help."""

    # False for one that must run although the project fails `check`.
    needs_checks = True

    def __init__(self, parent: BaseCommand) -> None:
        self.stdout = parent.stdout
        self.stderr = parent.stderr
        self.style = parent.style
        self.owns_process: bool = getattr(parent, "_called_from_command_line", False)

    def add_arguments(self, parser: ArgumentParser) -> None:
        pass

    def handle(self, **options: Any) -> None:
        raise NotImplementedError

    def write_event(self, text: str) -> None:
        """In colours, given what `format_event` made of it."""
        heading, *details = text.split("\n")
        styles = {"+": self.style.SUCCESS, "-": self.style.ERROR, "~": self.style.WARNING}
        lines = [styles.get(line.lstrip()[:1], str)(line) for line in details]
        self.stdout.write("\n".join([self.style.MIGRATE_HEADING(heading), *lines]))
