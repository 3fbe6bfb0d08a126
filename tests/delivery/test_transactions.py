"""Nothing is published before a commit, or after a rollback of any kind."""

import contextlib
import gc
import itertools
import random
import threading

import pytest
from django.db import DatabaseError, IntegrityError, OperationalError, connections, transaction
from django.test import TestCase

import flu_django as flu
from flu_django.events.message import Message
from tests.app.models import Author, Book
from tests.history.rows import sessions
from tests.support.databases import Router
from tests.support.marks import across_databases
from tests.support.waiting import run_in_threads, wait_until


def write(name):
    Author.objects.create(name=name)


def published(broker):
    return [event.after("name") for event in broker.flushed()]


def atomic(**options):
    return transaction.atomic(Router.alias, **options)


def test_events_wait_for_the_commit(each_database, rabbit):
    with atomic():
        write("a")
        with atomic():
            write("b")
        assert (flu.flush(), published(rabbit)) == (0, [])
    assert published(rabbit) == ["a", "b"]


def test_rolled_back_transaction_publishes_nothing(each_database, rabbit):
    with contextlib.suppress(KeyError), atomic():
        write("a")
        raise KeyError
    write("b")
    assert published(rabbit) == ["b"]


def test_savepoint_rolled_back_by_hand(each_database, rabbit):
    with atomic():
        older_than_any_event = each_database.savepoint()
        write("a")
        each_database.savepoint_rollback(older_than_any_event)
        write("b")
        sid = each_database.savepoint()
        for name in "cd":
            write(name)
            each_database.savepoint_rollback(sid)
        write("e")
    assert published(rabbit) == ["b", "e"]


def test_aborted_postgresql_transaction_publishes_nothing(postgresql, rabbit):
    with atomic():
        write("a")
        with pytest.raises(DatabaseError), postgresql.cursor() as cursor:
            cursor.execute("SELECT 1 / 0")
    assert (Author.objects.count(), published(rabbit)) == (0, [])


def test_commit_that_fails_publishes_nothing(each_database, rabbit):
    with pytest.raises(IntegrityError), atomic():
        write("a")
        Book.objects.create(author_id=10**6)
    write("b")
    assert published(rabbit) == ["b"]


def test_connection_closed_in_a_transaction_publishes_nothing(each_database, rabbit):
    with atomic():
        write("a")
        each_database.close()
    with atomic():
        write("b")
    assert published(rabbit) == ["b"]


def test_connection_that_breaks_before_its_commit_publishes_nothing(postgresql, rabbit):
    def terminate(pid):
        with connections["default"].cursor() as cursor:
            cursor.execute("SELECT pg_terminate_backend(%s, 10000)", [pid])

    with pytest.raises(OperationalError), atomic():
        write("a")
        run_in_threads(lambda: terminate(postgresql.connection.info.backend_pid))
    assert (published(rabbit), Author.objects.count()) == ([], 0)


def execute(connection, *statements):
    with connection.cursor() as cursor:
        for statement in statements:
            cursor.execute(statement)


@pytest.mark.parametrize("block", ["transaction.atomic()", "contextlib.nullcontext()"])
def test_commit_whose_answer_is_lost_is_published(postgresql, database_proxy, rabbit, processes, block):
    execute(  # The commit waits for a lock, so that the link can be stopped before its answer.
        postgresql,
        "CREATE FUNCTION slow() RETURNS trigger LANGUAGE plpgsql"
        " AS 'BEGIN PERFORM pg_advisory_xact_lock(1); RETURN NULL; END'",
        "CREATE CONSTRAINT TRIGGER slow AFTER INSERT ON app_author INITIALLY DEFERRED"
        " FOR EACH ROW EXECUTE FUNCTION slow()",
        "SELECT pg_advisory_lock(1)",
    )
    script = f"""
        import contextlib, time
        from django.db import OperationalError, transaction
        from tests.app.models import Author
        try:
            with {block}:
                Author.objects.create(name="a")
        except OperationalError:
            print("No answer.")
        time.sleep(100)
    """
    try:
        writer = processes.script(script, DATABASES=database_proxy.databases)
        wait_until(lambda: sessions(postgresql, "wait_event = 'advisory'"))
        database_proxy.hang()
        execute(postgresql, "SELECT pg_advisory_unlock_all()")
        wait_until(Author.objects.exists)
        database_proxy.cut()
        database_proxy.heal()
        writer.wait_for_output("No answer.")
    finally:
        execute(postgresql, "SELECT pg_advisory_unlock_all()", "DROP FUNCTION slow CASCADE")
    assert rabbit.one().after("name") == "a"


