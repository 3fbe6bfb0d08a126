"""How long the admin's pages take over a table of abandoned events, against the same pages over a thousand."""

import statistics

from django.contrib.auth.models import User
from django.db import connection
from django.test import Client

from benchmarks import harness

LIST = "/admin/flu_django/abandonedevent/"
FEW = 1000

# One event every two seconds. Most are from one old outage, so that filters meet both common and rare values.
FILL = """
INSERT INTO flu_django_abandonedevent
    (event_id, name, key, routing_key, queue, body, reason, error, attempts, abandoned_at)
SELECT md5(n::text)::uuid, name, 'order:' || n / 3, 'new.shop.entity_change.' || name, '',
    convert_to(repeat(md5(n::text), 16), 'UTF8'), reason, repeat('The broker did not answer. ', 6), 0,
    now() - n * interval '2 seconds'
FROM generate_series(%(last)s, %(first)s, -1) AS n, LATERAL (SELECT
    CASE WHEN n %% 997 = 0 THEN 'invoice sent' ELSE 'update entity_' || n %% 30 END AS name,
    CASE WHEN n %% 991 = 0 THEN 'oversized' WHEN n > %(last)s / 2 THEN 'overflow' ELSE 'refused' END AS reason) AS kinds
"""


def pages(rows: int) -> dict[str, str]:
    last_page = rows // 50
    return {
        "List": LIST,
        "Middle page": f"{LIST}?p={last_page // 2}",
        "Last page": f"{LIST}?p={last_page}",
        "Common reason, all old": f"{LIST}?reason__exact=overflow",
        "Rare reason": f"{LIST}?reason__exact=oversized",
        "Name": f"{LIST}?name=update+entity_7",
        "Past 7 days": f"{LIST}?when=week",
        "Reason, name and date": f"{LIST}?reason__exact=refused&name=update+entity_7&when=week",
        "Search by id": f"{LIST}?q=8f14e45f-ceea-167a-5a36-dedd4bea2543",
        "Search by key": f"{LIST}?q=order:7",
        "Overview": "/admin/flu_django/overview/",
    }


def load_pages(client: Client, rows: int, rounds: int) -> dict[str, list[float]]:
    with connection.cursor() as cursor:
        cursor.execute("TRUNCATE flu_django_abandonedevent")
        cursor.execute(FILL, {"first": 1, "last": rows})
        cursor.execute("VACUUM ANALYZE flu_django_abandonedevent")

    def load(url: str) -> None:
        response = client.get(url)
        if response.status_code != 200 or b"flu-reason-" not in response.content:
            raise AssertionError(f"{url} shows no events (status {response.status_code})")

    timers = {name: lambda url=url: 1000 * harness.timed(lambda: load(url)) for name, url in pages(rows).items()}
    return harness.paired(timers, rounds)


def measure(quick: bool) -> dict[str, str]:
    rows, rounds = (50_000, 3) if quick else (1_000_000, 5)
    client = Client()
    client.force_login(User.objects.create_superuser("operator"))
    few, many = load_pages(client, FEW, rounds), load_pages(client, rows, rounds)
    medians = {name: (statistics.median(few[name]), statistics.median(many[name])) for name in many}
    lines = [[name, f"{small:.0f}", f"{large:.0f}", f"{large / small:.1f}"] for name, (small, large) in medians.items()]
    return {"admin": harness.table(["Page", f"{FEW:,} rows, ms", f"{rows:,} rows, ms", "Ratio"], lines)}
