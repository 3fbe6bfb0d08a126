"""What a search in a list of events matches. That depends on what was typed, and never on which events there are."""

import re
from collections.abc import Iterable

from django.db.models import Q

from flu_django.db.tables import own_rows
from flu_django.events.printing import spellings
from flu_django.events.values import clean_text
from flu_django.operations import failures
from flu_django.operations.selections import Rows

_MAX_SEARCHED_IDS, _MAX_SEARCHED_KEYS = 500, 50


def search(rows: Rows, typed: str, fields: Iterable[str], *, has_index_of_names: bool) -> Rows:
    """By ids, by the whole of one of these fields, or by a part of the name."""
    if not typed.strip():
        return rows
    table, texts = own_rows(rows.model), dict.fromkeys([*spellings(typed), typed.strip().lower()])
    texts |= dict.fromkeys(filter(None, map(str.strip, typed.split(", ")[:_MAX_SEARCHED_KEYS])))
    conditions = [failures.exactly(field, text) for field in fields for text in texts]
    conditions.append(failures.with_ids([typed, *failures.split_ids(typed)[:_MAX_SEARCHED_IDS]]))
    # Only those that match at all, since an OR keeps a database from reading an index in order.
    matching = [
        each for each in conditions if table.filter(each).order_by(rows.model.TIME_FIELD, "id").values("id").first()
    ]
    if names := _names(table, clean_text(spellings(typed)[-1]), has_index=has_index_of_names):
        matching.append(Q(name__in=names))
    return rows.filter(Q(*matching, _connector=Q.OR)) if matching else rows.none()


def _names(table: Rows, typed: str, *, has_index: bool) -> list[str]:
    """One word may be any part of a name. Several must be whole words, so `create order` is not `create order_line`."""
    words = typed.split()
    pattern = r"\s+".join(map(re.escape, words))
    wanted = re.compile(rf"(?<!\w){pattern}(?!\w)" if len(words) > 1 else pattern, re.IGNORECASE)
    unindexed = table.values_list("name", flat=True).order_by().distinct()
    names = failures.distinct_values(table, "name") if has_index else unindexed
    return [name for name in names if wanted.search(name)]
