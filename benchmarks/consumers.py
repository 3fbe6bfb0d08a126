"""A consumer with an empty handler, beside bare kombu loops on the same queue."""

import json
import time
from functools import partial

import kombu
from django.conf import settings
from django.core.management import call_command
from django.db import connection, transaction

import flu_django as flu
from benchmarks import harness
from benchmarks.memory import memory_mb
from benchmarks.servers import BROKER_URL
from flu_django.broker.publisher import Publisher
from flu_django.conf import get_settings
from flu_django.consumers.handlers import subscriptions
from flu_django.events import wire

QUEUE = f"{settings.FLU['EXCHANGE']}.work"
BATCH = 100
DATA = {"entityId": 7, "entityName": "product", "actionName": "update", "changes": {"price": ["9.50", "12.00"]}}


class Meter:
    """Times from the first tenth of the events to the last, and then prints the rate and the memory at both."""

    def __init__(self, count: int) -> None:
        self.left, self._timed = count, count - count // 10

    def take_batch(self, events: list[object]) -> None:
        for event in events:
            self(event)

    def __call__(self, event: object) -> None:
        self.left -= 1
        if self.left == self._timed:
            self._memory, self._started = memory_mb(), time.perf_counter()
        elif not self.left:
            rate = self._timed / (time.perf_counter() - self._started)
            print(json.dumps([rate, self._memory, memory_mb()]), flush=True)


def consume(count: int, atomic: bool) -> None:
    flu.subscribe(QUEUE, id="count", atomic=atomic)(Meter(count))
    call_command("flu", "consume", verbosity=0)


def consume_batches(count: int, atomic: bool) -> None:
    flu.subscribe(QUEUE, id="count", atomic=atomic, batch=BATCH)(Meter(count).take_batch)
    call_command("flu", "consume", verbosity=0)


def consume_bare(count: int, atomic: bool) -> None:
    meter = Meter(count)

    def handle(body: dict, message: kombu.Message) -> None:
        if atomic:
            with transaction.atomic(), connection.cursor() as cursor:
                cursor.execute("INSERT INTO bare_inbox VALUES (%s)", [body["meta"]["id"]])
        message.ack()
        meter(body)

    with kombu.Connection(BROKER_URL) as broker:
        queue = kombu.Queue(QUEUE, no_declare=True)
        with kombu.Consumer(broker, [queue], callbacks=[handle], prefetch_count=64):
            while meter.left:
                broker.drain_events()


def run(consumer: object, count: int, atomic: bool) -> list[float]:
    publisher = Publisher(get_settings())
    messages = [wire.encode("update product", "entity_change", "shop", DATA, {}, key="product:7") for _ in range(count)]
    assert len(publisher.publish(messages).confirmed) == count
    publisher.close()
    with harness.child(consumer, count, atomic) as started:
        result = json.loads(started.stdout.readline())
        time.sleep(0.5)  # For the last acks.
    with kombu.Connection(BROKER_URL) as broker:
        broker.channel().queue_purge(QUEUE)
    return result


def measure(quick: bool) -> dict[str, str]:
    flu.subscribe(QUEUE, id="count")(print)
    call_command("flu", "declare")
    subscriptions.registry.clear()
    connection.cursor().execute("CREATE TABLE bare_inbox (id text PRIMARY KEY)")
    loops = {
        "plain": partial(run, consume, 20_000, False),
        "bare": partial(run, consume_bare, 20_000, False),
        "inbox": partial(run, consume, 5000, True),
        "bare inbox": partial(run, consume_bare, 5000, True),
        "batches": partial(run, consume_batches, 20_000, True),
    }
    try:
        rates = {name: [run[0] for run in runs] for name, runs in harness.paired(loops, 3 if quick else 7).items()}
        _, early, late = run(consume, count := 10_000 if quick else 100_000, True)
    finally:
        with kombu.Connection(BROKER_URL) as broker:
            broker.channel().queue_delete(QUEUE)
            broker.channel().exchange_delete(settings.FLU["EXCHANGE"])
    rows = [
        [title, harness.summary(rates[ours], 0), baseline, harness.summary(harness.ratios(rates[ours], rates[other]))]
        for title, ours, baseline, other in (
            ("`atomic=False`", "plain", "Bare kombu", "bare"),
            ("With the inbox", "inbox", "Bare kombu that inserts a row", "bare inbox"),
            (f"With the inbox, `batch={BATCH}`", "batches", "The row above", "inbox"),
        )
    ]
    table = harness.table(["Consumer", "Events a second", "Compared with", "Ratio"], rows)
    return {
        "consumers": f"{table}\n\nMemory: {early:.0f} MB after {count // 10:,} events, {late:.0f} MB after {count:,}."
    }
