from typing import Any

from django.core.management.base import CommandError

from flu_django.events.printing import printable
from flu_django.management.base import Subcommand
from flu_django.operations.doctor import examine
from flu_django.operations.readable import counted


class Command(Subcommand):
    """Try the settings, the databases and each broker, and say how to fix what fails."""

    needs_checks = False

    def handle(self, **options: Any) -> None:
        styles = {"ok": self.style.SUCCESS, "warning": self.style.WARNING, "failure": self.style.ERROR}
        failures = 0
        for level, subject, text, fix in examine():
            failures += level == "failure"
            self.stdout.write(f"{styles.get(level, str)(level.ljust(8))}{subject:<12}{printable(text)}")
            if fix:
                self.stdout.write(f"{'':<20}{printable(fix)}")
        if failures:
            raise CommandError(f"{counted(failures, 'check')} failed.")
