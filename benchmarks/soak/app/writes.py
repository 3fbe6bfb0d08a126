"""The tracked writes. Each adds the writer's own record of what it changed, and must be called in a transaction."""

import uuid
from collections.abc import Callable
from random import Random
from typing import Any

from django.db import connection, transaction
from django.db.models import F

import flu_django as flu
from benchmarks.soak.app.models import Counter, Entry, Tag
from benchmarks.soak.changes import ADDED, REMOVED


def raise_counters(counters: list[int], process: str, chance: Random) -> None:
    stamp, rows = uuid.uuid4().hex, Counter.objects.filter(pk__in=counters).order_by("pk")
    values = {"version": F("version") + 1, "stamp": stamp}
    if chance.random() < 0.25:
        values["mark"] = stamp
    if len(counters) == 1 and chance.random() < 0.5:
        Counter(pk=counters[0], **values).save(update_fields=list(values))
    else:
        rows.update(**values)
    Entry.objects.bulk_create(
        Entry(kind="committed", counter=row.pk, value=row.version, stamp=stamp, process=process) for row in rows
    )


def change_links(counter: int, tags: list[int], process: str, chance: Random) -> None:
    """Adds or removes them. It neither looks nor locks first, so writers race for a link as an application's do."""
    stamp, value = uuid.uuid4().hex, chance.choice([ADDED, REMOVED])
    if len(tags) == 1 and chance.random() < 0.5:
        manager, others = Tag(pk=tags[0]).counters, [counter]
    else:
        manager, others = Counter(pk=counter).tags, tags
    write = manager.add if value == ADDED else manager.remove
    with flu.scope({"stamp": stamp}), transaction.atomic():
        written = _count_written_links(lambda: write(*others))
        if written == len(tags):
            Entry.objects.bulk_create(
                Entry(kind="committed", counter=counter, tag=tag, value=value, stamp=stamp, process=process)
                for tag in tags
            )
        elif written:  # The count does not say which of them changed.
            transaction.set_rollback(True)


def _count_written_links(write: Callable[[], None]) -> int:
    """By the database's word, since `add` and `remove` return nothing and the product's word is what is on trial."""
    counts = [0]

    def count(execute: Callable[..., Any], sql: str, params: Any, many: bool, context: dict[str, Any]) -> Any:
        result = execute(sql, params, many, context)
        if sql.startswith(("INSERT", "DELETE")) and Counter.tags.through._meta.db_table in sql:
            counts.append(context["cursor"].rowcount)
        return result

    with connection.execute_wrapper(count):
        write()
    return counts[-1]  # Capture undoes a statement that meets a racing writer's row, and sends it again.
