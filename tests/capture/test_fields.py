import datetime as dt
import uuid
from decimal import Decimal
from zoneinfo import ZoneInfo

import pytest
from django.contrib.postgres.search import SearchVector
from django.db.backends.postgresql.psycopg_any import DateRange, DateTimeTZRange, NumericRange
from django.db.models import Value

import flu_django as flu
from tests.app.models import Note, Point, PostgresSample, Sample, Ticket

NOON = dt.datetime(2026, 3, 1, 12, tzinfo=dt.UTC)
ID = uuid.UUID(int=255)

# A value, the same in another spelling, and what the event holds.
VALUES = {
    "big": (2**62, str(2**62), 2**62),
    "binary": (b"\x00\xff", bytearray(b"\x00\xff"), "AP8="),
    "boolean": (True, 1, True),
    "char": (12, "12", "12"),
    "date": (dt.date(2026, 3, 1), "2026-03-01", "2026-03-01"),
    "decimal": (9.5, Decimal("9.500"), "9.50"),
    "tiny_decimal": (Decimal("1E-10"), "0.0000000001", "0.0000000001"),
    "duration": (dt.timedelta(days=1, seconds=1), dt.timedelta(seconds=86401), "P1DT00H00M01S"),
    "email": ("a@example.com", "a@example.com", "a@example.com"),
    "file": ("uploads/a.pdf", "uploads/a.pdf", "uploads/a.pdf"),
    "file_path": ("/a", "/a", "/a"),
    "float": (2, "2.0", 2.0),
    "image": ("a.png", "a.png", "a.png"),
    "instant": (NOON, NOON.astimezone(ZoneInfo("Asia/Tokyo")), "2026-03-01T12:00:00.000000Z"),
    "integer": ("3", 3, 3),
    "ip": ("2001:0DB8::0001", "2001:db8::1", "2001:db8::1"),
    "json": ({"b": [1, None], "a": "é"}, {"a": "é", "b": (1, None)}, {"a": "é", "b": [1, None]}),
    "point": (Point(1, 2), "1,2", "1,2"),
    "size": (Sample.Size.LARGE, 2, 2),
    "slug": ("a-b", "a-b", "a-b"),
    "text": ("😀\r\n", "😀\r\n", "😀\r\n"),
    "ticket_id": (ID, str(ID), str(ID)),
    "time": (dt.time(9, 30), "09:30", "09:30:00.000000"),
    "url": ("https://example.com", "https://example.com", "https://example.com"),
    "uuid": (ID, ID.hex, str(ID)),
}


def column(index):
    return {name: spellings[index] for name, spellings in VALUES.items()}


def test_every_field_holds_what_a_fresh_read_gives(each_path, events):
    with flu.muted():
        Ticket.objects.create(pk=ID)
    sample = Sample.objects.create(**column(0))
    created = {name: after for name, (_, after) in events.one().changes.items()}
    assert created == {**column(2), "id": sample.pk, "preset": 42, "doubled": 6}
    assert [type(created[name]) for name in VALUES] == [type(value) for value in column(2).values()]

    Sample(pk=sample.pk, preset=42, **column(1)).save()
    Sample.objects.update(**column(0))
    assert events.take() == []

    Sample(pk=sample.pk, preset=42).save()
    cleared = {"file": "", "image": ""}  # As Django stores a missing file.
    expected = {name: [value, cleared.get(name)] for name, value in {**column(2), "doubled": 6}.items()}
    assert events.one().changes == expected


def test_rounding_is_the_databases(each_path, events):
    Sample.objects.create(decimal=Decimal("1.005"))
    assert events.one().after("decimal") == str(Sample.objects.get().decimal)


def test_json_tells_true_from_one(each_path, events):
    note = Note.objects.create(details={"on": 1})
    note.details = {"on": True}
    note.save()
    assert events.take()[1].after("details")["on"] is True


def test_naive_instants_are_in_the_projects_time_zone(each_path, events, settings):
    settings.USE_TZ, settings.TIME_ZONE = False, "Europe/Brussels"
    Sample.objects.create(instant=dt.datetime(2026, 7, 1, 12))
    assert events.one().after("instant") == "2026-07-01T10:00:00.000000Z"


def test_fields_of_postgresql(postgresql, events):
    sample = PostgresSample.objects.create(
        amounts=[1.5, None],
        grid=[[1], [2]],
        spans=[NumericRange(1, 2)],
        pairs={"colour": "red", "api_key": "k", "unset": None},
        integers=NumericRange(1, 5, "[]"),
        big_integers=NumericRange(empty=True),
        decimals=NumericRange(Decimal("0.5"), None),
        dates=DateRange(dt.date(2026, 1, 1), dt.date(2026, 1, 2)),
        instants=DateTimeTZRange(None, NOON),
        search=SearchVector(Value("cats"), config="english"),
    )
    assert {name: after for name, (_, after) in events.one().changes.items()} == {
        "id": sample.pk,
        "amounts": ["1.50", None],
        "grid": [[1], [2]],
        "spans": [{"lower": 1, "upper": 2, "bounds": "[)"}],
        "pairs": {"colour": "red", "api_key": "[FILTERED]", "unset": None},
        "integers": {"lower": 1, "upper": 6, "bounds": "[)"},
        "big_integers": {"empty": True},
        "decimals": {"lower": "0.5", "upper": None, "bounds": "[)"},
        "dates": {"lower": "2026-01-01", "upper": "2026-01-02", "bounds": "[)"},
        "instants": {"lower": None, "upper": "2026-03-01T12:00:00.000000Z", "bounds": "()"},
        "search": "'cat':1",
    }
    PostgresSample.objects.update(integers=NumericRange(1, 6))
    assert events.take() == []


@pytest.mark.parametrize("value", [float("nan"), float("inf")])
def test_float_with_no_json_form_is_null_and_no_change_of_itself(postgresql, events, value):
    sample = Sample.objects.create(float=1)
    for _ in range(2):
        sample.float = value
        sample.save()
    assert [event.changes for event in events.take()[1:]] == [{"float": [1.0, None]}]