RAW_ENDS = {
    "COMMIT": lambda connection: execute(connection, "COMMIT"),
    "in lower case": lambda connection: execute(connection, "  commit"),
    "after a query": lambda connection: execute(connection, "SELECT 1; COMMIT"),
    "ROLLBACK": lambda connection: execute(connection, "ROLLBACK"),
    "the driver's commit": lambda connection: connection.connection.commit(),
    "the driver's rollback": lambda connection: connection.connection.rollback(),
    "the driver's execute": lambda connection: connection.connection.execute("COMMIT"),
    "the driver's cursor": lambda connection: connection.connection.cursor().execute("COMMIT"),
}


@pytest.mark.parametrize("rolls_back", [True, False])
@pytest.mark.parametrize("end", RAW_ENDS)
def test_transaction_that_is_ended_behind_djangos_back(postgresql, rabbit, end, rolls_back):
    with atomic():
        write("a")
        RAW_ENDS[end](postgresql)
        write("b")
        transaction.set_rollback(rolls_back)
    remaining = list(Author.objects.order_by("pk").values_list("name", flat=True))
    assert remaining == ["a"] * ("rollback" not in end.lower()) + ["b"] * (not rolls_back)
    assert published(rabbit) == remaining


def test_implicit_commit_of_mysql_commits_the_events_too(use_database, rabbit):
    connection = use_database("mariadb")
    with atomic():
        write("a")
        execute(connection, "DROP TABLE IF EXISTS nothing_of_ours")
        write("b")
        transaction.set_rollback(True, "mariadb")
    assert published(rabbit) == list(Author.objects.values_list("name", flat=True)) == ["a"]


def test_savepoints_of_raw_sql_and_of_the_driver(postgresql, rabbit):
    with atomic():
        write("a")
        execute(postgresql, "SAVEPOINT own")
        write("b")
        with pytest.raises(DatabaseError):
            execute(postgresql, "SELECT 1 / 0")
        execute(postgresql, "rollback to own")
        write("c")
        with postgresql.connection.transaction(force_rollback=True):
            write("d")
        write("e")
    assert published(rabbit) == ["a", "c", "e"]


def test_huge_transaction_holds_few_events_and_one_hook(postgresql, rabbit):
    def in_memory():
        return sum(type(each) is Message for each in gc.get_objects())

    before = in_memory()
    with atomic():
        for number in range(3200):
            flu.publish("counted", {"number": number})
        assert (in_memory() - before <= 500, len(postgresql.run_on_commit)) == (True, 1)
    assert [event.data["number"] for event in rabbit.flushed()] == list(range(3200))


def test_deadlock_victim_that_carries_on_publishes_only_what_follows(use_database, events):
    use_database("mariadb")
    with flu.muted():
        Book.objects.bulk_create([Book(pk=1), Book(pk=2)])
    barrier = threading.Barrier(2)

    def cross(first, second):
        with atomic():
            write(f"before {first}")
            Book.objects.select_for_update().get(pk=first)
            barrier.wait(30)
            with contextlib.suppress(OperationalError):
                Book.objects.select_for_update().get(pk=second)
            write(f"after {first}")

    run_in_threads(lambda: cross(1, 2), lambda: cross(2, 1))
    assert sorted(published(events)) == sorted(Author.objects.values_list("name", flat=True))
    assert Author.objects.count() == 3


