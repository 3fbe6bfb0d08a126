"""Statements whose SQL is unusual. Each write is made on the untracked twin first."""

import itertools
import sqlite3

import pytest
from django.db import models
from django.db.backends.utils import CursorWrapper
from django.db.models import F, Subquery, Value, lookups
from django.db.models.functions import Random

from tests.transparency import schemas, twins
from tests.transparency.copies import summary
from tests.transparency.twins import fill_with, run, stored


def at_random(model):
    return model.objects.alias(chance=Random()).filter(chance__lt=0.5)


@pytest.mark.parametrize(("count", "field"), [(40, "n"), (40, "code"), (2_400, "n")], ids=["few", "unique", "many"])
def test_random_filter_reports_the_rows_that_it_chose(each_path, make_rows, events, count, field):
    model = make_rows(each_path, lambda: {"code": models.IntegerField(unique=True, null=True)}).tracked
    fill_with(each_path, model, count)
    if each_path.vendor == "sqlite":
        each_path.connection.setlimit(sqlite3.SQLITE_LIMIT_VARIABLE_NUMBER, 999)
    updated = at_random(model).update(**{field: F("id")})
    changed = [pk for pk, value in stored(each_path, model, f"id, {field}") if value]
    assert (updated, summary(events.take())) == (len(changed), [("update", pk) for pk in changed])
    at_random(model).delete()
    gone = sorted(set(range(1, count + 1)) - {pk for (pk,) in stored(each_path, model, "id")})
    assert summary(events.take()) == [("destroy", pk) for pk in gone]


@pytest.mark.parametrize("rows", [{"pk": 1}, {"name": ""}], ids=["by key", "by name"])
def test_random_filter_is_asked_once(use_database, make_rows, events, rows):
    connection, chances = use_database("sqlite"), itertools.cycle([0.1, 0.9])
    for model in make_rows(connection):
        fill_with(connection, model, 1)
        connection.connection.create_function("RAND", 0, lambda: next(chances))
        assert [at_random(model).filter(**rows).update(n=n) for n in (1, 2)] == [1, 0]
    assert summary(events.take(), "n") == [("update", 1, [0, 1])]


def test_update_may_be_ordered_by_a_subquery_that_is_ordered(each_database, make_rows, events):
    other = make_rows(each_database).untracked
    first = Subquery(other.objects.filter(n=0).order_by("name").values("n")[:1])
    for model in make_rows(each_database):
        fill_with(each_database, model, 2)
        assert model.objects.order_by(first).update(n=5) == 2
    assert summary(events.take(), "n") == [("update", pk, [0, 5]) for pk in (1, 2)]


class Shifted(models.IntegerField):
    """Stored 100 higher, which SQL works out."""

    def select_format(self, compiler, sql, params):
        return f"({sql} - %s)", (*params, 100)

    def get_placeholder_sql(self, value, compiler, connection):
        return compiler.compile(value) if hasattr(value, "as_sql") else ("(%s + 100)", (value,))

    def get_placeholder(self, value, compiler, connection):  # Before Django 6.1.
        return "(%s + 100)"


@Shifted.register_lookup
class ShiftedExact(lookups.Exact):
    def get_rhs_op(self, connection, rhs):
        return f"= {rhs} + 100"


@Shifted.register_lookup
class ShiftedIn(lookups.In):
    def batch_process_rhs(self, *args, **kwargs):
        sqls, params = super().batch_process_rhs(*args, **kwargs)
        return [f"{sql} + 100" for sql in sqls], params


def test_key_that_sql_converts(each_path, make_rows, events):
    for model in make_rows(each_path, lambda: {"id": Shifted(primary_key=True)}):
        model.objects.create(pk=1)
        # With plain values alone, Django 5.2.0 forgets the placeholder on PostgreSQL, tracked or not.
        model.objects.bulk_create([model(pk=2), model(pk=3, n=Value(0))])
        assert model.objects.filter(pk__in=[1, 2, 9]).update(n=1) == 2
        model(pk=3, n=3).save()
        assert model.objects.filter(n=1).delete()[0] == 2
        assert stored(each_path, model, "id, n") == [(103, 3)]
    assert summary(events.take(), "n") == [
        *(
            event
            for pk in (1, 2)
            for event in [("create", pk, [None, 0]), ("update", pk, [0, 1]), ("destroy", pk, None)]
        ),
        ("create", 3, [None, 0]),
        ("update", 3, [0, 3]),
    ]


@pytest.mark.parametrize(
    ("kind", "table", "column"),
    [
        *((kind, "{}_100%%", "rate%%") for kind in ("postgresql", "mariadb", "sqlite")),
        ("postgresql", "{}", "число" * 8),
        ("sqlite", "{} WHERE b", "a ORDER BY b"),
    ],
)
def test_odd_names(use_database, events, kind, table, column):
    connection = use_database(kind)
    quote = connection.ops.quote_name
    for model in twins.rows(lambda: {"n": models.IntegerField(db_column=column)}):
        model._meta.db_table = table.format(model._meta.db_table)
        name = quote(model._meta.db_table).replace("%%", "%")
        columns = f"id integer PRIMARY KEY, name text, status text, {quote(column).replace('%%', '%')} integer"
        run(connection, f"CREATE TABLE {name} ({columns})")
        try:
            model(pk=1, n=1).save()
            assert model.objects.update(n=2) == 1
            assert model.objects.filter(n=2).delete()[0] == 1
        finally:
            run(connection, f"DROP TABLE {name}")
    assert summary(events.take(), "n") == [("create", 1, [None, 1]), ("update", 1, [1, 2]), ("destroy", 1, None)]


def test_trigger_on_a_table_that_is_named_with_its_database(use_database, make_rows, events, monkeypatch):
    connection = use_database("mariadb")
    model = make_rows(connection, lambda: {"status": models.TextField()}).tracked
    schemas.changing_trigger(connection, model)
    fill_with(connection, model, 1)
    with monkeypatch.context() as patch:
        patch.setattr(model._meta, "db_table", f"`{connection.settings_dict['NAME']}`.`{model._meta.db_table}`")
        model.objects.update(n=2)
    assert summary(events.take(), "status") == [("update", 1, ["draft", "final"])]


def patch_cursor(monkeypatch, change):
    execute = CursorWrapper.execute
    monkeypatch.setattr(CursorWrapper, "execute", lambda cursor, sql, params=None: execute(cursor, change(sql), params))


def test_comments_that_a_package_adds_in_the_cursor_are_kept(each_path, make_rows, events, monkeypatch):
    model, sent = make_rows(each_path).tracked, []
    with (
        monkeypatch.context() as patch,
        each_path.execute_wrapper(lambda run, *args: sent.append(args[0]) or run(*args)),
    ):
        patch_cursor(patch, lambda sql: f"/* a */ {sql} /* b */")
        model.objects.create(pk=1)
        model.objects.filter(pk=1).update(n=1)
        model.objects.all().delete()
    assert summary(events.take()) == [("create", 1), ("update", 1), ("destroy", 1)]
    assert all(sql.startswith("/* a */") and sql.endswith("/* b */") for sql in sent)


def test_statement_that_a_package_rewrites_in_the_cursor_goes_with_a_warning(
    each_database, make_rows, events, monkeypatch, caplog
):
    model = make_rows(each_database).tracked
    fill_with(each_database, model, 1)
    patch_cursor(monkeypatch, lambda sql: sql.replace("UPDATE ", "update "))
    assert (model.objects.update(n=1), events.take()) == (1, [])
    assert model._meta.label in caplog.text
