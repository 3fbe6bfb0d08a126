"""History: what it adds to a write beside two peers and to the relay, and its pages and memory over a large table."""

import io
import random
import statistics
from collections.abc import Callable
from datetime import timedelta
from functools import partial

from django.contrib.auth.models import User
from django.core.management import call_command
from django.db import connection
from django.db.models import F
from django.test import Client
from django.utils import timezone

import flu_django as flu
from benchmarks import harness, relay
from benchmarks.contenders.running import PEERS, contenders
from benchmarks.memory import memory_mb
from benchmarks.writes import JOBS, WRITES
from flu_django.models import OutboxEvent, RecordedEvent
from testproject.shop.models import Product

LABELS = {
    "flu memory history": "**flu_django with history, no broker**",
    "flu direct history": "**flu_django with history, by default**",
    "flu outbox history": "**flu_django with history, storing alone**",
    "flu triggers history": "**flu_django with history, triggers**",
    "django-simple-history": "django-simple-history",
    "django-auditlog": "django-auditlog",
}
WITHOUT = {name: name.removesuffix(" history") for name in LABELS if name.startswith("flu")}
KEYS = {"DELIVERY": "outbox", "HISTORY_DAYS": 3650}
TABLE = RecordedEvent._meta.db_table
LIST = "/admin/flu_django/recordedevent/"
PRODUCTS, FEW = 30_000, 1000

# Two events a second, and five to a request. The first tenth is one old bulk write, with a name and a request of its
# own. One product has a fiftieth of all events, and another as many in that first tenth. So searches meet rare
# values, common ones, and ones that were common long ago.
FILL = f"""
INSERT INTO {TABLE} (event_id, name, emitter, key, request_id, causation_id, sequence, occurred_at, body)
SELECT id, name, 'shop', key, request, '', n, at, convert_to(format(
    '{{"meta":{{"id":"%%s","name":"%%s","emitter":"shop","timestamp":%%s,"kind":"entity_change","status":"new",'
    '"key":"%%s","requestId":"%%s","requestMetadata":{{"user":"clerk"}}}},"data":{{"entityId":%%s,'
    '"entityName":"product","actionName":"update","changes":{{"stock":[%%s,%%s]}},"associations":{{}},'
    '"userMetadata":{{}},"requestId":"%%5$s","requestMetadata":{{"user":"clerk"}}}}}}',
    id, name, to_json(at), key, request, product, n, n + 1), 'UTF8')
FROM generate_series(1::bigint, %(rows)s) AS n,
    LATERAL (SELECT CASE WHEN n %% 50 = 0 THEN 1 WHEN n %% 5 = 1 AND n <= %(rows)s / 10 THEN 2
        ELSE 3 + n * 7919 %% (%(rows)s / 10) END AS product) AS chosen,
    LATERAL (SELECT
        lpad(to_hex(n), 32, '0')::uuid::text AS id, 'product:' || product AS key,
        now() - (%(rows)s - n) * interval '0.5 seconds' AS at,
        CASE WHEN n <= %(rows)s / 10 THEN 'bulk' ELSE lpad(to_hex(n / 5), 32, '1')::uuid::text END AS request,
        CASE WHEN n <= %(rows)s / 10 THEN 'create product' WHEN n %% 997 = 0 THEN 'invoice sent'
            ELSE 'update entity_' || n %% 30 END AS name) AS made
"""


def costs(quick: bool) -> str:
    names = [name for name in ("untracked", *LABELS, *WITHOUT.values()) if not (quick and name in PEERS)]
    with contenders(*names) as running:
        times = [
            harness.paired({name: partial(running[name].write, workload, WRITES) for name in names}, 3 if quick else 15)
            for workload in JOBS
        ]
    rows = [
        ["Untracked", *(f"{1e6 * statistics.median(each['untracked']) / WRITES:,.0f} µs each" for each in times), ""]
    ]
    for name in (name for name in LABELS if name in names):
        cells = [harness.summary(harness.ratios(each[name], each["untracked"])) for each in times]
        extra = [
            ratio for each in times if name in WITHOUT for ratio in harness.ratios(each[name], each[WITHOUT[name]])
        ]
        rows.append([LABELS[name], *cells, harness.summary(extra) if extra else ""])
    return harness.table(["", *JOBS.values(), "Over the same with history off"], rows)


