"""The events that triggers' rows stand for. A row gives the same bytes however often it is built."""

import logging
from collections import defaultdict
from collections.abc import Iterator
from functools import lru_cache
from typing import Any

from django.db import Error, connections

from flu_django.advice import command
from flu_django.capture.build.columns import Column, Columns
from flu_django.capture.build.draft import Draft
from flu_django.capture.build.events import compose
from flu_django.capture.build.registry import derived
from flu_django.capture.changes import Change, Unreadable, Values
from flu_django.capture.triggers import records
from flu_django.capture.triggers.catalog import read_functions
from flu_django.capture.triggers.comments import Context, read_comment
from flu_django.capture.triggers.layouts import Layout, Slot, parse_layout
from flu_django.capture.triggers.reading import Reader
from flu_django.capture.triggers.records import Recorded, parse_body
from flu_django.capture.triggers.wanted import Survey, entities_with_triggers
from flu_django.conf import get_settings
from flu_django.db.raw import raw_query
from flu_django.delivery import batches
from flu_django.delivery.batches import UnknownLayoutError
from flu_django.delivery.rows import Row
from flu_django.events import wire
from flu_django.events.ids import derived_id
from flu_django.events.message import Message
from flu_django.events.names import segment
from flu_django.events.values import clean_text
from flu_django.exceptions import InvalidEventError
from flu_django.models.outbox import TriggerLayout

logger = logging.getLogger("flu_django")

_INSTALL = command("triggers", "install")

Outcome = Message | UnknownLayoutError | None

# The rows of one statement share their comment.
_read_comment = lru_cache(maxsize=1)(read_comment)


def connect() -> None:
    batches.builders.append(build_rows)


def build_rows(database: str, rows: list[Row]) -> dict[int, Outcome]:
    by_layout = defaultdict(list)
    for row in rows:
        by_layout[row.routing_key].append(row)
    outcomes: dict[int, Outcome] = {}
    for digest, some in by_layout.items():
        try:
            builder = _builder_for(database, digest)
        except UnknownLayoutError as error:
            outcomes |= dict.fromkeys((row.id for row in some), error)
        except InvalidEventError as error:
            outcomes |= {row.id: _unknown_change(row, error) for row in some}
        else:
            outcomes |= builder.build(some)
    return outcomes


@derived
def _builder_for(database: str, digest: str) -> "_Builder":
    """What this code cannot build is left for newer code, for as long as a trigger still writes it."""
    connection = connections[database]
    found = raw_query(connection, f"SELECT description FROM {TriggerLayout._meta.db_table} WHERE digest = %s", [digest])
    layout = parse_layout(found[0][0]) if found else _current_layouts(database).get(digest)
    builder = layout and _Builder(layout, database)
    if builder and not builder.gone:
        return builder
    if builder:
        why = f"this code lacks the field {builder.gone[0]} of {builder.layout.model}, as it was then"
    else:
        why = "a later release of flu_django installed it" if found else "its layout has been deleted"
    if any(digest in function.layouts and function.triggers for function in read_functions(connection)):
        raise UnknownLayoutError(
            f"Events wait behind a trigger's row that cannot be built: {why}. Deploy the code that "
            f"last ran migrate, or run {_INSTALL} from this code."
        )
    if not builder:
        raise InvalidEventError(f"A trigger's row cannot be built: {why}.")
    return builder


def _current_layouts(database: str) -> dict[str, Layout]:
    """For when their table has been emptied, as `flush` does between tests."""
    functions = Survey(connections[database], entities_with_triggers(database)).functions()
    return {layout.digest: layout for function in functions for layout in function.layouts}


class _RecordedDraft(Draft):
    """It takes nothing from the running code."""

    __slots__ = ("failure_depth",)

    def __init__(self, row: Row, microseconds: int, emitter: str, context: Context) -> None:
        self.emitter, self.vetoed, self.user_metadata = emitter, False, {}
        self.context, self.failure_depth, self.error = context
        self.written = derived_id(microseconds, b"%d%b" % (row.id, row.body)), microseconds


