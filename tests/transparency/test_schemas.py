"""Tables that are not what the model says. Each write is made on the untracked twin first."""

import pytest
from django.db import models

from tests.transparency import schemas, sessions, twins
from tests.transparency.copies import summary
from tests.transparency.twins import fill, run, stored

COLUMNS = "id, name, status, n"
DRAFT_AND_FINAL = [(1, "", "draft", 0), (2, "", "final", 0)]


@pytest.fixture
def prepare(make_rows):
    """Makes twins whose tables have a schema, and hold a draft and a final row."""

    def make(connection, schema=None, members=twins.own_key):
        pair = make_rows(connection, members)
        for model in pair:
            if schema:
                schema(connection, model)
            fill(connection, model, COLUMNS, DRAFT_AND_FINAL)
        return pair

    return make


@pytest.fixture
def secured(postgresql, prepare, enter):
    pair = prepare(postgresql, schemas.row_security)
    enter(sessions.role(postgresql))
    return pair


def test_update_out_of_the_update_policy_is_an_update(postgresql, secured, outbox):
    for model in secured:
        assert model.objects.update(status="final", n=1) == 1
        assert stored(postgresql, model) == [(1, "final", 1), (2, "final", 0)]
    assert summary(outbox.take(), "status") == [("update", 1, ["draft", "final"])]


def test_insert_outside_the_update_policy_is_a_create(postgresql, secured, outbox):
    for model in secured:
        model.objects.bulk_create([model(pk=3, status="final")])
        assert stored(postgresql, model)[2:] == [(3, "final", 0)]
    assert summary(outbox.take(), "status") == [("create", 3, [None, "final"])]


def test_delete_follows_the_delete_policy(postgresql, secured, outbox):
    for model in secured:
        fill(postgresql, model, COLUMNS, [(3, "", "sealed", 0)])
        assert model.objects.all().delete() == (2, {"transparency.Row": 2})
        assert stored(postgresql, model) == [(3, "sealed", 0)]
    assert summary(outbox.take()) == [("destroy", 1), ("destroy", 2)]


def test_inserts_and_deletes_need_no_update_grant(postgresql, prepare, enter, outbox):
    pair = prepare(postgresql)
    enter(sessions.role(postgresql, without_update=pair))
    for model in pair:
        model.objects.create(pk=3)
        model.objects.bulk_create([model(pk=4)])
        model.objects.bulk_create([model(pk=4), model(pk=5)], ignore_conflicts=True)
        assert model(pk=1).delete() == (1, {"transparency.Row": 1})
        assert model.objects.filter(status="final").delete() == (1, {"transparency.Row": 1})
        assert stored(postgresql, model, "id") == [(3,), (4,), (5,)]
    assert summary(outbox.take()) == [("destroy", 1), ("destroy", 2), *(("create", pk) for pk in (3, 4, 5))]


def test_view_with_a_left_join_can_be_written(postgresql, prepare, outbox):
    for model in prepare(postgresql, schemas.view, dict):
        model(pk=1, status="final").save()
        assert model.objects.filter(pk=1).update(status="sealed") == 1
        assert model.objects.filter(pk=2).delete() == (1, {"transparency.Row": 1})
        assert stored(postgresql, model) == [(1, "sealed", 0)]
    assert summary(outbox.take(), "status") == [
        ("update", 1, ["draft", "final"]),
        ("update", 1, ["final", "sealed"]),
        ("destroy", 2, None),
    ]


def test_old_code_writes_on_after_a_column_is_dropped(each_database, prepare, events):
    for model in prepare(each_database, members=lambda: {"legacy": models.IntegerField(null=True)}):
        row = model.objects.get(pk=1)
        row.save()
        run(each_database, f"ALTER TABLE {model._meta.db_table} DROP COLUMN legacy")
        assert model.objects.filter(pk=1).update(n=1) == 1
        row.n = 2
        row.save(update_fields=["n"])
        row.n = 3
        assert model.objects.bulk_update([row], ["n"]) == 1
        assert stored(each_database, model) == [(1, "draft", 3), (2, "final", 0)]
        assert row.delete() == model.objects.all().delete() == (1, {"transparency.Row": 1})
    updates = [("update", 1, [n, n + 1]) for n in range(3)]
    assert summary(events.take(), "n") == [*updates, ("destroy", 1, None), ("destroy", 2, None)]


@pytest.mark.parametrize("kind", ["postgresql", "sqlite"])
@pytest.mark.parametrize("singly", [False, True], ids=["queryset", "instances"])
def test_row_that_a_trigger_keeps_is_not_destroyed(use_database, prepare, events, kind, singly):
    connection = use_database(kind)
    for model in prepare(connection, schemas.soft_delete):
        doomed = list(model.objects.all()) if singly else [model.objects.all()]
        assert sum(each.delete()[0] for each in doomed) == 1
        assert stored(connection, model) == [(2, "deleted", 0)]
    assert summary(events.take(), "status") == [("destroy", 1, None), ("update", 2, ["final", "deleted"])]


def test_insert_that_a_trigger_routes_is_a_create(postgresql, prepare, outbox):
    for model in prepare(postgresql, schemas.routed_insert):
        model.objects.create(pk=4, n=4)
        model(pk=6, n=6).save()
        model.objects.bulk_create([model(pk=7, n=7), model(pk=8, n=8)])
        model.objects.bulk_create(
            [model(pk=10, n=10)], update_conflicts=True, update_fields=["n"], unique_fields=["pk"]
        )
        routed = run(postgresql, f"SELECT id FROM {model._meta.db_table}_even ORDER BY id")
        assert routed == [(2,), (4,), (6,), (8,), (10,)]
    assert summary(outbox.take(), "n") == [("create", pk, [None, pk]) for pk in (4, 6, 7, 8, 10)]
