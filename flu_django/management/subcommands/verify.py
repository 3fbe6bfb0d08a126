import contextlib
import json
from argparse import ArgumentParser
from dataclasses import asdict
from typing import Any

from django.core.management.base import CommandError
from django.db import router

from flu_django.advice import command
from flu_django.broker.families import open_tap
from flu_django.broker.protocol import Tap
from flu_django.capture.build.entities import Entity
from flu_django.conf import get_settings, require_enabled
from flu_django.db.tables import require_tables
from flu_django.events.printing import printable
from flu_django.management.base import Subcommand
from flu_django.management.entities import find_entity
from flu_django.management.terminal import Progress, interruptible, positive_rate, queue_name, table, until_pipe_closes
from flu_django.models.replicas import Verification
from flu_django.operations.brokers import no_such_queue, queue_exists
from flu_django.operations.readable import counted, format_value
from flu_django.replicas.verification.comparing import Comparison
from flu_django.replicas.verification.results import KINDS, Result

_LISTED = 50


class Command(Subcommand):
    """Compare models with their replicas behind a queue, through the broker. Exit 1 if they differ."""

    def add_arguments(self, parser: ArgumentParser) -> None:
        parser.add_argument("models", nargs="+", metavar="MODEL", help="The source's, such as shop.Product.")
        parser.add_argument("--queue", type=queue_name, required=True, help="The one that the replicas are kept from.")
        parser.add_argument("--repair", action="store_true", help="Send what differs, and remove what is left over.")
        parser.add_argument("--dry-run", action="store_true", help="Show what --repair would mend, and mend nothing.")
        parser.add_argument("--rate", type=positive_rate, metavar="N", help="Read at most N rows a second.")
        parser.add_argument(
            "--timeout",
            type=positive_rate,
            default=60.0,
            metavar="SECONDS",
            help="How long to wait for each answer. Default: %(default)g.",
        )
        parser.add_argument("--json", action="store_true", help="Print one JSON object.")

    def handle(self, **options: Any) -> None:
        require_enabled()
        options["repair"] = repair = options["repair"] and not options["dry_run"]
        settings, queue = get_settings(), options["queue"]
        entities = list(dict.fromkeys(map(find_entity, options["models"])))
        require_tables(Verification)
        if not queue_exists(queue):
            raise CommandError(no_such_queue(queue))
        results = []
        try:
            with interruptible(), open_tap(settings) as tap:
                for entity in entities:
                    results.append(result := self._compare(entity, tap, options))
                    if not options["json"]:
                        with until_pipe_closes():
                            self._show(result, repair)
        except KeyboardInterrupt:
            raise CommandError("Interrupted. What was repaired stays so, and it is safe to run this again.") from None
        failed = [result for result in results if result.unrepaired or (result.sequences_fell and not repair)]
        if options["json"]:
            self.stdout.write(json.dumps({"ok": not failed, "queue": queue, "models": list(map(_to_json, results))}))
        if failed:
            way_out = (
                "Add --repair to mend that." if not options["dry_run"] else "--repair mends that, without --dry-run."
            )
            if repair:
                parked, deferred = (command(kind, "list", "--queue", queue) for kind in ("parked", "deferred"))
                way_out = f"In the replica's project, {parked} and {deferred} may say why."
            raise CommandError(f"The replica of {', '.join(each.model for each in failed)} differs. {way_out}")

    def _compare(self, entity: Entity, tap: Tap, options: dict[str, Any]) -> Result:
        total = entity.model._base_manager.using(router.db_for_write(entity.model)).count()
        with contextlib.closing(Progress(self.stderr, "Compared", total, "rows")) as progress:
            chosen = {name: options[name] for name in ("repair", "rate", "timeout")}
            return Comparison(entity, tap, options["queue"], progress.advance, **chosen).run()

    def _show(self, result: Result, repair: bool) -> None:
        heading = printable(f"{result.model} and its replica {result.replica}: {counted(result.rows, 'row')}")
        if found := [f"{count:,} {kind.replace('_', ' ')}" for kind in KINDS if (count := getattr(result, kind))]:
            self.stdout.write(self.style.ERROR(f"{heading}, {', '.join(found)}."))
            rows = [
                [format_value(each.key), each.kind.replace("_", " "), ", ".join(each.fields)]
                + (["yes" if each.repaired else "no"] if repair else [])
                for each in result.differences[:_LISTED]
            ]
            self.stdout.write(table(["key", "problem", "fields", *(["repaired"] if repair else [])], rows))
            if (more := result.found - len(rows)) > 0:
                self.stdout.write(f"And {more:,} more. --json names the first {len(result.differences):,}.")
        else:
            self.stdout.write(self.style.SUCCESS(f"{heading}, all equal."))
        if result.repaired:
            self.stdout.write(self.style.SUCCESS(f"Repaired {counted(result.repaired, 'row')}."))
        for remark in _remarks(result, repair):
            self.stdout.write(self.style.WARNING(printable(remark)))


def _remarks(result: Result, repair: bool) -> list[str]:
    remarks = [
        f"{result.model} sends no field for {result.replica}.{name}. In the replica's fields, map it to the source's "
        "name, or to None."
        for name in result.not_sent
    ]
    if result.not_compared:
        remarks.append(f"Not compared, being masked or auto_now at the source: {', '.join(result.not_compared)}.")
    if result.changing:
        remarks.append(f"{counted(result.changing, 'row')} kept changing while being compared.")
    if result.sequences_fell:
        outcome = "They have now been raised." if repair else "Until --repair raises them, it ignores some events."
        remarks.append(f"The replica has seen higher sequences than this source gives, as after a restore. {outcome}")
    return remarks


def _to_json(result: Result) -> dict[str, Any]:
    return asdict(result) | {"differences": [each._asdict() for each in result.differences]}
