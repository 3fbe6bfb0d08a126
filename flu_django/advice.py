"""What messages tell their reader to do. A command between backticks can be pasted into a shell as it is."""

import shlex

from flu_django.events.printing import printable

# For whoever finds that memory:// reaches no other process.
LEAVE_MEMORY = "Leave BROKER_URL out, and the queues are kept in your database."


def command(*arguments: str, into: str = "") -> str:
    """A subcommand of `flu`, with every argument that it needs. `into` names a file for its output."""
    return manage("flu", *arguments, into=into)


def manage(*arguments: str, into: str = "") -> str:
    line = shlex.join(arguments) + (f" > {shlex.quote(into)}" if into else "")
    return f"`python manage.py {printable(line)}`"


def migrate_command(alias: str) -> str:
    return manage("migrate", "flu_django", "--database", alias)
