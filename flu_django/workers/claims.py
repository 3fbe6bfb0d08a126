"""Short leases for an operator's requests, so that two which meet do not both do the same thing."""

import contextlib
import uuid
from collections.abc import Collection, Iterator
from datetime import timedelta

from flu_django.db.tables import own_rows
from flu_django.models.clock import UtcNow
from flu_django.models.consumers import digest
from flu_django.models.workers import LeaseRecord

# It starts the holder of a claim. A worker's id is hexadecimal.
_MARK = "!"


def take(names: Collection[str], seconds: float) -> set[str]:
    """Those that nobody else has. They stay taken for so long."""
    return _take(names, seconds, _new_holder())


@contextlib.contextmanager
def held(names: Collection[str], seconds: float) -> Iterator[set[str]]:
    """The same, but they are given back at the end of the block."""
    holder = _new_holder()
    try:
        yield _take(names, seconds, holder)
    finally:
        (rows := own_rows(LeaseRecord).filter(holder=holder))._raw_delete(rows.db)


def _new_holder() -> str:
    return _MARK + uuid.uuid4().hex[1:]


def _take(names: Collection[str], seconds: float, holder: str) -> set[str]:
    rows, by_digest = own_rows(LeaseRecord), {digest("claim", name): name for name in names}
    rows.filter(holder__startswith=_MARK, expires_at__lt=UtcNow())._raw_delete(rows.db)
    until = UtcNow() + timedelta(seconds=seconds)
    # In one order, so that two inserts of the same names cannot deadlock.
    rows.bulk_create([LeaseRecord(each, holder, until) for each in sorted(by_digest)], ignore_conflicts=True)
    return {by_digest[each] for each in rows.filter(holder=holder).values_list("digest", flat=True)}
