"""Finding and deleting stored events."""

import re
import sys
from collections.abc import Iterable
from typing import Any

from django.db import transaction
from django.db.models import BinaryField, F, Func, IntegerField, Q, Value
from django.db.models.lookups import Exact, GreaterThan

from flu_django.advice import command
from flu_django.db.tables import row_number
from flu_django.events.printing import spellings
from flu_django.events.values import clean_text
from flu_django.models.failures import ROW_PREFIX, stored_key
from flu_django.operations.selections import Rows, Selection, Step, Steps

# What to do about each reason, before a retry. The last three are those of deferred events.
ADVICE = {
    "refused": "A queue was full, or none takes it: its error says which. Mend that, and then retry.",
    "overflow": "More than MAX_PENDING_EVENTS events waited during an outage. Retry once that is over.",
    "oversized": "It is over MAX_EVENT_BYTES. Raise that limit and retry, or delete it.",
    "unbuildable": "A part of it could not be built. A retry sends it without that part.",
    "shutdown": "Its process ended before it was confirmed. Retry it.",
    "failed": "The handler raised on every attempt, or it or an operator parked it. Mend the cause, and then retry.",
    "crashed": "Its worker died each time while handling it. Find out why before you retry.",
    "undecodable": "It is not an event in the wire format. Fix its sender, and delete it.",
    "unmatched": f"No handler wants it. Add one and retry, or run {command('declare', '--prune')} and delete it.",
    "retry": "Its handler failed, and is called again when it is due. Later events of its key wait for it.",
    "deploy": f"No worker has its handler. Deploy it or, if it was removed, run {command('declare', '--prune')}.",
    "behind": "It waits for an earlier event, and needs nothing from you.",
}

_DELETED_TOGETHER = 5000


def split_ids(typed: str) -> list[str]:
    """Of a list as people paste it."""
    return re.findall(r"[^\s,;]+", typed)


def with_ids(references: Iterable[str]) -> Q:
    """Matches event ids as people paste them, and `row:12` for a message that has none."""
    typed = {clean_text(text) for reference in references for text in spellings(reference)}
    numbers = [text.lower().removeprefix(ROW_PREFIX) for text in typed if text.lower().startswith(ROW_PREFIX)]
    rows = [number for number in map(row_number, numbers) if number is not None]
    return Q(event_id__in=typed | {text.lower() for text in typed}) | Q(pk__in=rows)


def with_key(key: str) -> Q:
    matches = Q(pk__in=[])
    for spelling in spellings(key):
        matches |= exactly("key", spelling)
    return matches


def exactly(field: str, text: str) -> Q:
    stored = stored_key(clean_text(text))
    return Q(_Identical(F(field), stored))


class _Identical(Exact):
    def as_mysql(self, compiler: Any, connection: Any) -> tuple[str, tuple[Any, ...]]:
        """MySQL's `=` ignores letter case, and would take in another entity."""
        sql, params = self.as_sql(compiler, connection)  # This part lets it use an index.
        column, _ = self.process_lhs(compiler, connection)
        return f"({sql} AND CONVERT({column} USING utf8mb4) = CAST(%s AS BINARY))", (*params, *params)


class _Position(Func):
    function = "INSTR"
    output_field = IntegerField()

    def as_postgresql(self, compiler: Any, connection: Any) -> Any:
        return self.as_sql(compiler, connection, template="pg_catalog.position(%(expressions)s)")


def with_bytes(*needles: bytes) -> Q:
    """Matches a body that holds any of these. No index helps with that."""
    matches = Q(pk__in=[])
    for needle in needles:
        matches |= Q(GreaterThan(_Position("body", Value(needle, BinaryField())), 0))
    return matches


def distinct_values(rows: Rows, field: str, limit: int = sys.maxsize) -> list[str]:
    """Steps from value to value along the field's index, where DISTINCT would read every row."""
    ordered = rows.order_by(field).values_list(field, flat=True)
    values = [""]
    while len(values) <= limit and (value := ordered.filter(**{f"{field}__gt": values[-1]}).first()):
        values.append(value)
    return values[1:]


def purge(selection: Selection) -> Steps:
    """Delete in short transactions."""
    for batch in selection.batches(_DELETED_TOGETHER):
        with transaction.atomic(selection.table.db):
            present = list(selection.rows(batch).order_by("pk").select_for_update().values_list("pk", flat=True))
            selection.rows(present).only("pk").delete()  # A listener for every model's deletes makes Django load them.
        yield Step(len(batch), present)
