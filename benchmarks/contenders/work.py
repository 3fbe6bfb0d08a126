"""Runs in a contender's own process: reads a workload's name and size, and answers with what it measured."""

import contextlib
import json
import sys
import time
from collections.abc import Callable

import django
from django.apps import apps
from django.conf import settings
from django.core.management import call_command
from django.db import connection, models, transaction


def items() -> models.Manager:
    return apps.get_model("app.Item").objects


def timed_job(work: Callable[[], object]) -> float:
    """Under flu, a job is a scope as a task is, and its end waits for every confirm."""
    started = time.perf_counter()
    if settings.CONTENDER.startswith("flu"):
        import flu_django

        with flu_django.scope():
            work()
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


def one_update(count: int) -> float:
    """Of a table that has just these rows, and no dead ones."""
    with connection.cursor() as cursor:
        cursor.execute("TRUNCATE app_item")
        items().create()
        columns = ", ".join(field.column for field in items().model._meta.fields if not field.primary_key)
        cursor.execute(f"INSERT INTO app_item ({columns}) SELECT {columns} FROM app_item, generate_series(2, {count})")
        for table in _outboxes():
            cursor.execute(f"TRUNCATE {table}")
        cursor.execute("VACUUM ANALYZE app_item")
        cursor.execute("CHECKPOINT")
    return timed_job(lambda: items().update(stock=models.F("stock") + 1))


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
            timed_job(items().create)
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


if __name__ == "__main__":
    answers = sys.stdout
    with contextlib.redirect_stdout(sys.stderr):
        django.setup()
        call_command("migrate", run_syncdb=True, verbosity=0)
        print("null", file=answers, flush=True)
        for line in sys.stdin:
            workload, size = line.split()
            print(json.dumps(globals()[workload](int(size))), file=answers, flush=True)