class _Builder:
    def __init__(self, layout: Layout, database: str) -> None:
        self.layout = layout
        self._database = database
        self._rows = Reader(layout.model, layout.slots, connections[database])
        self._links = Reader(layout.model, [layout.link] if layout.link else [], connections[database])
        self.gone = self._rows.gone + self._links.gone
        shown = {slot.attname: _column(slot, self._rows) for slot in layout.slots}

        def part(role: str) -> list[Column]:
            return [shown[slot.attname] for slot in layout.slots if role in slot.roles]

        pk = [shown[name] for name in layout.pk]
        links = {layout.link.attname: _column(layout.link, self._links)} if layout.link else {}
        state = part("state") if layout.snapshot else None
        self._columns = Columns(
            layout.entity, layout.root, layout.pk_name, pk, pk, part("tracked"), part("associations"), state, links
        )
        self._warned_of = ""

    def build(self, rows: list[Row]) -> dict[int, Message | None]:
        try:
            return dict(self._build_together(rows))
        except Error:
            raise
        except Exception as error:  # Somebody has forged a comment, or changed the row.
            if half := len(rows) // 2:
                return self.build(rows[:half]) | self.build(rows[half:])
            why = InvalidEventError(f"A trigger's row for {self.layout.model} is malformed ({type(error).__name__}).")
            return {rows[0].id: _unknown_change(rows[0], why)}

    def _build_together(self, rows: list[Row]) -> Iterator[tuple[int, Message | None]]:
        parsed = [parse_body(bytes(row.body)) for row in rows]
        own, links = [], []
        for each in parsed:
            if not self.layout.link:
                own += each.records
            elif each.action != records.UNREAD_LINKS:
                own.append(each.records[0])
                links += [record[1:] for record in each.records[1:]]
        connection = connections[self._database]
        values, targets = iter(self._rows.read(own, connection)), iter(self._links.read(links, connection))
        for row, each in zip(rows, parsed, strict=True):
            change = self._change_of_links(each, values, targets) if self.layout.link else self._change(each, values)
            draft = _RecordedDraft(row, each.microseconds, self.layout.emitter, _read_comment(each.comment))
            if message := compose(self._columns, change, lambda _: draft):  # noqa: B023 (it is called at once)
                message.failure_depth = draft.failure_depth
            yield row.id, message

    def _change(self, recorded: Recorded, values: Iterator[Values]) -> Change:
        before = {} if recorded.action == records.CREATE else next(values)
        after = {} if recorded.action == records.DESTROY else next(values)
        if recorded.missing:
            self._leave_out(recorded.missing, before, after)
        return Change(recorded.action, None, before, after)

    def _leave_out(self, positions: str, *sides: Values) -> None:
        names = [self.layout.slots[int(position)].attname for position in positions.split(",")]
        why = f"The table of {self.layout.model} has lost {', '.join(names)} since its trigger was installed."
        if positions != self._warned_of:
            self._warned_of = positions
            logger.warning("%s Events go without. Run %s.", why, _INSTALL)
        for side in filter(None, sides):
            for name in names:
                del side[name]
            side |= {name: Unreadable(None, InvalidEventError(why)) for name in names if name in self.layout.pk}

    def _change_of_links(self, recorded: Recorded, owners: Iterator[Values], targets: Iterator[Values]) -> Change:
        (name,) = self._columns.links
        moved: dict[str, list[Any]] = {"+": [], "-": []}
        if recorded.action == records.UNREAD_LINKS:
            error = InvalidEventError(
                f"Links of {self.layout.model}.{name} changed, and their trigger could not read them "
                f"(SQLSTATE {recorded.records[0]}). Run {_INSTALL}, and then {command('export', self.layout.model)}."
            )
            owner = dict.fromkeys(self.layout.pk, Unreadable(None, error))
        else:
            owner = next(owners)
            for record in recorded.records[1:]:
                moved[record[0]].append(next(targets)[name])
        if recorded.action == records.EARLY_LINKS:
            unknown = Unreadable(None, InvalidEventError(f"A link points at a {self.layout.model} that is not there."))
            owner = {key: unknown if owner[key] is None else owner[key] for key in self.layout.pk}
        return Change("update", None, owner, owner, {name: (moved["+"], moved["-"])})


def _column(slot: Slot, reader: Reader) -> Column:
    return Column(reader.fields[slot.attname], slot.name, masked=slot.masked, automatic=slot.automatic)


def _unknown_change(row: Row, error: Exception) -> Message:
    """An event to abandon, with whatever is JSON in the row."""
    data = {"layout": clean_text(row.routing_key), "records": records.salvage(bytes(row.body))}
    return wire.encode("unknown change", "trigger", segment(get_settings().application_name), data, {}, error=error)
