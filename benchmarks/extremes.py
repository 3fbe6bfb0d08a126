"""Very wide rows, and a request with very many values. Each figure comes from a process of its own."""

import json
from collections.abc import Callable

from django.db import connection, models
from django.http import HttpResponse
from django.test import Client, override_settings
from django.urls import include, path

import flu_django as flu
from benchmarks import harness
from benchmarks.growth import Figures, counting, observed
from testproject.urls import urlpatterns as shop_urls

WIDTH = 500_000

urlpatterns = [
    *shop_urls,
    path("accounts/", include("django.contrib.auth.urls")),
    path("ok/", lambda _: HttpResponse()),
]


def documents(count: int) -> models.Manager:
    @flu.track(mask=["body"])
    class Document(models.Model):
        views = models.IntegerField()
        body = models.TextField()

        class Meta:
            app_label = "shop"

    with connection.schema_editor() as editor:
        editor.execute("DROP TABLE IF EXISTS shop_document")
        editor.create_model(Document)
        rows = "SELECT 0, repeat('x', %s) FROM generate_series(1, %s)"
        editor.execute(f"INSERT INTO shop_document (views, body) {rows}", [WIDTH, count])
    flu.publish("connected", {})
    flu.flush()  # So that the connection to the broker is not counted.
    return Document.objects


def update_integer(count: int) -> Figures:
    rows = documents(count)
    return observed(lambda: rows.update(views=1), count + 1)


def update_text(count: int) -> Figures:
    rows = documents(count)
    return observed(lambda: rows.update(body=""), count + 1)


def delete(count: int) -> Figures:
    return observed(documents(count).all().delete, count + 1)


@override_settings(ROOT_URLCONF=__name__)
def request(count: int) -> Figures:
    body = json.dumps(dict.fromkeys(range(count), "/x"), separators=(",", ":"))
    (client := Client()).post("/ok/")
    return observed(lambda: client.post("/ok/", body, content_type="application/json"), 2)


CASES: list[tuple[str, Callable[[int], Figures], int]] = [
    ("`update()` of an integer: rows of 500 KB", update_integer, 1_500),
    ("`delete()`: rows of 500 KB", delete, 1_500),
    ("`update()` of the large value itself: rows of 500 KB", update_text, 1_500),
    ('A tracked request: JSON values such as `"/x"`', request, 65_000),
]


def run(sink: harness.Sink, case: Callable[[int], Figures], size: int) -> tuple[float, float]:
    with counting(sink) as counts:
        seconds, megabytes, expected = harness.in_child(case, size, TRACK_REQUESTS=True)
    assert sum(counts) == expected, f"{sum(counts)} events, not {expected}"
    return seconds, megabytes


def measure(quick: bool) -> dict[str, str]:
    rows = []
    with harness.Sink() as sink:
        for title, case, size in CASES:
            size = size // 10 if quick else size
            (few, small), (many, large) = (run(sink, case, each) for each in (size // 10, size))
            untracked, _, _ = harness.in_child(case, size, ENABLED=False)
            sizes, times = f"{size // 10:,} and {size:,}", f"{few:.2f} and {many:.2f}"
            rows.append([title, sizes, times, f"{untracked:.3f}", f"{small:z,.0f} and {large:z,.0f}"])
    header = ["Work", "Sizes", "Seconds", "The larger, untracked", "Memory added, MB"]
    return {"extremes": harness.table(header, rows)}
