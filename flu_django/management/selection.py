"""Choosing and listing stored events, which `flu abandoned`, `flu parked` and `flu deferred` share."""

import json
import re
from argparse import ArgumentParser, ArgumentTypeError
from datetime import UTC, datetime, timedelta
from typing import Any, ClassVar

from django.conf import settings
from django.core.management.base import CommandError
from django.db.models import Q
from django.utils import timezone

from flu_django.capture.remasking import remasked
from flu_django.db.tables import chunks, own_rows
from flu_django.events.printing import printable
from flu_django.events.values import clean_text, format_instant
from flu_django.management.base import Subcommand
from flu_django.management.terminal import positive_count, table
from flu_django.models.deferred import DeferredEvent
from flu_django.models.failures import AbandonedEvent, ParkedEvent
from flu_django.operations import failures
from flu_django.operations.readable import counted, gist, local_time
from flu_django.operations.selections import Rows, Selection, Steps, Tally

_UNITS = {
    **dict.fromkeys(["s", "sec", "second"], "seconds"),
    **dict.fromkeys(["m", "min", "minute"], "minutes"),
    **dict.fromkeys(["h", "hr", "hour"], "hours"),
    **dict.fromkeys(["d", "day"], "days"),
    **dict.fromkeys(["w", "week"], "weeks"),
}
_DRY_RUN_ROWS = 20


def moment(text: str) -> datetime:
    """A time in ISO 8601, or an age such as 30m."""
    age = re.fullmatch(r"(\d+(?:\.\d+)?) ?([a-zA-Z]+)", text.strip())
    if age and age[2] == "M":
        raise ArgumentTypeError(
            f"{text!r} could be minutes or months. Write {age[1]}min, or give months in days, such as 180d."
        )
    try:
        if age:
            unit = age[2].lower().removesuffix("s") if len(age[2]) > 2 else age[2].lower()
            instant = datetime.now(UTC) - timedelta(**{_UNITS[unit]: float(age[1])})
        else:
            instant = datetime.fromisoformat(text.strip().upper())
        instant = (instant if instant.tzinfo else timezone.make_aware(instant)).astimezone(UTC)
        local = timezone.localtime(instant)
    except (KeyError, ValueError, OverflowError):
        raise ArgumentTypeError(
            f"{text!r} is no time. Give an age such as 30m, 12h or 7d, or a date such as 2026-03-01T09:30."
        ) from None
    return instant if settings.USE_TZ else local.replace(tzinfo=None)


def _text(typed: str) -> str:
    return clean_text(typed.strip())


