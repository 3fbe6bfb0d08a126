"""Polls of a queue and of an outbox, beside transactions that stay open and the dead rows that those keep."""

import contextlib
import random
import uuid

import pytest
from django.db import connections, transaction

from flu_django.broker.database import rows
from flu_django.db import floor
from flu_django.db.inserts import insert_new
from flu_django.db.raw import raw_query
from flu_django.delivery.table import OutboxTable
from flu_django.events.message import Message
from flu_django.models import OutboxEvent
from flu_django.models.deferred import DeferredEvent
from tests.support.marks import first_only
from tests.support.waiting import wait_until


class Queue:
    table = DeferredEvent._meta.db_table

    def __init__(self, alias):
        self._rows = rows.QueuedRows("work")
        self.floor = self._rows.floor

    def add(self, count=1):
        rows.insert({Message("id", "key", b""): ["work"] * count})

    def poll(self):
        return list(self._rows.heads(1000))


class Outbox:
    table = OutboxEvent._meta.db_table

    def __init__(self, alias):
        self._table = OutboxTable(alias, None)
        self.floor = self._table._floor

    def add(self, count=1):
        columns, row = ("event_id", "routing_key", "body"), (str(uuid.uuid4()), "key", b"")
        insert_new(connections[self._table.database], OutboxEvent, columns, [row] * count)

    def poll(self):
        return [head.id for head in self._table.heads(1000)]


@pytest.fixture(params=["postgresql", "mariadb"])
def server(request, use_database, monkeypatch):
    monkeypatch.setattr(floor, "_SWEEP_SHARE", 1e-9)  # A poll from the very start would make up for a mistake.
    for name in ("_SLOW_SECONDS", "_RAISE_SECONDS", "_WRITING_SECONDS", "_CHECK_SECONDS"):
        monkeypatch.setattr(floor, name, 0)
    return use_database(request.param)


@pytest.fixture
def session(server):
    """Opens another connection, whose transaction lasts until the test ends it."""
    with contextlib.ExitStack() as stack:

        def connect():
            other = stack.enter_context(contextlib.closing(server.copy()))
            other.set_autocommit(False)
            return other

        yield connect


@contextlib.contextmanager
def through(other):
    own, connections[other.alias] = connections[other.alias], other
    try:
        yield
    finally:
        connections[other.alias] = own


def committed(server, polled):
    return [number for (number,) in raw_query(server, f"SELECT id FROM {polled.table} ORDER BY id")]


def delete(server, polled, ids):
    for number in ids:  # One at a time, or InnoDB would wait for the open transactions' rows.
        raw_query(server, f"DELETE FROM {polled.table} WHERE id = {number}")


@pytest.mark.parametrize("seed", first_only(*range(5)))
@pytest.mark.parametrize("kind", [Queue, Outbox])
def test_poll_never_skips_a_row_that_commits_late(server, session, monkeypatch, kind, seed):
    monkeypatch.setattr(floor, "_STEP", 4)
    monkeypatch.setattr(floor, "_MARGIN", 1)
    chance, writers, polled = random.Random(seed), [session() for _ in range(3)], kind(server.alias)
    highest = passed = 0

    def write(writer):
        with through(writer):
            polled.add()

    steps = [write, lambda _: polled.add(5), lambda writer: writer.commit(), lambda writer: writer.rollback()]
    for step in chance.choices(steps, [3, 4, 3, 1], k=150):
        step(chance.choice(writers))
        for _ in range(chance.randrange(4)):
            ids = committed(server, polled)
            assert polled.poll() == ids
            passed += any(number < highest for number in ids)
            highest = max([highest, *ids])
            delete(server, polled, ids if chance.random() < 0.8 else [])
    assert passed > 10, "rows came late"
    assert polled.floor.id > highest - 100, "the floor was in use"


def pages_read(server, action):
    """On InnoDB it is the whole server's count, so other work can only raise it."""
    if server.vendor == "mysql":
        sql, block = "SHOW GLOBAL STATUS LIKE 'Innodb_buffer_pool_read_requests'", contextlib.nullcontext()
    else:
        sql = "SELECT sum(pg_stat_get_xact_blocks_fetched(oid)) FROM pg_class WHERE relname LIKE 'flu%'"
        block = transaction.atomic(server.alias)
    with block:
        before = int(raw_query(server, sql)[0][-1])
        action()
        return int(raw_query(server, sql)[0][-1]) - before


def keep_snapshot(old, polled):
    raw_query(old, "SET TRANSACTION ISOLATION LEVEL REPEATABLE READ")
    raw_query(old, f"SELECT count(*) FROM {polled.table}")


def leave_dead_rows(server, polled):
    polled.add(10_000)
    raw_query(server, f"DELETE FROM {polled.table}")
    raw_query(server, f"ANALYZE {'TABLE' * (server.vendor == 'mysql')} {polled.table}")  # As the server soon would.


@pytest.mark.parametrize("kind", [Queue, Outbox])
def test_poll_does_not_walk_the_rows_that_an_old_transaction_keeps(server, session, kind):
    keep_snapshot(session(), polled := kind(server.alias))
    leave_dead_rows(server, polled)
    assert pages_read(server, kind(server.alias).poll) > 60
    wait_until(lambda: pages_read(server, polled.poll) < 20)
    polled.add()
    assert polled.poll() == committed(server, polled) != []


def test_neither_does_a_quiet_queue_or_anything_else_that_a_worker_asks(server, session):
    raw_query(server, f"TRUNCATE {Queue.table}")  # A planner also goes by how deep earlier tests have left each index.
    keep_snapshot(session(), busy := Queue(server.alias))
    leave_dead_rows(server, busy)
    queues = [rows.QueuedRows(name) for name in ("work", "quiet", "calm", "idle")]

    def look():
        assert not any(each.heads(64) for each in queues)
        assert not rows.rows_after(queues[0].floor.id, 100)

    wait_until(lambda: pages_read(server, look) < 50)

    def pages_of_a_take():
        busy.add(3)
        ids = busy.poll()
        return pages_read(server, lambda: (queues[0].hold(ids, "me"), queues[0].read(ids), queues[0].delete(ids)))

    wait_until(lambda: pages_of_a_take() < 150)
