"""Beside other writers, tracking adds no wait, no deadlock and no serialization failure, and its events stay true."""

import contextlib
import itertools
import threading
from functools import partial

import pytest
from django.db import Error, IntegrityError, OperationalError, connections, models, transaction
from django.db.models import F

import flu_django as flu
from tests.support.databases import Router
from tests.support.waiting import run_in_threads, wait_until
from tests.transparency import sessions, twins
from tests.transparency.copies import Copy, rows_of

ROWS = [(key, name, "draft", 0) for key, name in zip(range(10, 90, 10), "abcdefgh", strict=True)]


def save(rows):
    row = rows.get(pk=10)
    row.n = 7
    row.save()


def upsert(rows, key):
    named = connections[Router.alias].features.supports_update_conflicts_with_target
    rows.bulk_create(
        [rows.model(pk=key, n=7)], update_conflicts=True, update_fields=["n"], unique_fields=["pk"] * named
    )


OF_ROW_10 = {
    "save": save,
    "update": lambda rows: rows.filter(pk=10).update(n=F("n") + 1),
    "bulk_update": lambda rows: rows.bulk_update([rows.model(pk=10, n=7)], ["n"]),
    "upsert": lambda rows: upsert(rows, 10),
    "update_or_create": lambda rows: rows.update_or_create(pk=10, defaults={"n": 7})[1],
    "delete": lambda rows: rows.model(pk=10).delete(),
}
# No index has the name.
OF_ROWS_NAMED_A = {
    "update by name": lambda rows: rows.filter(name="a").update(n=F("n") + 1),
    "delete by name": lambda rows: rows.filter(name="a").delete(),
}
OF_NEW_ROW_15 = {
    "save new": lambda rows: rows.model(pk=15).save(),
    "upsert new": lambda rows: upsert(rows, 15),
    "ignore_conflicts": lambda rows: len(rows.bulk_create([rows.model(pk=15)], ignore_conflicts=True)),
    "get_or_create": lambda rows: rows.get_or_create(pk=15)[1],
}
WRITES = OF_ROW_10 | OF_ROWS_NAMED_A | OF_NEW_ROW_15

RIVALS = {
    "changes it": lambda rows: rows.filter(pk=10).update(n=100),
    "deletes it": lambda rows: rows.model(pk=10).delete(),
    "renames it": lambda rows: rows.filter(pk=10).update(name="z"),
    "gives another its name": lambda rows: rows.filter(pk=20).update(name="a"),
    "inserts it": lambda rows: rows.create(pk=15, n=100),
}
CLASHES = [
    *itertools.product(OF_ROW_10 | OF_ROWS_NAMED_A, ["changes it", "deletes it"]),
    *itertools.product(OF_ROWS_NAMED_A, ["renames it"]),
    *itertools.product(OF_NEW_ROW_15, ["inserts it"]),
]

SERVERS = [(kind, level) for kind in ("postgresql", "mariadb") for level in ("read committed", "repeatable read")]


def on_each_server(*slow):
    """`make test` leaves out those of SERVERS that are given."""
    cases = [
        pytest.param(each, id="-".join(each).replace(" ", "-"), marks=pytest.mark.soak if each in slow else [])
        for each in SERVERS
    ]
    return pytest.mark.parametrize("arena", cases, indirect=True)


class Arena:
    """Twin tables on one server, at one isolation level."""

    def __init__(self, connection, level, events, pair):
        self.connection, self.level, self.events, self.pair = connection, level, events, pair

    def reset(self, model):
        twins.run(self.connection, f"DELETE FROM {model._meta.db_table}")
        twins.fill(self.connection, model, "id, name, status, n", ROWS)
        return self.rows(model)

    def rows(self, model):
        return rows_of(self.connection, model)

    def check_events(self, model, start, events=None):
        events = self.events.take() if events is None else events
        if model is self.pair.tracked:
            assert Copy(start).apply(events).rows == self.rows(model)

    def compare(self, play, cases):
        """`play` gives a case's possible endings, and tracking may add none. Every case that fails is named."""
        failures = []
        for case in cases:
            expected = play(self.pair.untracked, *case)
            try:
                if added := play(self.pair.tracked, *case) - expected:
                    failures.append(f"{case}\n    tracked {added}\n  untracked {expected}")
            except AssertionError as error:
                failures.append(f"{case}\n  {error}")
        if failures:
            pytest.fail("\n".join(failures), pytrace=False)

    def ending(self, model, outcome):
        return outcome, *(row for row in twins.stored(self.connection, model, "id, name, n") if row[0] <= 20)

    def scans_wait(self):
        """The writes for which InnoDB itself locks rows that do not match."""
        if self.connection.vendor != "mysql":
            return set()
        return {"delete by name"} if self.level == "read committed" else set(OF_ROWS_NAMED_A)


