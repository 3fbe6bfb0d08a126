"""Commands for use in a message. What stands between the backticks can be pasted into a shell as it is."""

import shlex

from flu_django.events.printing import printable


def command(*arguments: str) -> str:
    """A subcommand of `flu`, with every argument that it needs."""
    return manage("flu", *arguments)


def manage(*arguments: str) -> str:
    return f"`python manage.py {printable(shlex.join(arguments))}`"


def migrate_command(alias: str) -> str:
    return manage("migrate", "flu_django", "--database", alias)
