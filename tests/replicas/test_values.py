"""Values go through the replica's own fields."""

import datetime
import uuid
from decimal import Decimal

import pytest
from django.db import models
from django.db.backends.postgresql.psycopg_any import DateRange, NumericRange

import flu_django as flu
from flu_django.models.replicas import ReplicaRow
from flu_django.testing import deliver
from tests.app import models as source
from tests.replicas.copies import loose_key
from tests.replicas.items import ITEM, create, one_by_one, update
from tests.replicas.samples import SAMPLE, copy_of

NOON = datetime.datetime(2024, 5, 6, 12, tzinfo=datetime.UTC)


def test_every_kind_of_field_is_copied_to_each_database(postgresql, events, make_project, each_kind):
    project = make_project(each_kind)
    copy = copy_of(source.Sample, project)

    def assert_equal():
        deliver(*events.take(1))
        names = [field.attname for field in copy._meta.concrete_fields]
        rows = [model.objects.using(alias).values(*names).get() for model, alias in sides]
        assert [{**row, "binary": row["binary"] and bytes(row["binary"])} for row in rows] == [rows[0]] * 2

    sides = (source.Sample, "default"), (copy, project.using)
    sample = source.Sample.objects.create(**SAMPLE)
    assert_equal()
    source.Sample.objects.update(**dict.fromkeys(SAMPLE))
    assert_equal()
    sample.save()
    assert_equal()


def test_postgresql_s_own_fields_are_copied(postgresql, events, project):
    copy = copy_of(source.PostgresSample, project)
    values = {
        "amounts": [Decimal("1.50"), None],
        "grid": [[1, 2], [3, 4]],
        "spans": [NumericRange(1, 3)],
        "pairs": {"a": "b", "c": None},
        "integers": NumericRange(empty=True),
        "decimals": NumericRange(Decimal("1.5"), None),
        "dates": DateRange(datetime.date(2024, 1, 1), datetime.date(2024, 2, 1)),
    }
    source.PostgresSample.objects.create(**values)
    source.PostgresSample.objects.create()
    deliver(*events.take(2))
    source.PostgresSample.objects.update(**values)
    deliver(*events.take(1))
    assert list(copy.objects.values(*values)) == [values] * 2


@pytest.mark.parametrize(
    ("field", "sent", "stored"),
    [
        (models.DecimalField(max_digits=5, decimal_places=1), "2.25", Decimal("2.3")),
        (models.DecimalField(max_digits=5, decimal_places=3), 2, Decimal(2)),
        (models.FloatField(), "2.25", 2.25),
        (models.IntegerField(), "7.00", 7),
        (models.TextField(), 7, "7"),
        (models.CharField(max_length=36), str(uuid.UUID(int=7)), str(uuid.UUID(int=7))),
        (models.DateField(), "2024-05-06T12:00:00.000000Z", NOON.date()),
        (models.DateTimeField(), "2024-05-06 12:00:00 UTC", NOON),
        (models.DateTimeField(auto_now_add=True), NOON, NOON),
        (models.DateTimeField(auto_now=True), NOON, NOON),
        (models.JSONField(), None, None),
        (models.JSONField(), {"a": [{"token": "[FILTERED]", "b": 1}]}, {"a": [{"b": 1}]}),
    ],
)
def test_a_value_takes_the_type_of_the_replica_s_field(project, field, sent, stored):
    item = project.replica("Item", ITEM, value=field)
    one_by_one(create(1, value=sent))
    assert item.objects.get().value == stored
    one_by_one(update(2, value=sent))
    assert item.objects.get().value == stored


@pytest.mark.parametrize(
    ("field", "sent", "why"),
    [
        (models.CharField(max_length=3, default=""), "s3cret", "6 characters, and max_length is 3"),
        (models.TextField(default=""), ["s3cret"], "a TextField cannot read this list"),
        (models.SmallIntegerField(default=0), 2**70, "a SmallIntegerField holds"),
        (models.IntegerField(default=0), 1.5, "it has a fraction"),
        (models.IntegerField(default=0), "s3cret", "cannot read this str"),
        (models.IntegerField(default=0), None, "lacks null=True"),
        (models.DecimalField(max_digits=3, decimal_places=1, default=0), "99.95", "more digits than max_digits=3"),
        (models.DecimalField(max_digits=3, decimal_places=1, default=0), "NaN", "cannot read this str"),
        (models.UUIDField(null=True), "s3cret", "cannot read this str"),
        (models.DateField(null=True), 20240506, "cannot read this int"),
        (models.BooleanField(null=True), "s3cret", "cannot read this str"),
    ],
)
def test_a_value_that_does_not_fit_parks_its_event_and_names_the_field(project, field, sent, why):
    item = project.replica("Item", ITEM, value=field)
    for event in (create(1, value=sent), update(2, value=sent)):  # The update would be held, so it must fit now.
        with pytest.raises(flu.Park, match=rf"copies\.Item\.value does not fit: .*{why}") as raised:
            deliver(event)
        assert "s3cret" not in str(raised.value)
    assert (item.objects.count(), ReplicaRow.objects.count()) == (0, 0)


