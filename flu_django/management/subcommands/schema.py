import json
from argparse import ArgumentParser
from pathlib import Path
from typing import Any

from django.core.management.base import CommandError

from flu_django.contract.breaks import Promise, find_breaks, read_promises
from flu_django.contract.document import GENERATOR, build_document
from flu_django.events.printing import printable
from flu_django.management.base import Subcommand
from flu_django.operations.readable import counted


class Command(Subcommand):
    """Write an AsyncAPI document of the model events, or check the models against an earlier one."""

    def add_arguments(self, parser: ArgumentParser) -> None:
        parser.add_argument(
            "--check",
            type=Path,
            metavar="FILE",
            help="Name each change since FILE was written that would break a consumer, and exit 1 if there is one.",
        )

    def handle(self, **options: Any) -> None:
        document = build_document()
        if (path := options["check"]) is None:
            self.stdout.write(json.dumps(document, indent=2))
            return
        old, new = _load(path), read_promises(document)
        rewrite = f"manage.py flu schema > {path}"
        if breaks := find_breaks(old, new):
            for sentence in breaks:
                self.stdout.write(printable(sentence))
            count = counted(len(breaks), "change")
            raise CommandError(
                f"{count} would break a consumer of {path}. Once every consumer is ready, run: {rewrite}"
            )
        self.stdout.write(f"No change would break a consumer of {path}.")
        if old != new:
            self.stdout.write(f"There are harmless changes. To have them guarded too, run: {rewrite}")


def _load(path: Path) -> dict[str, Promise]:
    cause = "it is not as `flu schema` writes it"
    try:
        document = json.loads(path.read_bytes())  # As bytes, so that a BOM and PowerShell's UTF-16 are understood.
        if document["x-generator"] == GENERATOR:
            return read_promises(document)
    except OSError as error:
        cause = error.strerror or str(error)
    except (json.JSONDecodeError, UnicodeError) as error:
        cause = f"it is not JSON: {error}"
    except (LookupError, TypeError, AttributeError, ValueError, RecursionError):
        pass
    raise CommandError(
        f"Cannot check against {path} ({cause}). Write it with: manage.py flu schema > {path}", returncode=2
    )
