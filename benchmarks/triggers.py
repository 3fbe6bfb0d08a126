"""Trigger capture: what it adds to a write beside django-pghistory, its memory, and the relay's rate."""

import io
import statistics
from functools import partial

from django.core.management import call_command
from django.db import connection
from django.db.models import F

import flu_django as flu
from benchmarks import harness, relay
from benchmarks.contenders.running import PEERS, contenders
from benchmarks.memory import memory_mb
from flu_django.models import OutboxEvent
from testproject.shop.models import Product

LABELS = {
    "flu triggers": "**flu_django, triggers**",
    "django-pghistory": "django-pghistory",
    "flu outbox": "flu_django, ORM capture",
}
# By workload: its title, and how many rows it writes.
JOBS = {
    "commits": ("A create", 400),
    "transactions": ("200 creates in a transaction", 400),
    "updates": ("An update", 400),
    "bulk_creates": ("`bulk_create` of 1,000", 5000),
    "one_update": ("One `update()` of 100,000", 100_000),
}
KEYS = {"DELIVERY": "outbox", "MODELS": {"shop.Product": {"capture": "triggers"}}}


def costs(quick: bool) -> str:
    names = [name for name in ("untracked", *LABELS) if not (quick and name in PEERS)]
    times = {}
    with contenders(*names) as running:
        for workload, (_, size) in JOBS.items():
            rounds = (5 if quick else 21) if size < 100_000 else (2 if quick else 5)
            times[workload] = harness.paired(
                {name: partial(running[name].write, workload, size) for name in names}, rounds
            )
    baseline = [f"{1e6 * statistics.median(times[each]['untracked']) / JOBS[each][1]:,.1f} µs a row" for each in JOBS]
    rows = [
        [LABELS[name], *(harness.summary(harness.ratios(each[name], each["untracked"])) for each in times.values())]
        for name in names[1:]
    ]
    return harness.table(["", *(title for title, _ in JOBS.values())], [["Untracked", *baseline], *rows])


def make_products(count: int) -> None:
    with flu.muted(), connection.cursor() as cursor:
        cursor.execute(f"TRUNCATE {Product._meta.db_table}, {relay.TABLE} CASCADE")
        Product.objects.create(name="Espresso beans", price="9.50")
        columns = ", ".join(field.column for field in Product._meta.concrete_fields if not field.primary_key)
        table = Product._meta.db_table
        cursor.execute(
            f"INSERT INTO {table} ({columns}) SELECT {columns} FROM {table}, generate_series(2, %s)", [count]
        )


def memory_of_an_update(count: int) -> float:
    """The rise of this process's peak."""
    make_products(count)
    before = memory_mb(peak=True)
    with flu.scope({"job": "restock"}):
        Product.objects.update(stock=F("stock") + 1)
    assert OutboxEvent.objects.count() == count
    return memory_mb(peak=True) - before


def relay_rates(sink: harness.Sink, count: int, rounds: int) -> dict[str, list[float]]:
    """Of the same creates, stored by each capture."""

    def rate(**keys: object) -> float:
        with harness.flu_settings(**{**KEYS, **keys}):
            call_command("flu", "triggers", "install", stdout=io.StringIO())
            make_products(1)
            with flu.scope():
                Product.objects.bulk_create([Product(name="Espresso beans", price="9.50") for _ in range(count)], 1000)
        with connection.cursor() as cursor:
            cursor.execute(f"ANALYZE {relay.TABLE}")
            cursor.execute("CHECKPOINT")
        with relay.relay():
            measured = sink.rate(count)
        sink.expect(count)
        return measured

    return harness.paired({"triggers": rate, "orm": partial(rate, MODELS={})}, rounds)


def measure(quick: bool) -> dict[str, str]:
    writes = costs(quick)
    sizes = (10_000, 100_000) if quick else (100_000, 1_000_000)
    with harness.flu_settings(**KEYS), harness.Sink() as sink:
        try:
            rates = relay_rates(sink, 30_000, 3 if quick else 9)
            call_command("flu", "triggers", "install", stdout=io.StringIO())
            memory = [harness.in_child(memory_of_an_update, size, **KEYS) for size in sizes]
        finally:  # The other benchmarks share this database.
            call_command("flu", "triggers", "remove", stdout=io.StringIO())
            make_products(1)
    rows = [
        ["Trigger rows that the relay sends in a second", harness.summary(rates["triggers"], 0)],
        ["Over its rate for the same events from ORM capture", harness.summary(harness.ratios(*rates.values()))],
        [
            f"Memory that one `update()` adds to the application, at {sizes[0]:,} rows and at {sizes[1]:,}",
            " and ".join(f"{each:z.0f} MB" for each in memory),
        ],
    ]
    return {"triggers": f"{writes}\n\n{harness.table(['Measure', 'Result'], rows)}"}