def test_a_limit_that_only_the_column_has_parks_the_event_too(postgresql, project):
    project.replica("Item", ITEM, name=models.TextField())
    postgresql.cursor().execute("ALTER TABLE copies_item ALTER name TYPE varchar(3)")
    with pytest.raises(flu.Park, match=r"copies\.Item does not fit its column"):
        deliver(create(1, name="too long"))


def test_a_parked_event_passes_once_a_newer_value_has_come(project):
    item = project.replica("Item", ITEM, name=models.CharField(max_length=3), stock=models.IntegerField())
    with pytest.raises(flu.Park):
        deliver(late := create(1, name="too long", stock=5))
    one_by_one(update(2, name="ok"), late)
    assert list(item.objects.values_list("name", "stock")) == [("ok", 5)]


@pytest.mark.parametrize("key", ["seven", "[FILTERED]", [1, 2]])
def test_a_key_that_does_not_fit_parks_its_event(project, key):
    project.replica("Item", ITEM)
    with pytest.raises(flu.Park, match=r"copies\.Item\.id does not fit"):
        deliver(create(1, key))


def test_a_required_field_that_a_create_lacks_parks_it(project):
    project.replica("Item", ITEM, stock=models.IntegerField())
    with pytest.raises(flu.Park, match=r"no value for copies\.Item\.stock"):
        deliver(create(1))


def test_a_masked_value_is_never_stored(project, events):
    note = project.replica(
        "Note", text=models.TextField(), password=models.TextField(null=True), details=models.JSONField(null=True)
    )
    source.Note.objects.create(text="a", password="s3cret", details={"api_key": "s3cret", "size": 1})
    deliver(events.one())
    assert list(note.objects.values_list("password", "details")) == [(None, {"size": 1})]
    note.objects.update(password="our own")
    source.Note.objects.update(text="b", password="other")
    deliver(events.one())
    assert list(note.objects.values_list("text", "password")) == [("b", "our own")]


def test_own_fields_keep_their_values_though_the_source_has_their_names(project):
    own = {"stock": models.IntegerField(default=3), "seen": models.DateTimeField(auto_now=True)}
    item = project.replica("Item", {**ITEM, "fields": dict.fromkeys(own)}, name=models.TextField(), **own)
    deliver(create(1, name="a", stock=9))
    item.objects.update(seen=NOON)
    deliver(update(2, name="b", stock=8))
    assert (row := item.objects.get()).stock == 3
    assert row.seen > NOON


@pytest.mark.parametrize("camelize", [False, True])
def test_keys_of_every_kind_and_spelling_are_matched(each_project, events, configure, camelize):
    configure(CAMELIZE_KEYS=camelize)
    ticket = each_project.replica("Ticket", id=models.UUIDField(primary_key=True), seat=models.IntegerField())
    country = each_project.replica("Country", iso=models.CharField(primary_key=True, max_length=9))
    parts = {"row": models.IntegerField(), "letter": models.CharField(max_length=1), "taken": models.BooleanField()}
    seat = each_project.replica("Seat", pk=models.CompositePrimaryKey("row", "letter"), **parts)
    tiny = models.DecimalField(max_digits=3, decimal_places=2, null=True)
    sample = each_project.replica("Sample", tiny_decimal=tiny, ticket=loose_key(ticket))
    first = source.Ticket.objects.create()
    source.Sample.objects.create(ticket=first, tiny_decimal=Decimal("0.5"))
    source.Country.objects.bulk_create([source.Country(code="ß'"), source.Country(code="gone")])
    source.Seat.objects.bulk_create([source.Seat(row=1, letter=letter) for letter in "abc"])
    deliver(*events.take(7))
    source.Ticket.objects.update(seat=4)
    source.Country.objects.filter(code="gone").delete()
    source.Seat.objects.filter(letter="a").delete()
    source.Seat.objects.filter(letter="b").update(taken=True)
    deliver(*events.take(4))
    assert list(sample.objects.values_list("ticket", "ticket__seat", "tiny_decimal")) == [(first.pk, 4, Decimal("0.5"))]
    assert list(country.objects.values_list("pk", flat=True)) == ["ß'"]
    assert set(seat.objects.values_list("row", "letter", "taken")) == {(1, "b", True), (1, "c", False)}