@pytest.fixture
def arena(request, use_database, outbox, make_rows, enter):
    kind, level = request.param
    connection = use_database(kind)
    # With a default for its key, as a UUID has, a new row is saved by an INSERT alone.
    pair = make_rows(connection, lambda: {"id": models.IntegerField(primary_key=True, default=0)})
    arena = Arena(connection, level, outbox, pair)
    enter(sessions.isolation(connection, level))
    return arena


def outcome_of(write, model, block=contextlib.nullcontext):
    try:
        with block():
            return f"returned {WRITES[write](model.objects)}"
    except (Error, model.DoesNotExist) as error:
        # Not by its text: PostgreSQL words one failure to serialize in several ways.
        return f"raised {type(error).__name__} {getattr(error.__cause__, 'sqlstate', None) or error.args[0]}"


def atomic():
    return transaction.atomic(Router.alias)


def write_other_rows(connection, model):
    table = model._meta.db_table
    twins.run(connection, f"UPDATE {table} SET n = 1 WHERE id = 50")
    twins.fill(connection, model, "id, name, status, n", [(key, "", "", 0) for key in (5, 17, 99)])


@contextlib.contextmanager
def undone(connection):
    twins.run(connection, "BEGIN")
    try:
        yield
    finally:
        twins.run(connection, "ROLLBACK")


@on_each_server()
def test_write_passes_the_rows_that_another_has_locked(arena, enter):
    other = enter(sessions.another(arena.connection))
    sessions.limit_lock_waits(arena.connection, 1)

    def play(model, write):
        start = arena.reset(model)
        with undone(other):
            write_other_rows(other, model)
            outcome = outcome_of(write, model)
        arena.check_events(model, start)
        assert outcome.startswith("returned"), outcome
        return {arena.ending(model, outcome)}

    arena.compare(play, [(write,) for write in WRITES if write not in arena.scans_wait()])


@on_each_server()
def test_write_leaves_other_rows_and_the_gaps_between_them_free(arena, enter):
    other = enter(sessions.another(arena.connection))
    sessions.limit_lock_waits(other, 1)

    def play(model, write):
        start = arena.reset(model)
        with atomic(), undone(other):
            outcome = outcome_of(write, model)
            try:
                write_other_rows(other, model)
                if other.vendor == "postgresql" and "delete" not in write and write != "update_or_create":
                    # As the check of a foreign key does.
                    twins.run(other, f"SELECT FROM {model._meta.db_table} WHERE id = 10 FOR KEY SHARE")
            except OperationalError as error:
                outcome = f"kept the other waiting: {error}"
        arena.check_events(model, start)
        assert outcome.startswith("returned"), outcome
        return {arena.ending(model, outcome)}

    scans = arena.scans_wait() if arena.level == "repeatable read" else ()
    arena.compare(play, [(write,) for write in WRITES if write not in scans])


@pytest.fixture
def overlap(arena, enter):
    """Plays a write that starts before its rival commits."""
    submit, writer = enter(sessions.thread(arena.connection))
    session = submit(sessions.session_id, writer).result()

    def play(model, write, rival, block=contextlib.nullcontext):
        arena.reset(model)
        with atomic(), flu.muted():
            RIVALS[rival](model.objects)
            start = arena.rows(model)
            writing = submit(outcome_of, write, model, block)
            wait_until(lambda: writing.done() or sessions.is_waiting(arena.connection, session))
        outcome = writing.result()
        arena.check_events(model, start)
        return {arena.ending(model, outcome)}

    return play