def fill(rows: int) -> None:
    indexes = RecordedEvent._meta.indexes
    with connection.schema_editor(atomic=False) as editor, connection.cursor() as cursor:
        cursor.execute(f"TRUNCATE {TABLE} RESTART IDENTITY")
        for index in indexes:  # It is far quicker to build them afterwards.
            editor.remove_index(RecordedEvent, index)
        cursor.execute(FILL, {"rows": rows})
        for index in indexes:
            editor.add_index(RecordedEvent, index)
        cursor.execute(f"VACUUM ANALYZE {TABLE}")
        cursor.execute("CHECKPOINT")


def relay_rate(sink: harness.Sink, days: int) -> float:
    """Of changes to rows in no order, 25 to a request."""
    numbers, recorded = random.Random(1).sample(range(1, PRODUCTS + 1), PRODUCTS), RecordedEvent.objects.count()
    with connection.cursor() as cursor:
        cursor.execute(f"TRUNCATE {relay.TABLE}")
        for start in range(0, PRODUCTS, 25):
            with flu.scope({"user": "clerk"}):
                Product.objects.filter(pk__in=numbers[start : start + 25]).update(stock=F("stock") + 1)
        cursor.execute(f"VACUUM ANALYZE {relay.TABLE}, {Product._meta.db_table}")
        cursor.execute("CHECKPOINT")
    with harness.child(relay.run_relay, **KEYS | {"HISTORY_DAYS": days}):
        rate = sink.rate(PRODUCTS)
        if OutboxEvent.objects.filter(state=OutboxEvent.State.SETTLED).exists():
            raise AssertionError("the history fell behind the relay, so its rate leaves out some recording")
        harness.wait_for(lambda: not OutboxEvent.objects.exists())
    sink.expect(PRODUCTS)
    if (added := RecordedEvent.objects.count() - recorded) != (PRODUCTS if days else 0):
        raise AssertionError(f"{added} events were recorded")
    return rate


def relay_row(sink: harness.Sink, title: str, rounds: int) -> list[str]:
    rates = harness.paired({"on": lambda: relay_rate(sink, 3650), "off": lambda: relay_rate(sink, 0)}, rounds)
    ratio = harness.summary(harness.ratios(rates["on"], rates["off"]))
    return [
        f"The relay's rate over that with history off, {title}",
        f"{ratio}, at {statistics.median(rates['on']):,.0f}/s",
    ]


