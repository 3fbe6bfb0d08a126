"""The tracked writes. Each adds the writer's own record of what it changed, and must be called in a transaction."""

import uuid
from collections.abc import Callable
from functools import partial
from random import Random
from typing import Any

from django.conf import settings
from django.db import connection, transaction
from django.db.models import F

import flu_django as flu
from benchmarks.soak.app.models import Counter, Entry, Tag
from benchmarks.soak.changes import ADDED, REMOVED

_LINK_SQL = {
    ADDED: "INSERT INTO app_counter_tags (counter_id, tag_id) SELECT %s, unnest(%s) ON CONFLICT DO NOTHING",
    REMOVED: "DELETE FROM app_counter_tags WHERE counter_id = %s AND tag_id = ANY(%s)",
}


def raise_counters(counters: list[int], process: str, chance: Random) -> None:
    stamp, rows = uuid.uuid4().hex, Counter.objects.filter(pk__in=counters).order_by("pk")
    values = {"version": F("version") + 1, "stamp": stamp}
    if chance.random() < 0.25:
        values["mark"] = stamp
    if _in_raw_sql(chance):
        _run(
            "UPDATE app_counter SET version = version + 1, stamp = %s, mark = coalesce(%s, mark) WHERE id = ANY(%s)",
            [stamp, values.get("mark"), counters],
        )
    elif len(counters) == 1 and chance.random() < 0.5:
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
    write = partial(manager.add if value == ADDED else manager.remove, *others)
    if _in_raw_sql(chance):
        write = partial(_run, _LINK_SQL[value], [counter, tags])
    with flu.scope({"stamp": stamp}), transaction.atomic():
        written = _count_written_links(write)
        if written == len(tags):
            Entry.objects.bulk_create(
                Entry(kind="committed", counter=counter, tag=tag, value=value, stamp=stamp, process=process)
                for tag in tags
            )
        elif written:  # The count does not say which of them changed.
            transaction.set_rollback(True)


def _in_raw_sql(chance: Random) -> bool:
    """Half of the writes are, where triggers see them."""
    return settings.FLU.get("CAPTURE") == "triggers" and chance.random() < 0.5


def _run(sql: str, params: list[Any]) -> None:
    with connection.cursor() as cursor:
        cursor.execute(sql, params)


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
