"""Ten times the rows, threads, models and events. Each figure comes from a process of its own."""

import contextlib
import io
import threading
from collections.abc import Callable, Iterator
from functools import partial

from django.conf import settings
from django.core.management import call_command
from django.db import connection, models, transaction
from django.db.models import F

import flu_django as flu
from benchmarks import harness
from benchmarks.memory import memory_mb
from testproject.shop.models import Customer, Order, OrderLine, Product

Figures = tuple[float, float, int]


def observed(work: Callable[[], object], events: int) -> Figures:
    """Seconds, the megabytes by which the process's peak rose, and the events that must have been made."""
    before = memory_mb(peak=True)
    seconds = harness.timed(lambda: (work(), settings.FLU.get("DELIVERY") == "outbox" or flu.flush(3600)))
    return seconds, memory_mb(peak=True) - before, events


def update(rows: int) -> Figures:
    return observed(lambda: Product.objects.update(stock=F("stock") + 1), rows)


def delete(rows: int) -> Figures:
    """Of order lines. Nothing refers to them, so Django itself loads none."""
    return observed(lambda: OrderLine.objects.all().delete(), rows)


def export(rows: int) -> Figures:
    return observed(lambda: call_command("flu", "export", "shop.Product", stdout=io.StringIO()), rows)


@flu.scope()
def publish(count: int) -> None:
    for number in range(count):
        flu.publish("counted", {"number": number})
    connection.close()


def events(count: int) -> Figures:
    return observed(partial(publish, count), count)


def threads(count: int) -> Figures:
    def work() -> None:
        started = [threading.Thread(target=publish, args=[500]) for _ in range(count)]
        for thread in started:
            thread.start()
        for thread in started:
            thread.join()

    return observed(work, 500 * count)


def tracked_models(count: int) -> Figures:
    """Tracking them, half by the decorator and half in the settings; `check`; and the first create of each."""
    classes = [
        type(f"Extra{number}", (models.Model,), {"__module__": Product.__module__, "name": models.TextField()})
        for number in range(count)
    ]
    with connection.schema_editor() as editor:
        for model in classes:
            editor.execute(f"DROP TABLE IF EXISTS {model._meta.db_table}")
            editor.create_model(model)

    def work() -> None:
        for model in classes[::2]:
            flu.track(model)
        call_command("check", tags=["flu_django"], stdout=io.StringIO())
        with flu.scope(), transaction.atomic():
            for model in classes:
                model.objects.create()

    with harness.flu_settings(MODELS={model._meta.label: {} for model in classes[1::2]}):
        return observed(work, count)


CASES = [
    ("`update()`, storing alone: rows", update, 100_000, "outbox"),
    ("`update()`: rows", update, 100_000, "direct"),
    ("`delete()`, storing alone: rows", delete, 100_000, "outbox"),
    ("`flu export`: rows", export, 100_000, "direct"),
    ("`publish()` in one scope: events", events, 10_000, "direct"),
    ("500 events on each of many threads", threads, 5, "direct"),
    ("Tracking, `check` and a first create: models", tracked_models, 100, "direct"),
]


@contextlib.contextmanager
def counting(sink: harness.Sink) -> Iterator[list[int]]:
    """Empties the queue as it fills, so that the broker's own backlog stays out of the figures."""
    counts, done = [], threading.Event()

    def count() -> None:
        while not done.wait(0.5):
            counts.append(sink.queue.purge())
        counts.append(sink.queue.purge())

    (counter := threading.Thread(target=count)).start()
    try:
        yield counts
    finally:
        done.set()
        counter.join()


@flu.muted()
def add_order_lines(count: int) -> None:
    customer, _ = Customer.objects.get_or_create(email="buyer@example.com")
    order, product = Order.objects.create(customer=customer), Product.objects.create(name="Espresso beans", price=9)
    with connection.cursor() as cursor:
        cursor.execute(
            "INSERT INTO shop_orderline (order_id, product_id, quantity, unit_price) "
            "SELECT %s, %s, 1, 9 FROM generate_series(1, %s)",
            [order.pk, product.pk, count],
        )
        cursor.execute("VACUUM ANALYZE shop_orderline")


def run(sink: harness.Sink, case: Callable[[int], Figures], size: int, delivery: str) -> tuple[float, float]:
    with connection.cursor() as cursor:
        cursor.execute("TRUNCATE shop_product, flu_django_outboxevent CASCADE")
        if case is delete:
            add_order_lines(size)
        elif case in (update, export):
            columns = "name, price, stock, updated_at"
            values = "'Espresso beans', 9.5, 0, now() FROM generate_series(1, %s)"
            cursor.execute(f"INSERT INTO shop_product ({columns}) SELECT {values}", [size])
            cursor.execute("VACUUM ANALYZE shop_product")
        with counting(sink) as counts:
            seconds, megabytes, expected = harness.in_child(case, size, DELIVERY=delivery)
        cursor.execute("SELECT count(*) FROM flu_django_outboxevent")
        assert (made := sum(counts) + cursor.fetchone()[0]) == expected, f"{made} events, not {expected}"
    return seconds, megabytes


def measure(quick: bool) -> dict[str, str]:
    rows = []
    with harness.Sink() as sink:
        for title, case, size, delivery in CASES:
            size = size // 10 if quick else size
            (few, small), (many, large) = (run(sink, case, each, delivery) for each in (size, 10 * size))
            sizes, times = f"{size:,} and {10 * size:,}", f"{few:.1f} and {many:.1f}"
            rows.append([title, sizes, times, f"{many / few:.1f}", f"{small:z,.0f} and {large:z,.0f}"])
    return {"growth": harness.table(["Work", "Sizes", "Seconds", "Ratio", "Memory added, MB"], rows)}
