"""Models and values that do something unusual in Python."""

import contextlib
import pickle

import pytest
from django.db import IntegrityError, models
from psycopg.adapt import Loader

import flu_django as flu
from tests.app.models import Bistro
from tests.transparency import twins
from tests.transparency.copies import summary
from tests.transparency.twins import fill, stored


class Array:
    """Compares as numpy's does: element by element, into an array that is neither true nor false."""

    def __init__(self, text):
        self.text = text

    def __eq__(self, other):
        return Array("{}")

    __ne__ = __eq__

    def __bool__(self):
        raise ValueError("The truth value of an array with more than one element is ambiguous.")


class ArrayLoader(Loader):
    def load(self, data):
        return Array(bytes(data).decode())


class VectorField(models.Field):
    def db_type(self, connection):
        return "real[]"

    def get_prep_value(self, value):
        return value.text if isinstance(value, Array) else value


def test_driver_value_need_not_compare(postgresql, make_rows, events):
    for model in make_rows(postgresql, lambda: {"vector": VectorField()}):
        fill(postgresql, model, "id, name, status, n, vector", [(1, "", "draft", 0, "{1,2}")])
        adapters = postgresql.connection.adapters
        adapters.register_loader(adapters.types["float4"].array_oid, ArrayLoader)
        row = model.objects.get()
        assert isinstance(row.vector, Array)
        row.n = 1
        row.save()
        assert model.objects.update(vector=Array("{1,2}")) == 1
        assert model.objects.update(vector=Array("{3,4}")) == 1
        assert stored(postgresql, model, "n, vector::text") == [(1, "{3,4}")]
    assert [event.changes for event in events.take()] == [{"n": [0, 1]}, {"vector": ["{1,2}", "{3,4}"]}]


@pytest.mark.parametrize("field", ["name", "stars", "terrace"])
def test_instance_pickles_after_a_multi_table_save_fails_in_any_table(database, events, field):
    states = []
    for tracking in (flu.muted(), contextlib.nullcontext()):
        bistro = Bistro(pk=1, **{field: None})
        with tracking, pytest.raises(IntegrityError):
            bistro.save()
        copy = pickle.loads(pickle.dumps(bistro))
        states.append({**vars(copy), "_state": vars(copy._state)})
    assert states[1] == states[0]
    assert events.take() == []


def test_save_table_override_may_call_super_with_keywords(each_database, make_rows, events):
    def _save_table(self, raw=False, cls=None, force_insert=False, force_update=False, using=None, update_fields=None):
        return super(type(self), self)._save_table(
            raw=raw,
            cls=cls,
            force_insert=force_insert,
            force_update=force_update,
            using=using,
            update_fields=update_fields,
        )

    for model in make_rows(each_database, lambda: {"_save_table": _save_table}):
        row = model.objects.create(pk=1)
        row.n = 1
        row.save()
        assert stored(each_database, model) == [(1, "draft", 1)]
    assert summary(events.take(), "n") == [("create", 1, [None, 0]), ("update", 1, [0, 1])]


def test_diamond_is_one_row(each_database, enter, events):
    family = twins.diamond()
    enter(twins.tables(each_database, *family))
    family[-1].objects.create()
    family[0].objects.update(n=1)
    assert events.names() == ["create both", "update both"]
