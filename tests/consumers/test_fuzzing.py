"""Seeded runs through the decoder, the schedule, the pool and the table. The test plays the broker."""

import contextlib
import copy
import json
import random
import threading
from collections import Counter, defaultdict, deque

import pytest
from django.db import transaction

import flu_django as flu
from flu_django.broker.protocol import Delivery
from flu_django.consumers.queue.jobs import JobMaker
from flu_django.consumers.worker import schedule as schedule_module
from flu_django.consumers.worker.pool import Pool
from flu_django.consumers.worker.schedule import Schedule
from flu_django.events import wire
from flu_django.exceptions import InvalidEventError
from flu_django.models import ParkedEvent
from flu_django.models.deferred import DeferredEvent
from flu_django.operations.readable import format_event
from tests.support.marks import across_databases, first_only
from tests.support.waiting import wait_until

WINDOW = 16
ODD_VALUES = [None, True, 0, -1, 2**70, 1e308, "", " ", "\0", "\ud800", "é" * 300, "x" * 5000, [], [[]], [1, 2], {}]
ODD_VALUES += [{"a": []}, {"a": {"added": 1}}, "0001-01-01T00:00:00+14:00", "0001-01-01", "9999-12-31T23:59:59Z"]
SOUND = {
    "meta": {"name": "update order", "emitter": "shop", "kind": "entity_change", "status": "new"}
    | {"timestamp": "2026-03-01T09:30:00Z", "sequence": 1, "requestId": "r", "requestMetadata": {}, "causationId": "c"},
    "data": {"entityId": 7, "entityName": "order", "actionName": "update", "changes": {"total": [1, 2]}}
    | {"associations": {}, "relations": {"tags": {"added": [1]}}, "state": {}, "requestId": "r", "requestMetadata": {}},
}


def mutant(chance, number):
    document = copy.deepcopy(SOUND)
    document["meta"]["id"] = f"id-{number}"
    for _ in range(chance.randint(1, 3)):
        section = document[chance.choice(["meta", "data"])]
        section[chance.choice([*section, "key", "traceparent"])] = chance.choice(ODD_VALUES)
    body = json.dumps(document).encode()
    at, depth = chance.randrange(len(body)), chance.choice([50, 900, 970, 990, 5000])
    damaged = [body[:at], body[:at] + chance.randbytes(1) + body[at + 1 :]]
    return chance.choice([*[body] * 9, *damaged, body.replace(b'Id": 7', b'Id": ' + b"[" * depth + b"]" * depth)])


class Queue:
    """A broker's queue with one consumer."""

    def __init__(self, bodies):
        self.failures = []
        self.pool = Pool(4, self.failures.append)
        self.schedule = Schedule("work", "worker", self.pool, lambda: True, lambda: None)
        self.ready = deque(Delivery(tag, "", body, False, {}) for tag, body in enumerate(bodies))
        self.unacked = {}

    def take_turn(self, count=WINDOW):
        for delivery in self.schedule.take_settled():
            del self.unacked[delivery.receipt]
        sent = [self.ready.popleft() for _ in range(min(count, WINDOW - len(self.unacked), len(self.ready)))]
        self.unacked |= {delivery.receipt: delivery for delivery in sent}
        if sent:
            self.schedule.add(list(map(JobMaker("work").job_of, sent)), WINDOW)
        self.schedule.defer_stale_lanes()
        self.pool.keep_time(0.001)
        assert not self.failures

    def cut(self):
        self.schedule.forget()
        self.ready.extendleft(each._replace(redelivered=True) for each in reversed(self.unacked.values()))
        self.unacked = {}

    def is_done(self):
        return not (self.ready or self.unacked or self.schedule.is_busy or DeferredEvent.objects.exists())


@contextlib.contextmanager
def serving(bodies):
    before, queue = set(threading.enumerate()), Queue(bodies)
    queue.schedule.open()
    try:
        yield queue
    finally:
        queue.schedule.close(for_good=True)
        queue.pool.close()
        for thread in set(threading.enumerate()) - before:
            thread.join(30)


def test_decoder_gives_a_usable_event_or_says_why_not():
    chance, outcomes = random.Random(1), Counter()
    for number in range(5000):
        try:
            event = wire.decode(mutant(chance, number))
        except InvalidEventError:
            outcomes["refused"] += 1
            continue
        outcomes["read"] += 1
        assert all(type(part) is dict for part in (event.changes, event.associations, event.relations, event.state))
        assert event.changed("tags") in (True, False) and event.after("title", 1) == 1
        assert format_event(event)
    assert min(outcomes["read"], outcomes["refused"]) > 1000


@across_databases("options", [{"ordered": False}, {"concurrency": 3}])
def test_each_mutant_is_handled_or_parked_also_after_a_wait(each_database, configure, options):
    configure(QUEUES={"work": {**options, "retry_delay": 0}})
    chance, handled = random.Random(2), []

    @flu.subscribe("work", status=None, id="note", atomic=False, using=each_database.alias)
    def note(event):
        if flu.current_attempt() == 1:
            raise flu.Retry
        handled.append(event)

    with serving(bodies := {mutant(chance, number) for number in range(120)}) as queue:
        wait_until(lambda: queue.take_turn() or queue.is_done(), 120)
    assert len(handled) + ParkedEvent.objects.filter(reason="undecodable").count() == len(bodies)
    assert 20 < len(handled) < 100


@pytest.mark.parametrize("batch", [None, 5])
@pytest.mark.parametrize("concurrency", first_only(3, 1))
@pytest.mark.parametrize("seed", first_only(1, 2))
def test_order_holds_through_failures_pauses_and_cut_links(database, configure, monkeypatch, seed, concurrency, batch):
    monkeypatch.setattr(schedule_module, "CROWDING_SECONDS", 0.005)
    monkeypatch.setattr(schedule_module, "HOLDING_SECONDS", 0.05)
    monkeypatch.setattr(schedule_module, "LOADED_SECONDS", 0.05)
    configure(QUEUES={"work": {"concurrency": concurrency, "retry_delay": 0.005, "prefetch": WINDOW}})
    chance, committed = random.Random(seed), defaultdict(list)
    keys = chance.choices("abcde", [8, 4, 2, 1, 1], k=150)
    failures = {handler: chance.choices([0, 1, 2], [20, 2, 1], k=len(keys)) for handler in ("first", "second")}

    def handle(handler, events):
        numbers = [event.data["number"] for event in events]
        if any(flu.current_attempt() <= failures[handler][number] for number in numbers):
            raise flu.Retry
        transaction.on_commit(lambda: committed[handler].extend(numbers))

    flu.subscribe("work", id="first", batch=batch)(lambda given: handle("first", given if batch else [given]))
    flu.subscribe("work", id="second")(lambda event: handle("second", [event]))
    bodies = [wire.encode("work", "manual", "shop", {"number": n}, {}, key=key).body for n, key in enumerate(keys)]
    with serving(bodies) as queue:

        def meddle():
            queue.take_turn(chance.randint(0, 6))
            if (roll := chance.random()) < 0.04:
                queue.cut()
            elif roll < 0.08:
                queue.schedule.close()
            elif roll > 0.5:
                queue.schedule.open()
            return queue.is_done()

        wait_until(meddle, 120)
    for numbers in (committed["first"], committed["second"]):
        assert sorted(numbers) == list(range(len(keys)))
        for key in "abcde":
            lane = [number for number in numbers if concurrency == 1 or keys[number] == key]
            assert lane == sorted(lane)
