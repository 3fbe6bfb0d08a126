import json
from argparse import ArgumentParser
from pathlib import Path
from typing import Any

from django.core.management.base import CommandError

from flu_django.advice import command
from flu_django.contract.breaks import find_breaks, find_widenings
from flu_django.contract.document import GENERATOR, Document, build_document
from flu_django.contract.needs import check_needs, emitters_of
from flu_django.contract.promises import Promise, lacks_limits, one_of, read_promises
from flu_django.events.printing import printable
from flu_django.management.base import Subcommand
from flu_django.operations.readable import counted


class Command(Subcommand):
    """Write an AsyncAPI document of the model events, or check this project against one."""

    def add_arguments(self, parser: ArgumentParser) -> None:
        parser.add_argument(
            "--check",
            type=Path,
            metavar="FILE",
            help="Name each change since FILE was written that would break a consumer, and exit 1 if there is one.",
        )
        parser.add_argument("--exact", action="store_true", help="With --check, also exit 1 if FILE is out of date.")
        parser.add_argument(
            "--against",
            type=Path,
            metavar="FILE",
            help="Check the replicas and subscriptions against a producer's FILE, and exit 1 if one cannot work.",
        )

    def handle(self, **options: Any) -> None:
        if options["check"] and options["against"]:
            raise CommandError(
                "--check takes this project's own file, and --against a producer's. Run one at a time.", returncode=2
            )
        if options["exact"] and not options["check"]:
            raise CommandError("--exact goes with --check FILE.", returncode=2)
        if options["check"]:
            self._check(options["check"], exact=options["exact"])
        elif options["against"]:
            self._check_against(options["against"])
        else:
            self.stdout.write(json.dumps(build_document(), indent=2))

    def _check(self, path: Path, *, exact: bool) -> None:
        rewrite = command("schema", into=str(path))
        (written, old), document = _load(path, f"Write it with {rewrite}."), build_document()
        new = read_promises(document)
        breaks, widenings = find_breaks(old, new), find_widenings(old, new)
        self._report(breaks, widenings)
        if breaks:
            count = counted(len(breaks), "change")
            raise CommandError(
                f"{count} would break a consumer of {path}. Once every consumer is ready, run {rewrite}."
            )
        self.stdout.write(f"No change would break a consumer of {path}.")
        if widenings:
            self.stdout.write(f"A consumer that stores these values may need wider columns. After that, run {rewrite}.")
        if exact and written != json.loads(json.dumps(document)):
            raise CommandError(f"{path} is out of date. Run {rewrite}.")
        if not widenings and old != new:
            self.stdout.write(f"There are harmless changes. To have them guarded too, run {rewrite}.")
        elif lacks_limits(old):
            self.stdout.write(f"The file has no lengths or digits. To have them guarded too, run {rewrite}.")

    def _check_against(self, path: Path) -> None:
        _, promises = _load(path, f"Copy it from the producer, where {command('schema')} writes it.")
        if not promises:
            raise CommandError(f"Nothing was checked: {path} has no entity. Ask the producer for a newer file.")
        verdict = check_needs(promises)
        others = ", ".join(sorted(verdict.other_emitters))
        passed_over = f" Those of other emitters were passed over: {others}." if others else ""
        if not verdict.replicas and not verdict.subscriptions:
            emitters = printable(one_of(emitters_of(promises)))
            raise CommandError(
                f"Nothing was checked: no replica or subscription takes the events in {path}, whose emitter is "
                f"{emitters}.{passed_over} Check the file, and the spelling of emitter=."
            )
        errors = [each.sentence for each in verdict.problems if each.is_error]
        self._report(errors, [each.sentence for each in verdict.problems if not each.is_error])
        checked = f"{counted(verdict.replicas, 'replica')} and {counted(verdict.subscriptions, 'subscription')}"
        self.stdout.write(f"Checked {checked} against {path}.{passed_over}")
        if verdict.replicas and lacks_limits(promises):
            self.stdout.write("The file has no lengths or digits. To have them checked, ask for a newer one.")
        if errors:
            raise CommandError(f"{counted(len(errors), 'thing')} cannot work with the events in {path}.")

    def _report(self, errors: list[str], warnings: list[str]) -> None:
        for sentence in errors:
            self.stdout.write(printable(sentence))
        for sentence in warnings:
            self.stdout.write(f"Warning: {printable(sentence)}", self.style.WARNING)


def _load(path: Path, way_out: str) -> tuple[Document, dict[str, Promise]]:
    cause = "it is not as `flu schema` writes it"
    try:
        document = json.loads(path.read_bytes())  # As bytes, so that a BOM and PowerShell's UTF-16 are understood.
        if document["x-generator"] == GENERATOR:
            return document, read_promises(document)
    except OSError as error:
        cause = error.strerror or str(error)
    except (json.JSONDecodeError, UnicodeError) as error:
        cause = f"it is not JSON: {error}"
    except (LookupError, TypeError, AttributeError, ValueError, RecursionError):
        pass
    raise CommandError(f"Cannot check against {path} ({cause}). {way_out}", returncode=2)
