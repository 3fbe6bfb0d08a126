"""A question's form carries the very rows that it is about, so that its answer can touch no other."""

from array import array
from itertools import accumulate, pairwise

from django.core import signing
from django.http import HttpRequest

from flu_django.operations.selections import Rows, Selection

FIELD = "flu_selection"


def seal(selection: Selection, action: str) -> str:
    """As the gaps between the numbers, which compress to a few bits each."""
    gaps = [number - before for before, number in pairwise([0, *selection.numbers])]
    return signing.dumps(gaps, salt=_salt(selection.table, action), compress=True)


def answered(request: HttpRequest, table: Rows) -> Selection | None:
    """None unless the request answers a question."""
    try:
        gaps = signing.loads(request.POST.get(FIELD, ""), salt=_salt(table, request.POST.get("action", "")))
    except signing.BadSignature:
        return None
    return Selection(table, array("q", accumulate(gaps)))


def _salt(table: Rows, action: str) -> str:
    return f"flu_django.question {table.model._meta.label} {action}"
