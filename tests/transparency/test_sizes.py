"""Wide rows, and many of them. Each write is made on the untracked twin first."""

import contextlib
import sqlite3
import tracemalloc

import pytest
from django.db import models
from django.db.models.functions import Now

from tests.transparency import sessions
from tests.transparency.copies import summary
from tests.transparency.twins import fill_with, run, stored

WIDTH = 500_000


def body():
    return {"body": models.TextField(null=True)}


def widen(connection, model):
    text = f"hex(zeroblob({WIDTH // 2}))" if connection.vendor == "sqlite" else f"repeat('0', {WIDTH})"
    run(connection, f"UPDATE {model._meta.db_table} SET body = {text}")


@contextlib.contextmanager
def memory_below(limit):
    tracemalloc.start()
    try:
        yield
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak < limit


def test_wide_column_is_not_read_for_a_write_that_leaves_it_alone(each_database, make_rows, events):
    for model in make_rows(each_database, body):
        fill_with(each_database, model, 12)
        model.objects.filter(pk=1).update(n=1)  # So that first imports are not counted.
        widen(each_database, model)
        with memory_below(3 * WIDTH):
            assert model.objects.update(n=1) == 12
        with memory_below(3 * WIDTH):
            assert model.objects.all().delete() == (12, {"transparency.Row": 12})
    assert summary(events.take(), "n") == [
        event for pk in range(1, 13) for event in [("update", pk, [0, 1]), ("destroy", pk, None)]
    ]


@pytest.mark.soak
def test_wide_column_that_changes_is_read_a_part_at_a_time(each_database, make_rows, outbox):
    for model in make_rows(each_database, body, mask=["body"]):
        fill_with(each_database, model, 600)
        widen(each_database, model)
        with memory_below(600 * WIDTH / 2):
            assert model.objects.update(body=None) == 600
    assert summary(outbox.take(), "body") == [("update", pk, ["[FILTERED]", None]) for pk in range(1, 601)]


def test_large_json_is_not_sorted(use_database, make_rows, events):
    """MySQL 8 sorts whole JSON values, in a buffer that one of these overflows. MariaDB has no such limit."""
    connection = use_database("mariadb")
    large = {"text": "x" * 300_000}

    def members():
        return {"batch": models.IntegerField(db_index=True), "document": models.JSONField()}

    for model in make_rows(connection, members):
        run(connection, "SET sort_buffer_size = 262144")
        model.objects.bulk_create(model(pk=pk, batch=-pk, document=large if pk < 3 else {}) for pk in range(1, 40))
        events.take()
        assert model.objects.filter(batch__gte=-2).update(n=1) == 2
        assert model.objects.filter(batch__gte=-2).update(document={}) == 2
    assert summary(events.take(), "n", "document") == [
        event for pk in (1, 2) for event in [("update", pk, [0, 1], None), ("update", pk, None, [large, {}])]
    ]


@pytest.mark.soak
def test_update_of_more_rows_than_the_server_takes_parameters(postgresql, make_rows, enter, events):
    pair = make_rows(postgresql, lambda: {"at": models.DateTimeField(null=True)})
    enter(sessions.options(postgresql, server_side_binding=True))
    for model in pair:
        fill_with(postgresql, model, 70_000)
        assert model.objects.update(at=Now()) == 70_000
        assert len(set(stored(postgresql, model, "at"))) == 1
    assert summary(events.take()) == [("update", pk) for pk in range(1, 70_001)]


@pytest.mark.parametrize(("count", "limit"), [(1_200, 999), pytest.param(70_000, 32_766, marks=pytest.mark.soak)])
def test_upsert_of_more_rows_than_sqlite_takes_parameters(use_database, make_rows, events, count, limit):
    """The limits are SQLite's defaults before and since 3.32. Some builds raise them."""
    connection = use_database("sqlite")
    keys = range(1, count + 1)
    for model in make_rows(connection):
        fill_with(connection, model, count - 1)
        connection.connection.setlimit(sqlite3.SQLITE_LIMIT_VARIABLE_NUMBER, limit)
        rows = [model(pk=pk, n=1) for pk in keys]
        model.objects.bulk_create(rows, update_conflicts=True, update_fields=["n"], unique_fields=["pk"])
        assert stored(connection, model, "n") == [(1,)] * count
    assert summary(events.take(), "n") == [*(("update", pk, [0, 1]) for pk in keys[:-1]), ("create", count, [None, 1])]
