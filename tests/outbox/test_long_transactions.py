"""The relay beside transactions that stay open, and the dead rows that they keep."""

import contextlib
import random
import threading

import psycopg
import pytest
from django.db import connections, transaction

import flu_django as flu
from flu_django.conf import get_settings
from flu_django.delivery.sender import Sender
from flu_django.models import AbandonedEvent, OutboxEvent
from tests.support.marks import first_only
from tests.support.waiting import run_in_threads, wait_until

INSERT = "INSERT INTO flu_django_outboxevent (event_id, routing_key, key, body) SELECT %s, 'r', %s, ''"


@contextlib.contextmanager
def open_transaction(alias, write):
    """On a thread of its own, which commits as the block ends."""
    written, ending = threading.Event(), threading.Event()

    def hold():
        with contextlib.closing(connections[alias]), transaction.atomic(alias):
            write()
            written.set()
            ending.wait()

    (thread := threading.Thread(target=hold)).start()
    try:
        assert written.wait(30)
        yield
    finally:
        ending.set()
        thread.join()


@pytest.mark.parametrize("count", first_only(5, 1, 1200))
@pytest.mark.parametrize("kind", ["postgresql", "mariadb", "mariadb, repeatable read"])
def test_open_transaction_holds_no_committed_event_back(use_database, broker, processes, configure, kind, count):
    connection = use_database(kind.partition(",")[0])
    alias, database = connection.alias, dict(connection.settings_dict)
    if "," in kind:
        database["OPTIONS"] = {"isolation_level": "repeatable read"}
    configure(MAX_ATTEMPTS=2)
    broker.refuse("*.*.*.refused")
    with open_transaction(alias, lambda: flu.publish("late", {}, using=alias)):
        with transaction.atomic(alias):
            for name in ["refused"] * min(count, 5) + ["committed"] * count:
                flu.publish(name, {}, using=alias)
        processes.manage("flu", "relay", DATABASES={"default": database})
        wait_until(lambda: not OutboxEvent.objects.exists(), 40)
        assert (broker.names().count("committed"), AbandonedEvent.objects.count()) == (count, min(count, 5))
    assert broker.names(1) == ["late"]


@pytest.fixture
def connect(postgresql):
    with contextlib.ExitStack() as stack:
        given = postgresql.settings_dict
        options = {name.lower(): given[name] for name in ("HOST", "PORT", "USER", "PASSWORD")}
        yield lambda: stack.enter_context(contextlib.closing(psycopg.connect(dbname=given["NAME"], **options)))


def churn(connection, count):
    with connection.cursor() as cursor:
        cursor.execute(f"{INSERT} FROM generate_series(1, %s)", ["dead", None, count])
        cursor.execute("DELETE FROM flu_django_outboxevent WHERE event_id = 'dead'")


def pages_read(connection, action):
    """Of the outbox and its index, by this transaction alone."""
    fetched = "pg_stat_get_xact_blocks_fetched"
    sql = f"SELECT {fetched}(indexrelid) + {fetched}(indrelid) FROM pg_index"
    with transaction.atomic(), connection.cursor() as cursor:

        def read():
            cursor.execute(f"{sql} WHERE indrelid = 'flu_django_outboxevent'::regclass")
            return cursor.fetchone()[0]

        before = read()
        action()
        return read() - before


@pytest.mark.parametrize("holder", ["snapshot", "writer"])
def test_poll_does_not_walk_the_rows_that_an_old_transaction_keeps(postgresql, broker, connect, holder):
    old = connect()
    old.execute("SET TRANSACTION ISOLATION LEVEL REPEATABLE READ")
    old.execute(*([INSERT, ["late", None]] if holder == "writer" else ["SELECT 1"]))
    churn(postgresql, 20_000)
    with postgresql.cursor() as cursor:
        cursor.execute("ANALYZE flu_django_outboxevent")  # As autovacuum soon would. Until then a scan looks cheap.
    table = Sender("default", get_settings()).table
    wait_until(lambda: pages_read(postgresql, lambda: table.heads(1000)) < 20, 10)
    old.commit()
    assert len(table.heads(1000)) == (holder == "writer")


@pytest.mark.parametrize("seed", range(3))
def test_poll_sees_every_committed_row_whatever_is_open(postgresql, broker, connect, seed):
    chance, writers = random.Random(seed), [connect() for _ in range(4)]
    table = Sender("default", get_settings()).table

    def in_savepoint(writer):
        writer.execute("SAVEPOINT inner_block")
        writer.execute(INSERT, ["live", None])
        writer.execute(f"{chance.choice(['RELEASE', 'ROLLBACK TO'])} SAVEPOINT inner_block")

    steps = [
        lambda writer: writer.execute(INSERT, ["live", None]),
        lambda writer: writer.execute("DELETE FROM flu_django_outboxevent WHERE false"),  # A lock, and no id yet.
        lambda writer: churn(postgresql, 1100),
        in_savepoint,
        psycopg.Connection.commit,
        psycopg.Connection.rollback,
    ]
    for step in chance.choices(steps, [4, 1, 3, 2, 3, 1], k=200):
        step(chance.choice(writers))
        for _ in range(chance.randrange(4)):
            committed = list(OutboxEvent.objects.order_by("id").values_list("id", flat=True))
            assert [head.id for head in table.heads(1000)] == committed
            if committed and chance.random() < 0.8:
                table.delete(committed)


@pytest.mark.soak
def test_busy_writers_are_never_overtaken(postgresql, broker, processes):
    """Each takes turns on a few keys, with a lock that stands for the row's."""
    processes.manage("flu", "relay")
    versions = dict.fromkeys("abc", 0)

    def write(seed):
        chance = random.Random(seed)
        for _ in range(60):
            key = chance.choice(list(versions))
            with transaction.atomic(), connections["default"].cursor() as cursor:
                cursor.execute("SELECT pg_advisory_xact_lock(%s)", [ord(key)])
                versions[key] += 1
                flu.publish("counted", {"version": versions[key]}, key=key)
                cursor.execute("SELECT nextval('flu_django_outboxevent_id_seq') FROM generate_series(1, 700)")
                cursor.execute("SELECT pg_sleep(%s)", [chance.choice([0, 0, 0.01, 0.1])])

    flu.publish("started", {})
    broker.take(1)
    run_in_threads(*(lambda seed=seed: write(seed) for seed in range(4)))
    events = broker.take(240)
    for key, last in versions.items():
        assert [event.data["version"] for event in events if event.key == key] == list(range(1, last + 1))
