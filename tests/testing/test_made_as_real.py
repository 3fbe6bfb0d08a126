"""`make_event` is given what a write is given, and must give that write's event."""

import dataclasses
import datetime as dt
import itertools
import uuid
from decimal import Decimal

import pytest
from django.db.backends.postgresql.psycopg_any import NumericRange
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import flu_django as flu
from flu_django.testing import capture, make_event
from tests.app.models import Author, Bistro, Book, Country, Label, Note, Point, PostgresSample, Sample, Seat, Ticket

TICKET = uuid.UUID(int=7)
_text = st.text("aZ é_😀", max_size=5)
_numbers = st.integers(-999, 999)
_decimals = st.decimals(-99, 99, places=3)
_instants = st.datetimes(
    dt.datetime(2000, 1, 1), dt.datetime(2040, 1, 1), timezones=st.just(dt.timezone(dt.timedelta(hours=2)))
)
_json = st.recursive(
    _numbers | _text | st.booleans(),
    lambda inner: st.tuples(inner) | st.dictionaries(st.sampled_from(["a_b", "api_key", 1]), inner, max_size=2),
    max_leaves=3,
)
VALUES = {
    "binary": st.binary(max_size=4),
    "boolean": st.sampled_from([True, False, 0, 1]),
    "char": _text | _numbers,
    "date": st.dates() | st.dates().map(str),
    "decimal": _decimals | _decimals.map(str) | _numbers | st.sampled_from([Decimal("12"), 0.1, "-0.001", "0.125"]),
    "tiny_decimal": _decimals,
    "duration": st.timedeltas(dt.timedelta(days=-9), dt.timedelta(days=9)),
    "file": st.just("covers/dune.png"),
    "float": _numbers | st.floats(1, 9),
    "instant": _instants | _instants.map(str),
    "big": _numbers | _numbers.map(str),
    "ip": st.sampled_from(["10.0.0.1", "2001:0DB8:0:0::1", ""]),
    "json": _json,
    "point": st.builds(Point, _numbers, _numbers),
    "size": st.sampled_from(Sample.Size),
    "ticket_id": st.sampled_from([TICKET, TICKET.hex]),
    "time": st.times() | st.just("09:30"),
    "uuid": st.uuids() | st.uuids().map(lambda value: value.hex),
}
_rows = st.fixed_dictionaries({}, optional={name: st.none() | values for name, values in VALUES.items()})
_names = st.lists(st.sampled_from(sorted(VALUES)), max_size=3)


def assert_same(made, real):
    assert made.data == real.data
    assert dataclasses.replace(made, id=real.id, timestamp=real.timestamp) == real


def creating(values):
    return {name: [None, value] for name, value in values.items()}


@pytest.mark.parametrize(("camelize", "snapshot"), list(itertools.product([False, True], repeat=2)))
def test_any_rows_life_is_made_as_it_is_captured(postgresql, configure, camelize, snapshot):
    Ticket.objects.create(id=TICKET)

    @settings(max_examples=25, derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck))
    @given(_rows, _rows, _names, _names, st.sampled_from([None, "lab"]))
    def check(first, second, mask, exclude, emitter):
        options = {"snapshot": snapshot, "mask": mask, "exclude": exclude, "emitter": emitter}
        configure(CAMELIZE_KEYS=camelize, MODELS={"app.Sample": options})
        with capture() as events:
            pk = Sample.objects.create(**first).pk
            Sample.objects.update(**second, integer=1)
            Sample.objects.all().delete()
        first = first | {"file": first.get("file") or ""}
        pairs = {name: [first.get(name), value] for name, value in second.items()}
        pairs |= {"integer": [None, 1], "doubled": [None, 2]}
        last = first | {name: value for name, (_, value) in pairs.items()}
        made = [
            make_event("create sample", entity_id=pk, changes=creating(first | {"doubled": None})),
            make_event("update sample", entity_id=pk, changes=pairs, state=first),
            make_event("destroy sample", entity_id=pk, state=last),
        ]
        for each, real in zip(made, events, strict=True):
            assert_same(each, real)
            # A test may as well be written with the values of an event that somebody has seen.
            parts = {part: getattr(real, part) for part in ("entity_id", "changes", "associations", "state")}
            parts["changes"] = parts["changes"] | creating(dict.fromkeys(real.data.get("nulls", ())))
            assert_same(make_event(real.name, **parts), real)

    check()


@pytest.mark.parametrize(
    ("model", "values", "options"),
    [
        (Book, {"title": "Dune"}, {"fields": ["title", "isbn"]}),
        (Bistro, {"stars": "3"}, {"snapshot": True}),
        (Seat, {"row": "4", "letter": "B"}, {}),
        (Country, {"code": "NZ"}, {"mask": ["code"]}),
        (Ticket, {"id": TICKET.hex}, {"entity": "pass"}),
        (Note, {"password": "secret"}, {"unmask": ["password"], "exclude": ["updated_at"]}),
        (PostgresSample, {"amounts": [1, None], "pairs": {"a": 1}, "decimals": NumericRange(1, 2)}, {}),
        (PostgresSample, {"integers": (1, 5), "spans": [NumericRange(empty=True)]}, {}),
    ],
)
def test_each_shape_of_model_is_made_as_it_is_captured(postgresql, configure, model, values, options):
    configure(MODELS={model._meta.label: options})
    with capture() as events:
        row = model.objects.create(**values)
        pk = row.pk
        row.delete()
    created, destroyed = events
    assert_same(make_event(created.name, entity_id=pk, changes=creating(values)), created)
    assert_same(make_event(created.name, entity_id=pk, changes=created.changes), created)
    assert_same(make_event(destroyed.name, entity_id=pk, state=values), destroyed)


def test_foreign_key_is_a_change_and_an_association_however_it_is_given(database):
    author = Author.objects.create()
    with capture() as events:
        book = Book.objects.create(author=author)
        book.labels.add(label := Label.objects.create())
    for part in ({"changes": {"author": [None, author]}}, {"associations": {"author_id": str(author.pk)}}):
        assert_same(make_event("create book", entity_id=book.pk, **part), events[0])
    links = {"labels": {"added": [label]}}
    assert_same(
        make_event("update book", entity_id=book.pk, associations={"author": author}, relations=links), events[1]
    )


def test_key_may_be_given_as_a_field_or_not_at_all():
    assert make_event("create country", changes={"code": [None, "NZ"]}).key == "country:NZ"
    assert [make_event(f"update {name}").entity_id for name in ("book", "country", "seat")] == [1, "1", [1, "1"]]


def test_create_has_its_automatic_time_and_no_value_that_cannot_be_known():
    assert make_event("create note").after("updated_at").endswith("Z")
    assert "doubled" not in make_event("create sample").data["nulls"]


@pytest.mark.parametrize(
    ("name", "parts", "cause"),
    [
        ("update book", {"changes": {"pages": [1, "many"]}}, r"app\.Book\.pages cannot hold this str"),
        ("update seat", {"entity_id": 1}, "a list of 2"),
        ("update book", {"changes": {"labels": [[], [1]]}}, "relations="),
        ("update book", {"relations": {"title": {"added": [1]}}}, "relations="),
    ],
)
def test_what_the_row_could_not_hold_is_refused(name, parts, cause):
    with pytest.raises(flu.FluError, match=cause):
        make_event(name, **parts)
