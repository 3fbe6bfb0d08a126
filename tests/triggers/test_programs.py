"""Random programs do the same under triggers as untracked, and make the events of ORM capture."""

import io

import pytest
from django.db import connections

from tests.app.models import Ticket
from tests.support.waiting import run_in_threads
from tests.transparency import programs, twins
from tests.transparency.copies import Copy
from tests.transparency.programs import KEYS, TAGS, Program, compare
from tests.transparency.test_programs import SETUPS

pytestmark = pytest.mark.usefixtures("use_triggers")

SUITABLE = [setup for setup in SETUPS if setup.startswith("postgresql") and setup != "postgresql-view"]


def cases():
    yield "postgresql", 0, 40
    yield from (pytest.param(setup, 1, 120, marks=pytest.mark.soak) for setup in SUITABLE)


def by_row(events):
    """One statement may come to its rows in any order. The events of one row keep theirs."""
    return [(event.key, event.name, event.data) for event in sorted(events, key=lambda event: event.key)]


@pytest.mark.soak
@pytest.mark.parametrize(("setup", "seed", "steps"), list(cases()))
def test_program_makes_the_same_events_under_both_captures(postgresql, outbox, configure, setup, seed, steps):
    told = {}
    for capture in ("orm", "triggers"):
        configure(CAPTURE=capture)
        told[capture] = compare(postgresql, outbox, f"{setup} {seed}", steps, **SETUPS[setup])
    assert sum(map(len, told["triggers"])) > steps / 4
    for step, (expected, found) in enumerate(zip(*told.values(), strict=True)):
        assert by_row(found) == by_row(expected), step


class RawProgram(Program):
    """With writes that the ORM does not see."""

    def _run(self, sql, *params):
        tables = {"papers": self._Paper, "folders": self._Folder, "links": self._Paper.tags.through}
        with self._connection.cursor() as cursor:
            cursor.execute(sql.format(**{name: model._meta.db_table for name, model in tables.items()}), params)

    def raw_update(self):
        self._run("UPDATE {papers} SET n = n + 1, folder_id = %s WHERE id = ANY(%s)", self._folder_key(), self._keys())

    def raw_upsert(self):
        self._run(
            "INSERT INTO {papers} AS p (id, title, status, n) SELECT unnest(%s), 'raw', 'draft', 0"
            " ON CONFLICT (id) DO UPDATE SET n = p.n + 1",
            self._keys(),
        )

    def raw_delete_that_cascades(self):
        self._run(self._pick("DELETE FROM {folders} WHERE id = %s", "DELETE FROM {papers} WHERE id = %s"), self._key())

    def raw_new_key_that_cascades(self):
        self._run("UPDATE {folders} SET id = 5 - id WHERE id = %s", self._pick(1, 2, 3, 4))

    def raw_writes_in_one_statement(self):
        self._run(
            "WITH touched AS (UPDATE {papers} SET title = 'b' WHERE id = ANY(%s) RETURNING id)"
            " INSERT INTO {links} (paper_id, tag_id) SELECT id, %s FROM touched ON CONFLICT DO NOTHING",
            self._keys(),
            self._pick(*TAGS),
        )

    def raw_moved_links(self):
        self._run("UPDATE {links} SET paper_id = %s WHERE paper_id = %s", self._key(), self._key())

    def raw_copy(self):
        rows = "".join(f"{pk}\tcopied\tdraft\t1\n" for pk in self._random.sample(range(1, 3 * len(KEYS)), 2))
        statement = f"COPY {self._Paper._meta.db_table} (id, title, status, n) FROM STDIN"
        with self._connection.cursor() as cursor, self._connection.wrap_database_errors:
            if hasattr(cursor.cursor, "copy_expert"):
                cursor.copy_expert(statement, io.StringIO(rows))
            else:
                with cursor.copy(statement) as copy:
                    copy.write(rows)


def cascades(connection, paper):
    through = paper.tags.through
    for model, name, rule in [
        (paper, "folder", "CASCADE"),
        (paper, "origin", "SET NULL"),
        (through, "paper", "CASCADE"),
    ]:
        field = model._meta.get_field(name)
        twins.run(
            connection,
            f"ALTER TABLE {model._meta.db_table} ADD FOREIGN KEY ({field.column})"
            f" REFERENCES {field.related_model._meta.db_table} ON DELETE {rule} ON UPDATE CASCADE",
        )


class CascadingCopy(Copy):
    """A row's links end with it, since the database deletes them after the row."""

    def _apply(self, event):
        if event.data.get("relations") and (event.entity_name, event.entity_id) not in self.rows:
            assert not event.data["relations"]["tags"]["added"]  # Removed while another writer's delete was open.
            return
        super()._apply(event)
        if event.name == "destroy paper":
            self.links = {link for link in self.links if link[0] != event.entity_id}


@pytest.mark.parametrize(("writers", "steps"), [(1, 100), (3, 40), pytest.param(4, 300, marks=pytest.mark.soak)])
def test_events_of_raw_sql_rebuild_the_tables(postgresql, outbox, configure, enter, writers, steps):
    configure(CAPTURE="triggers")
    library = twins.libraries().tracked
    enter(twins.tables(postgresql, *vars(library).values()))
    programs.prepare(postgresql, library, cascades)
    succeeded = set()

    def write(seed):
        twins.run(connection := connections["default"], "SET deadlock_timeout = 20")
        program = RawProgram(library, connection, seed)
        for _ in range(steps):
            succeeded.update(name for name, ending, _ in program._step() if ending == "returned")

    run_in_threads(*(lambda seed=seed: write(seed) for seed in range(writers)))
    assert len({name for name in succeeded if name.startswith("raw_")}) >= 5
    copy = CascadingCopy().apply(outbox.take())
    assert (copy.rows, copy.links) == programs.tables_of(postgresql, library)


WITH_PSYCOPG2 = """
import sys

sys.modules["psycopg"] = None

import django

django.setup()

import io

from django.db import connection
from psycopg2 import extras, sql

import flu_django as flu
from tests.transparency.copies import Outbox
from tests.transparency.programs import compare

compare(connection, outbox := Outbox(), "psycopg2", 25)
with flu.scope({"by": "driver"}), connection.cursor() as cursor:
    cursor.copy_expert("COPY app_ticket FROM STDIN", io.StringIO("%032x\\t1\\n" % 1))
    extras.execute_values(cursor.cursor, "INSERT INTO app_ticket VALUES %s", [("%032x" % 2, 2)])
    cursor.execute(sql.SQL("UPDATE {} SET seat = 3 WHERE seat = 2").format(sql.Identifier("app_ticket")))
print(connection.Database.__name__, [(event.after("seat"), event.request_metadata["by"]) for event in outbox.take()])
"""


@pytest.mark.soak
def test_under_psycopg2(use_triggers, outbox, processes):
    use_triggers(Ticket)
    output = processes.python("-c", WITH_PSYCOPG2, flu={"CAPTURE": "triggers"}).finish(timeout=120)
    assert "psycopg2 [(1, 'driver'), (2, 'driver'), (3, 'driver')]" in output