def reads(rows: int) -> dict[str, Callable[[], object]]:
    client, middle = Client(), RecordedEvent.objects.get(pk=rows // 2 + 1)
    client.force_login(User.objects.get(username="support"))

    def page(url: str, sign: str = "field-event") -> None:
        if sign not in (response := client.get(url)).text:
            raise AssertionError(f"{url} shows no events (status {response.status_code})")

    def command(key: str) -> None:
        call_command("flu", "history", key, stdout=(output := io.StringIO()), stderr=io.StringIO())
        if "stock" not in output.getvalue():
            raise AssertionError(f"flu history {key} shows no events")

    hour = f"since={middle.occurred_at:%Y-%m-%dT%H:%M}&before={middle.occurred_at + timedelta(hours=1):%Y-%m-%dT%H:%M}"
    lists = {
        "List": "",
        "Its last page": f"p={min(rows // 50, 200)}",
        "Common name, all old": "name=create+product",
        "Rare name": "name=invoice+sent",
        "One hour": hour,
        "Name and past 7 days": "name=update+entity_7&when=week",
        "Search by id": f"q={middle.event_id}",
        "Search by request": f"q={middle.request_id}",
        "Search by a request with a tenth of all events": "q=bulk",
        "Search by a key with a fiftieth of all events": "q=product:1",
        "Search by a part of many names": "q=entity_1",
    }
    return {
        **{title: partial(page, f"{LIST}?{query}") for title, query in lists.items()},
        "Search that finds nothing": partial(page, f"{LIST}?q=product:0", "0 recorded events"),
        "An event's page": partial(page, f"{LIST}{middle.pk}/change/", "flu-request"),
        "That of an event in the large request": partial(page, f"{LIST}1/change/", "flu-request"),
        "Timeline of the busy row": partial(page, "/admin/shop/product/1/history/", "flu-is-published"),
        "That of a row that was busy long ago": partial(page, "/admin/shop/product/2/history/", "flu-is-published"),
        "Overview": partial(page, "/admin/flu_django/overview/", "flu-published"),
        "`flu history KEY`": partial(command, middle.key),
        "The same for the busy row": partial(command, "product:1"),
        "The same for the row that was busy long ago": partial(command, "product:2"),
    }


def time_reads(rows: int, rounds: int) -> dict[str, list[float]]:
    timers = {title: lambda read=read: 1000 * harness.timed(read) for title, read in reads(rows).items()}
    return harness.paired(timers, rounds)


def run_command(*arguments: str) -> tuple[float, float, str]:
    """Its peak memory, its time and its output."""
    output = io.StringIO()
    seconds = harness.timed(lambda: call_command("flu", *arguments, stdout=output, stderr=io.StringIO()))
    return memory_mb(peak=True), seconds, output.getvalue()


def memory_row(title: str, counts: list[int], *arguments: str, after: Callable[[int], object] = int) -> list[str]:
    """The command is given the oldest events."""
    readings = []
    for count in counts:
        before = RecordedEvent.objects.order_by("occurred_at").values_list("occurred_at", flat=True)[count]
        before = timezone.localtime(before).isoformat()
        megabytes, seconds, output = harness.in_child(run_command, *arguments, "--before", before, **KEYS)
        if f" {count:,} events" not in output:
            raise AssertionError(f"not {count} events: {output}")
        after(count)
        readings.append(f"{megabytes:.0f} MB at {count / seconds:,.0f}/s")
    return [f"{title} of {counts[0]:,} events, and of {counts[1]:,}: peak memory", ", then ".join(readings)]


def measure(quick: bool) -> dict[str, str]:
    writes = costs(quick)
    rows, rounds = (200_000, 2) if quick else (5_000_000, 5)
    User.objects.create_superuser("support")
    with harness.flu_settings(**KEYS), harness.Sink() as sink:
        with flu.muted():
            Product.objects.all().delete()
            Product.objects.bulk_create(Product(pk=number + 1, price=1) for number in range(PRODUCTS))
        OutboxEvent.objects.all().delete()
        fill(FEW)
        few, work = time_reads(FEW, rounds), [relay_row(sink, "from a new table", rounds)]
        fill(rows)
        many = time_reads(rows, rounds)
        work.append(relay_row(sink, f"past {rows:,} events", rounds))
        counts = [rows // 100, rows // 10]
        work.append(memory_row("Replay", counts, "replay", "--queue", sink.queue.name, after=sink.expect))
        work.append(memory_row("Pruning", counts, "history", "--prune"))
    fill(FEW)
    medians = {title: (statistics.median(few[title]), statistics.median(many[title])) for title in many}
    pages = [
        [title, f"{small:.0f}", f"{large:.0f}", f"{large / small:.1f}"] for title, (small, large) in medians.items()
    ]
    return {
        "history-writes": writes,
        "history-work": harness.table(["History", ""], work),
        "history-pages": harness.table(["Page", f"{FEW:,} events, ms", f"{rows:,} events, ms", "Ratio"], pages),
    }
