"""The ways in which capture spares a statement or memory, and the cases that each must leave to the longer way."""

import pytest
from django.db import models, transaction
from django.db.models import Subquery, Value
from django.db.models.functions import Repeat
from django.test.utils import CaptureQueriesContext

from flu_django.capture.orm import tables, updates
from tests.transparency import schemas, sessions
from tests.transparency.copies import summary
from tests.transparency.test_sizes import WIDTH, body, memory_below
from tests.transparency.twins import fill_with, run, stored


def reads_of(queries):
    return [query["sql"] for query in queries if query["sql"].startswith(("SELECT", "DECLARE"))]


def test_bulk_create_of_short_texts_reads_no_row_again(postgresql, make_rows, events):
    model = make_rows(postgresql, body).tracked
    with CaptureQueriesContext(postgresql) as queries:
        model.objects.bulk_create(model(pk=pk, body=pk % 2 * "x" or None) for pk in range(1, 601))
    assert reads_of(queries) == []
    assert [event.after("body", default=None) for event in events.take()] == ["x", None] * 300


@pytest.mark.parametrize("ignore_conflicts", [False, True])
def test_bulk_create_reports_long_texts_whole_and_in_order(each_database, make_rows, events, ignore_conflicts):
    model = make_rows(each_database, body).tracked
    texts = {pk: "é" * size for pk, size in enumerate([1, 1024, 1025, 0, 70_000, 3], 1)}
    model.objects.bulk_create([model(pk=pk, body=text) for pk, text in texts.items()], None, ignore_conflicts)
    assert [(event.entity_id, event.after("body")) for event in events.take()] == list(texts.items())


def test_bulk_create_does_not_hold_the_large_values_that_the_database_makes(postgresql, make_rows, outbox):
    for model in make_rows(postgresql, body, mask=["body"]):
        with memory_below(100 * WIDTH / 2):
            model.objects.bulk_create(model(body=Repeat(Value("0"), WIDTH)) for _ in range(100))
    assert summary(outbox.take(), "body") == [("create", pk, [None, "[FILTERED]"]) for pk in range(1, 101)]


def test_create_on_mariadb_is_one_statement_and_shows_what_a_hidden_trigger_did(use_database, make_rows, events):
    connection = use_database("mariadb")
    if not connection.features.can_return_rows_from_bulk_insert:
        pytest.skip("MySQL has no RETURNING")
    model = make_rows(connection).tracked
    tables.table_of(model, connection).expires += 60
    with sessions.another(connection) as other:
        schemas.changing_trigger(other, model)
    with CaptureQueriesContext(connection) as queries:
        model.objects.create(n=2)
    assert [query["sql"].split()[0] for query in queries] == ["BEGIN", "INSERT", "COMMIT"]
    assert events.one().after("status") == "final"


@pytest.mark.parametrize("kind", ["postgresql", "mariadb"])
def test_insert_goes_on_when_another_session_has_just_dropped_a_column(use_database, make_rows, events, kind):
    def members():
        return {
            "twice": models.GeneratedField(expression=Value(2), output_field=models.IntegerField(), db_persist=True)
        }

    connection = use_database(kind)
    for model in make_rows(connection, members):
        tables.table_of(model, connection).expires += 60
        with sessions.another(connection) as other:
            run(other, f"ALTER TABLE {model._meta.db_table} DROP COLUMN twice")
        model.objects.bulk_create([model(pk=1, n=5)], ignore_conflicts=True)
        assert stored(connection, model) == [(1, "draft", 5)]
    assert summary(events.take(), "n") == [("create", 1, [None, 5])]


@pytest.mark.soak
def test_large_delete_takes_no_memory_for_each_row(postgresql, make_rows, outbox):
    count = 3 * updates._MOST_RETURNED
    for model in make_rows(postgresql):
        fill_with(postgresql, model, count)
        model.objects.filter(pk=1).delete()  # So that first imports are not counted.
        with memory_below(60 * count):
            assert model.objects.filter(n=0).delete() == (count - 1, {"transparency.Row": count - 1})
    assert summary(outbox.take()) == [("destroy", pk) for pk in range(1, count + 1)]


def test_small_delete_reads_no_row_ahead(postgresql, make_rows, events):
    model = make_rows(postgresql).tracked
    fill_with(postgresql, model, 600)
    with CaptureQueriesContext(postgresql) as queries:
        model.objects.filter(n=0).delete()
    assert (reads_of(queries), len(events.take())) == ([], 600)


def test_delete_whose_subquery_locks_runs_it_once(postgresql, make_rows, events, monkeypatch):
    """As when workers take jobs from a table. A second run could lock other rows than the delete takes."""
    monkeypatch.setattr(updates, "_MOST_RETURNED", 1)
    model = make_rows(postgresql).tracked
    fill_with(postgresql, model, 5)
    with transaction.atomic(), CaptureQueriesContext(postgresql) as queries:
        jobs = model.objects.select_for_update(skip_locked=True).order_by("pk").values("pk")[:3]
        model.objects.filter(pk__in=Subquery(jobs)).delete()
    assert (reads_of(queries), summary(events.take())) == ([], [("destroy", pk) for pk in (1, 2, 3)])


@pytest.mark.parametrize("is_restricted", ["row security", "no update grant"])
def test_large_delete_of_rows_that_cannot_be_locked_returns_them(
    postgresql, make_rows, enter, events, monkeypatch, is_restricted
):
    monkeypatch.setattr(updates, "_MOST_RETURNED", 1)
    model = make_rows(postgresql).tracked
    fill_with(postgresql, model, 5)
    if is_restricted == "row security":
        schemas.row_security(postgresql, model)
    enter(sessions.role(postgresql, [model] if is_restricted == "no update grant" else []))
    with CaptureQueriesContext(postgresql) as queries:
        model.objects.filter(n=0).delete()
    assert (reads_of(queries), len(events.take())) == ([], 5)