def test_each_database_decides_over_its_own_events(use_database, rabbit):
    use_database("sqlite")
    use_database("default")
    with transaction.atomic():
        write("rolled back")
        with transaction.atomic("sqlite"):
            Author.objects.using("sqlite").create(name="committed")
        assert published(rabbit) == ["committed"]
        with transaction.atomic("sqlite"):
            flu.publish("rolled back", {}, using="sqlite")
            transaction.set_rollback(True, "sqlite")
        transaction.set_rollback(True)
    assert rabbit.flushed() == []


def test_one_on_commit_hook_releases_the_events_of_an_ordinary_commit(database, events, monkeypatch):
    run_hooks, seen = database.run_and_clear_commit_hooks, []

    def observe():
        monkeypatch.undo()
        seen.append((len(database.run_on_commit), events.take()))
        run_hooks()
        seen.append(published(events))

    monkeypatch.setattr(database, "run_and_clear_commit_hooks", observe)
    with atomic():
        write("a")
        write("b")
    assert seen == [(1, []), ["a", "b"]]


def test_hook_that_raises_costs_no_event(each_database, rabbit):
    with pytest.raises(ZeroDivisionError), atomic():
        each_database.on_commit(lambda: 1 / 0)
        write("a")
    assert published(rabbit) == ["a"]


def test_write_by_an_earlier_hook_follows_the_transactions_events(each_database, rabbit):
    with atomic():
        each_database.on_commit(lambda: write("b"))
        write("a")
    assert published(rabbit) == ["a", "b"]


def test_transactions_managed_by_hand(use_database, rabbit):
    connection = use_database("postgresql")
    connection.set_autocommit(False)
    write("a")
    connection.rollback()
    with atomic():
        write("b")
    write("c")
    assert published(rabbit) == []
    connection.commit()
    assert published(rabbit) == ["b", "c"]
    connection.set_autocommit(True)
    assert published(rabbit) == []


@pytest.mark.parametrize("kind", ["mariadb", "sqlite"])
def test_return_to_autocommit_commits_what_is_open(use_database, events, kind):
    connection = use_database(kind)
    connection.set_autocommit(False)
    write("a")
    connection.set_autocommit(True)
    assert (published(events), Author.objects.count()) == (["a"], 1)


def test_captured_commit_callbacks_publish_inside_a_test_case(database, events):
    with (block := atomic()):
        block._from_testcase = True
        write("outside")
        with TestCase.captureOnCommitCallbacks(execute=True):
            write("a")
            sid = database.savepoint()
            write("b")
            database.savepoint_rollback(sid)
        assert published(events) == ["a"]
        transaction.set_rollback(True)
    assert published(events) == []


@across_databases("seed", range(4))
def test_random_nestings_publish_exactly_the_rows_that_remain(each_database, rabbit, seed):
    chance, names = random.Random(seed), map(str, itertools.count())

    def run(depth):
        sids = []
        for _ in range(chance.randint(1, 5)):
            step = chance.choice(["write", "write", "block", "savepoint", "rollback", "raise"])
            if step == "write":
                write(next(names))
            elif step == "block" and depth < 4:
                with contextlib.suppress(KeyError), atomic(savepoint=chance.random() < 0.8):
                    run(depth + 1)
            elif step == "savepoint" and depth:
                sids.append(each_database.savepoint())
            elif step == "rollback" and sids:
                del sids[chance.randrange(len(sids)) + 1 :]
                each_database.savepoint_rollback(sids[-1])
            elif step == "raise" and depth and chance.random() < 0.5:
                raise KeyError
            if each_database.needs_rollback:
                return

    for _ in range(60):
        with contextlib.suppress(KeyError), atomic():
            run(1)
    remaining = list(Author.objects.order_by("pk").values_list("name", flat=True))
    assert 0 < len(remaining) < int(next(names))
    assert published(rabbit) == remaining