@on_each_server()
@pytest.mark.parametrize(
    "block",
    [pytest.param(contextlib.nullcontext, id="autocommit"), pytest.param(atomic, id="atomic", marks=pytest.mark.soak)],
)
def test_write_that_waits_for_a_rival_ends_as_it_does_untracked(arena, overlap, block):
    arena.compare(partial(overlap, block=block), CLASHES)


@pytest.mark.soak
@on_each_server(SERVERS[0], SERVERS[3])
def test_rival_between_any_two_statements_gives_an_ending_that_is_possible_untracked(arena, enter, overlap):
    submit, other = enter(sessions.thread(arena.connection))
    submit(sessions.limit_lock_waits, other, 0).result()

    def play_once(model, write, rival, turn):
        """The rival comes before the statement of this number, or after the write if a lock stops it."""
        start, statements, came = arena.reset(model), itertools.count(), []

        def come():
            with contextlib.suppress(IntegrityError, OperationalError):
                came.append(submit(RIVALS[rival], model.objects).result())

        def let_in(execute, *arguments):
            if next(statements) == turn:
                come()
            return execute(*arguments)

        with arena.connection.execute_wrapper(let_in):
            outcome = outcome_of(write, model)
        if not came:
            come()
        arena.check_events(model, start)
        return arena.ending(model, outcome), next(statements) > turn

    def play(model, write, rival):
        endings = overlap(model, write, rival) if model is arena.pair.untracked else set()
        for turn in itertools.count():
            ending, more = play_once(model, write, rival, turn)
            endings.add(ending)
            if not more:
                break
        return endings

    arena.compare(play, [*CLASHES, *itertools.product(OF_ROWS_NAMED_A, ["gives another its name"])])


def in_four_threads(work):
    run_in_threads(*(partial(work, number) for number in range(4)))


def on(kind, level):
    return pytest.mark.parametrize("arena", [(kind, level)], ids=[kind], indirect=True)


@on("mariadb", "read committed")
def test_transactions_on_their_own_rows_do_not_deadlock(arena):
    all_hold_a_row = threading.Barrier(4, timeout=30)

    def update_two(model, number):
        (key, *_), (_, name, *_) = ROWS[number], ROWS[number + 4]
        with atomic():
            model.objects.filter(pk=key).update(n=1)
            all_hold_a_row.wait()
            model.objects.filter(name=name).update(n=1)

    for model in arena.pair:
        start = arena.reset(model)
        in_four_threads(partial(update_two, model))
        assert twins.stored(arena.connection, model, "n") == [(1,)] * 8
        arena.check_events(model, start)


@on("mariadb", "repeatable read")
def test_saves_of_new_keys_do_not_deadlock(arena):
    def save_new(model, all_are_about_to_insert, number):
        def meet(execute, sql, *arguments):
            if sql.startswith(f"INSERT INTO `{model._meta.db_table}`"):
                all_are_about_to_insert.wait()
            return execute(sql, *arguments)

        with connections[Router.alias].execute_wrapper(meet):
            model(pk=11 + number).save()

    for model in arena.pair:
        start = arena.reset(model)
        in_four_threads(partial(save_new, model, threading.Barrier(4, timeout=30)))
        assert twins.stored(arena.connection, model, "id")[:5] == [(10,), (11,), (12,), (13,), (14,)]
        arena.check_events(model, start)


@on("postgresql", "repeatable read")
def test_increments_in_autocommit_do_not_fail_to_serialize(arena):
    def count(model, number):
        for _ in range(5):
            model.objects.filter(pk=10).update(n=F("n") + 1)
            model(pk=10, n=F("n") + 1).save(update_fields=["n"], force_update=True)

    for model in arena.pair:
        start = arena.reset(model)
        in_four_threads(partial(count, model))
        assert model.objects.get(pk=10).n == 40
        arena.check_events(model, start)