class SelectionCommand(Subcommand):
    model: ClassVar[type[AbandonedEvent | ParkedEvent | DeferredEvent]]
    # Fields beyond the common ones, each with a column and a filter.
    extra_fields: ClassVar[tuple[str, ...]] = ()
    # Those beside `list`, each with its help.
    actions: ClassVar[dict[str, str]]
    oldest_first = False

    def act(self, action: str, selection: Selection, options: dict[str, Any]) -> None:
        raise NotImplementedError

    def add_flags(self, action: str, parser: ArgumentParser) -> None:
        """Those that only this action has."""

    def foretell(self, action: str, rows: Rows, options: dict[str, Any]) -> str:
        return f"Would {action} {self.counted(rows.count())}."

    def prepare(self, rows: list[Any]) -> None:
        """For being listed."""

    def perform(self, selection: Selection, steps: Steps, summary: str) -> Tally:
        """Says what became of each event, also if a step fails. `summary` has a place for how many were dealt with."""
        tally = Tally(selection)
        try:
            for step in steps:
                tally.add(step)
                for row, error in step.kept.items():
                    self.stderr.write(printable(f"{row.reference}: {error}"))
        finally:
            self.stdout.write(summary.format(self.counted(tally.done)))
            if tally.gone:
                self.stdout.write(f"{self.counted(tally.gone)} had gone meanwhile, to a worker or another operator.")
        return tally

    def add_arguments(self, parser: ArgumentParser) -> None:
        actions = parser.add_subparsers(dest="action", required=True, metavar="ACTION")
        listing = self._add_selection(actions.add_parser("list", help=f"Show them, {self._first} first."))
        listing.add_argument("--limit", type=positive_count, default=50, help="Show this many (default: 50).")
        listing.add_argument("--json", action="store_true", help="Print one JSON object a line, with the body.")
        for action, summary in self.actions.items():
            changing = self._add_selection(actions.add_parser(action, help=summary))
            changing.add_argument("--all", action="store_true", help="Needed where no id and no filter is given.")
            changing.add_argument("--dry-run", action="store_true", help="Show what matches, and change nothing.")
            self.add_flags(action, changing)

    def _add_selection(self, parser: ArgumentParser) -> ArgumentParser:
        parser.add_argument("ids", nargs="*", metavar="ID", help="Ids, as `list` shows them.")
        parser.add_argument("--reason", type=lambda typed: _text(typed).lower(), choices=self.model.Reason.values)
        parser.add_argument("--name", type=_text, help="The event's name, such as 'create order'.")
        parser.add_argument("--key", help="The event's key, such as customer:7.")
        for field in self.extra_fields:
            parser.add_argument(f"--{field}", type=_text, help=f"The name of the {field}.")
        parser.add_argument("--since", type=moment, metavar="TIME", help="An age (30m, 12h, 7d) or a date and time.")
        parser.add_argument("--before", type=moment, metavar="TIME", help="Likewise.")
        return parser

    def handle(self, **options: Any) -> None:
        options["ids"] = [each for typed in options["ids"] for each in self._ids_in(typed)]
        action, conditions = options["action"], self._conditions(options)
        rows = own_rows(self.model).filter(*conditions)
        if action == "list":
            self._list(rows, options["limit"], as_json=options["json"], is_filtered=bool(conditions))
            return
        if not conditions and not options["all"]:
            raise CommandError(f"Say which events to {action}: give ids, a filter such as --reason, or --all.")
        self._require(options["ids"])
        if options["dry_run"]:
            self._list(rows, _DRY_RUN_ROWS, as_json=False, is_filtered=bool(conditions))
            self.stdout.write(self.foretell(action, rows, options))
        else:
            self.act(action, Selection.of(rows), options)

    def _ids_in(self, typed: str) -> list[str]:
        """Another service's id may itself hold a comma."""
        is_whole = own_rows(self.model).filter(failures.with_ids([typed])).exists()
        return [typed] if is_whole else failures.split_ids(typed) or [typed]

    @property
    def _first(self) -> str:
        return "oldest" if self.oldest_first else "newest"

    def _conditions(self, options: dict[str, Any]) -> list[Q]:
        # An empty value, as an unset shell variable gives, is a filter too: it must not select everything.
        lookups = {name: name for name in ("reason", "name", *self.extra_fields)}
        lookups |= {"since": f"{self.model.TIME_FIELD}__gte", "before": f"{self.model.TIME_FIELD}__lt"}
        conditions = [Q(**{lookup: options[name]}) for name, lookup in lookups.items() if options[name] is not None]
        if options["key"] is not None:
            conditions.append(failures.with_key(options["key"]))
        if options["ids"]:
            conditions.append(failures.with_ids(options["ids"]))
        return conditions

    def _require(self, ids: list[str]) -> None:
        rows = own_rows(self.model)
        if unknown := [typed for typed in ids if not rows.filter(failures.with_ids([typed])).exists()]:
            raise CommandError(
                f"No {self.model._meta.verbose_name} has the id {', '.join(map(repr, unknown))}, so nothing was done. "
                "`list` shows the ids."
            )

    def _list(self, rows: Rows, limit: int, *, as_json: bool, is_filtered: bool) -> None:
        shown = rows.order_by(*(["pk"] if self.oldest_first else [f"-{self.model.TIME_FIELD}", "-pk"]))[:limit]
        if as_json:
            for some in chunks(shown.iterator(chunk_size=20), 20):
                self.prepare(some)
                for row in some:
                    self.stdout.write(json.dumps(self.to_json(row)))
            return
        self.prepare(listed := list(shown.defer("body")))
        if not (lines := [{**self.columns(row), "error": gist(row.error, 80)} for row in listed]):
            self.stdout.write(f"No {self.model._meta.verbose_name_plural}{' match' if is_filtered else ''}.")
            return
        self.stdout.write(table(list(lines[0]), [list(line.values()) for line in lines]))
        if len(lines) == limit and (total := rows.count()) > limit:
            self.stdout.write(f"These are the {self._first} {limit:,} of {total:,}.")

    def columns(self, row: Any) -> dict[str, object]:
        return {
            "id": row.reference,
            "when": local_time(row.failed_at),
            **{field: getattr(row, field) for field in ("reason", *self.extra_fields, "name", "key")},
        }

    def to_json(self, row: Any) -> dict[str, Any]:
        fields = ("reason", *self.extra_fields, "name", "key", "routing_key", "attempts", "error")
        return {
            "id": row.reference,
            row.TIME_FIELD: format_instant(row.failed_at),
            **{field: getattr(row, field) for field in fields},
            "body": remasked(bytes(row.body)).decode(errors="backslashreplace"),
        }

    def counted(self, count: int) -> str:
        return counted(count, str(self.model._meta.verbose_name))
