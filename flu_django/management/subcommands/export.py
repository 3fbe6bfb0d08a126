import json
import math
import shlex
import time
from argparse import ArgumentParser, ArgumentTypeError
from typing import Any

from django.core.exceptions import FieldError, ValidationError
from django.core.management.base import CommandError
from django.db import Error, connections
from django.db.models import BooleanField, JSONField, Model
from django.db.models.sql import Query
from tqdm import tqdm

from flu_django.advice import command
from flu_django.capture.build.entities import Entity
from flu_django.capture.export import PAGE_SIZE, Export
from flu_django.conf import require_enabled
from flu_django.consumers.handlers import subscriptions
from flu_django.delivery.pending import interceptors
from flu_django.events.event import ENTITY_CHANGE
from flu_django.exceptions import FluError, OutageError
from flu_django.management.base import Subcommand
from flu_django.management.entities import find_entity
from flu_django.management.terminal import interruptible, positive_rate, queue_name
from flu_django.operations.brokers import no_such_queue, queue_exists

_WORDS = {"true": True, "false": False}


class Command(Subcommand):
    """Send existing rows, and their many-to-many links, as replayed creates."""

    def add_arguments(self, parser: ArgumentParser) -> None:
        parser.add_argument("models", nargs="+", metavar="MODEL", help="such as shop.Order")
        parser.add_argument(
            "--filter",
            action="append",
            default=[],
            type=_lookup,
            metavar="LOOKUP=VALUE",
            help="such as status=paid or id__in=1,2; may be repeated",
        )
        parser.add_argument("--queue", type=queue_name, help="send to this queue alone")
        parser.add_argument("--rate", type=positive_rate, metavar="N", help="at most N rows a second")
        parser.add_argument("--resume-after", metavar="[MODEL:]PK", help="as the last line of a stopped export says")
        parser.add_argument("--database", choices=list(connections), help="default: where the model is written")
        parser.add_argument("--dry-run", action="store_true", help="count the rows, and send nothing")

    def handle(self, **options: Any) -> None:
        require_enabled()
        exports = _plan(options)
        if options["queue"] and not interceptors:
            self._require_queue(options["queue"])
        self._position = options["resume_after"]
        try:
            with interruptible():
                for export in exports:
                    if options["dry_run"]:
                        self.stdout.write(f"Would export {export.total:,} rows of {export.model._meta.label}.")
                    else:
                        self._run(export, options["rate"])
        except (FluError, Error, KeyboardInterrupt) as error:
            why = " ".join(str(error).split()) or "Interrupted."
            again = f"add --resume-after={shlex.quote(self._position)}" if self._position else "run it again"
            raise CommandError(f"The export stopped. {why}\nTo go on, {again}") from None

    def _require_queue(self, name: str) -> None:
        """Otherwise every event would be abandoned, or on some transports dropped."""
        try:
            if not queue_exists(name):
                raise CommandError(no_such_queue(name))
        except OutageError as outage:  # The outbox needs no broker just now.
            self.stderr.write(f"Queue {name!r} could not be checked. {outage}")

    def _run(self, export: Export, rate: float | None) -> None:
        label, started = export.model._meta.label, time.monotonic()
        rows = events = faulty = 0
        with tqdm(total=export.total, desc=label, unit=" rows", disable=None, leave=False) as bar:
            for page in export.pages(min(PAGE_SIZE, math.ceil(rate / 10)) if rate else PAGE_SIZE):
                pk = json.dumps(list(map(str, page.last_pk))) if isinstance(page.last_pk, tuple) else page.last_pk
                self._position = f"{label}:{pk}"
                rows, events, faulty = rows + page.rows, events + page.events, faulty + page.faulty
                bar.update(page.rows)
                if rate:
                    time.sleep(max(0, started + rows / rate - time.monotonic()))
        self.stdout.write(f"Exported {events - faulty:,} of {rows:,} rows of {label}.")
        if faulty:
            self.stderr.write(f"{faulty:,} events were abandoned. {command('abandoned', 'list')} shows them.")


def _plan(options: dict[str, Any]) -> list[Export]:
    """Every export, checked before the first begins."""
    entities = list(dict.fromkeys(map(find_entity, options["models"])))
    after = options["resume_after"]
    if after is not None:
        label, _, pk = after.partition(":")
        labels = [entity.model._meta.label_lower for entity in entities]
        if label.strip().lower() in labels:
            entities, after = entities[labels.index(label.strip().lower()) :], pk
    exports = []
    for entity in entities:
        try:
            pk = None if after is None else entity.model._meta.pk.to_python(after)
            pk = tuple(pk) if isinstance(pk, list) else pk
            filters = {name: _typed(entity.model, name, value) for name, value in options["filter"]}
            export = Export(entity, filters, after=pk, queue=options["queue"] or "", using=options["database"])
            export.total  # noqa: B018 (Django checks some lookups only as it runs them)
        except (FieldError, ValidationError, ValueError, TypeError) as error:
            why = " ".join(error.messages) if isinstance(error, ValidationError) else error
            raise CommandError(f"--filter or --resume-after does not fit {entity.model._meta.label}: {why}") from None
        _require_handler(options["queue"], entity)
        exports.append(export)
        after = None
    return exports


def _require_handler(queue: str | None, entity: Entity) -> None:
    """Where this project has the queue's handlers. A queue parks each event that none of them wants."""
    parts = "replayed", ENTITY_CHANGE, (name := f"create {entity.name}")
    if (handlers := subscriptions.registry.get(queue or "")) and not any(
        all(
            part in (wanted or [part])
            for part, wanted in zip(parts, (each.statuses, each.kinds, each.names), strict=True)
        )
        for each in handlers
    ):
        raise CommandError(
            f"No handler of {queue!r} wants a replayed {name!r}, so each would be parked. "
            "Subscribe one with status=['new', 'replayed']."
        )


def _lookup(text: str) -> tuple[str, Any]:
    name, equals, value = (part.strip() for part in text.partition("="))
    if not (name and equals):
        raise ArgumentTypeError("write it as LOOKUP=VALUE, such as status=paid")
    if name.endswith(("__in", "__range")):
        if name.endswith("__range") and value.count(",") != 1:
            raise ArgumentTypeError("a range takes two values, such as id__range=1,100")
        return name, [item.strip() for item in value.split(",")]
    return name, value


def _typed(model: type[Model], name: str, value: Any) -> Any:
    """true and false, in any letter case, where the lookup wants a boolean. Django converts everything else."""
    if not isinstance(value, str) or value.lower() not in _WORDS:
        return value
    _, field, _, rest = Query(model).names_to_path(name.split("__"), model._meta)
    return _WORDS[value.lower()] if rest == ["isnull"] or isinstance(field, BooleanField | JSONField) else value
