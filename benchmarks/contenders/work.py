"""Runs in a contender's own process: reads a workload's name and size, and answers with what it measured."""

import contextlib
import json
import multiprocessing
import sys
import time
from collections.abc import Callable
from typing import Any
from unittest import mock

import django
from django.apps import apps
from django.conf import settings
from django.core.management import call_command
from django.db import connection, models, transaction

WRITERS = 4


def items() -> models.Manager:
    return apps.get_model("app.Item").objects


def timed_job(work: Callable[[], object], *, until_sent: bool = True) -> float:
    """Under flu, a job is a scope as a task is. Where this process sends, the time includes every confirm."""
    started = time.perf_counter()
    if settings.CONTENDER.startswith("flu"):
        import flu_django

        with flu_django.scope():
            work()
            if until_sent and settings.FLU["DELIVERY"] == "direct" and flu_django.flush(600):
                raise AssertionError("events still wait")
    elif settings.CONTENDER == "django-pghistory":
        import pghistory

        with pghistory.context(job="benchmark"):
            work()
    else:
        work()
    return time.perf_counter() - started


def commits(count: int) -> float:
    create = items().create
    return timed_job(lambda: [create() for _ in range(count)])


def transactions(count: int) -> float:
    create = items().create

    def work() -> None:
        for _ in range(count // 200):
            with transaction.atomic():
                for _ in range(200):
                    create()

    return timed_job(work)


def updates(count: int) -> float:
    rows = list(items().order_by("pk")[:count])

    def work() -> None:
        for row in rows:
            row.stock += 1
            row.save()

    return timed_job(work)


def bulk_creates(count: int) -> float:
    model = items().model
    return timed_job(lambda: [items().bulk_create(model() for _ in range(1000)) for _ in range(count // 1000)])


def _fill(count: int) -> None:
    """Leave the table with just so many rows, and no dead ones. None of them makes an event that is counted."""
    on_mariadb = connection.vendor == "mysql"
    fields = [field for field in items().model._meta.fields if not field.primary_key]
    item = items().model()
    values = [field.get_db_prep_save(field.pre_save(item, True), connection) for field in fields]
    columns, places = ", ".join(field.column for field in fields), ", ".join(["%s"] * len(fields))
    numbers = f"seq_1_to_{count}" if on_mariadb else f"generate_series(1, {count})"
    with connection.cursor() as cursor:
        cursor.execute("TRUNCATE app_item")
        cursor.execute(f"INSERT INTO app_item ({columns}) SELECT {places} FROM {numbers}", values)
        for table in _outboxes():
            cursor.execute(f"TRUNCATE {table}")
        for statement in ["ANALYZE TABLE app_item"] if on_mariadb else ["VACUUM ANALYZE app_item", "CHECKPOINT"]:
            cursor.execute(statement)


def one_update(count: int) -> float:
    _fill(count)
    return timed_job(lambda: items().update(stock=models.F("stock") + 1))


def one_delete(count: int) -> float:
    _fill(count)
    return timed_job(lambda: items().all().delete())


def _raise_stock(pk: int, count: int) -> float:
    return timed_job(lambda: [items().filter(pk=pk).update(stock=models.F("stock") + 1) for _ in range(count)])


def hot_row(count: int) -> float:
    """A counter, raised again and again."""
    _fill(1)
    return _raise_stock(items().get().pk, count)


def contended_row(count: int) -> float:
    """The same by several processes at once, each of which waits for the others' lock on the row."""
    _fill(1)
    pk, forking = items().get().pk, multiprocessing.get_context("fork")
    connection.close()
    ready = forking.Barrier(WRITERS)
    with forking.Pool(WRITERS, lambda: (connection.ensure_connection(), ready.wait())) as pool:
        return max(pool.starmap(_raise_stock, [(pk, count // WRITERS)] * WRITERS, chunksize=1))


def rare_commits(count: int) -> float:
    """As if each came over a second after the last, so that capture asks the catalog about the table again."""
    if not settings.CONTENDER.startswith("flu"):
        return commits(count)
    from flu_django.capture.orm import tables

    with mock.patch.object(tables, "FRESH_SECONDS", 0):
        tables.table_of(items().model, connection, fresh=True)
        return commits(count)


def loads(count: int) -> float:
    return timed_job(lambda: [list(items().all()[:1000]) for _ in range(count // 50)])


def backlog(count: int) -> None:
    """Changes to ten rows, each numbered, to show the order in which they arrive."""
    rows = list(items().order_by("pk")[:10])
    with transaction.atomic():
        for number in range(count):
            row = rows[number % len(rows)]
            row.stock += 1
            row.save()


def requests(count: int) -> dict[str, float]:
    """One save at a time, a tenth of a second apart, whatever becomes of each."""
    errors, longest = 0, 0.0
    for _ in range(count):
        started = time.perf_counter()
        try:
            timed_job(items().create, until_sent=False)
        except Exception:
            errors += 1
        longest = max(longest, time.perf_counter() - started)
        time.sleep(0.1)
    return {"errors": errors, "longest": longest}


def _outboxes() -> set[str]:
    tables = {"flu_django_outboxevent", "jaiminho_event", "celery_outbox", "app_itemevent"}
    tables |= {"app_historicalitem", "auditlog_logentry"}
    return tables.intersection(connection.introspection.table_names())


def clear_outbox(count: int) -> None:
    with connection.cursor() as cursor:
        for table in _outboxes():
            cursor.execute(f"SELECT count(*) FROM {table}")
            if (stored := cursor.fetchone()[0]) != count:
                raise AssertionError(f"{stored} events are in {table}, not {count}")
            cursor.execute(f"TRUNCATE {table}")


def clear_history(count: int) -> None:
    import flu_django

    flu_django.flush(60)
    if (recorded := apps.get_model("flu_django.RecordedEvent").objects.count()) != count:
        raise AssertionError(f"{recorded} events are recorded, not {count}")
    with connection.cursor() as cursor:
        cursor.execute("TRUNCATE flu_django_recordedevent")


def profile(workload: Callable[[int], Any], count: int) -> dict[str, float]:
    """The seconds of each part of the workload's timed job."""
    from benchmarks.contenders.timers import parts_of

    run = timed_job
    with mock.patch.dict(globals(), timed_job=lambda work: parts_of(lambda: run(work))):
        return workload(count)


if __name__ == "__main__":
    answers = sys.stdout
    with contextlib.redirect_stdout(sys.stderr):
        django.setup()
        call_command("migrate", run_syncdb=True, verbosity=0)
        print("null", file=answers, flush=True)
        for line in sys.stdin:
            *names, size = line.split()  # Such as "commits 400", or "profile commits 400".
            function, *arguments = (globals()[name] for name in names)
            print(json.dumps(function(*arguments, int(size))), file=answers, flush=True)
