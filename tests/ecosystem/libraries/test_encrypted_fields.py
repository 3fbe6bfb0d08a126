from datetime import date

import pytest

from tests.ecosystem.libraries.models import Client, Patient

FILTERED = "[FILTERED]"

pytestmark = pytest.mark.usefixtures("each_database")


@pytest.fixture(params=[Patient, Client], ids=["fernet-encrypted-fields", "encrypted-model-fields"])
def model(request):
    return request.param


def ciphertext(connection, model):
    with connection.cursor() as cursor:
        cursor.execute(f"SELECT diagnosis FROM {model._meta.db_table}")
        return cursor.fetchone()[0]


def test_encrypted_fields_are_masked(model, events, track, flu_command, schema):
    track(model, snapshot=True)
    row = model.objects.create(diagnosis="mild measles", born=date(1990, 1, 2))
    row.diagnosis = "mild mumps"
    row.save()
    model.objects.update(born=None)
    flu_command("export", model._meta.label)
    created, saved, updated, exported = events.take()
    assert [created.after(name) for name in ("ward", "diagnosis", "born")] == [1, FILTERED, FILTERED]
    assert saved.changes == {"diagnosis": [FILTERED, FILTERED]}
    assert updated.changes == {"born": [FILTERED, None]}
    assert exported.after("diagnosis") == exported.data["state"]["diagnosis"] == FILTERED
    assert not any(b"mild m" in message.body for message in events.messages)
    schema().assert_describes(events)


def test_unmask_shows_the_plain_value(model, events, track, flu_command, schema, check):
    track(model, unmask=["born"])
    model.objects.create(diagnosis="measles", born=date(1990, 1, 2))
    model.objects.update(diagnosis="mumps", born=date(1990, 2, 1))
    flu_command("export", model._meta.label)
    created, updated, exported = events.take()
    assert (created.after("born"), exported.after("born")) == ("1990-01-02", "1990-02-01")
    assert updated.changes == {"diagnosis": [FILTERED, FILTERED], "born": ["1990-01-02", "1990-02-01"]}
    schema().assert_describes(events)
    assert check() == []


@pytest.mark.parametrize("options", [{}, {"unmask": ["diagnosis"]}], ids=["masked", "unmasked"])
def test_same_value_in_another_ciphertext_is_no_change(model, each_database, events, track, options):
    track(model, **options)
    row = model.objects.create(diagnosis="measles", born=date(1990, 1, 2))
    first = ciphertext(each_database, model)
    events.take()
    row.save()
    model.objects.update(diagnosis="measles")
    assert ciphertext(each_database, model) != first
    assert events.take() == []
    row.ward = 2
    row.save()
    assert events.one().changes == {"ward": [1, 2]}


def test_encrypted_json_is_masked_whole(events):
    patient = Patient.objects.create(allergies={"nuts": "severe"})
    patient.save()
    patient.allergies = {"nuts": "mild"}
    patient.save()
    assert [event.changes["allergies"] for event in events.take()] == [[None, FILTERED], [FILTERED, FILTERED]]
