"""The packages' fields, links and triggers under trigger capture."""

import datetime as dt

import pgtrigger
import pytest

from tests.ecosystem.copies import Copy
from tests.ecosystem.libraries.models import Account, Client, Invoice, Notice, Patient, Photo, Recipe, Video


def test_tags_in_a_generic_table_and_in_their_own(use_triggers, events):
    use_triggers(Photo, Video, Recipe)
    copy = Copy({model._meta.model_name: model.objects.all() for model in (Photo, Video, Recipe)})
    rows = [model.objects.create(pk=1) for model in (Photo, Video, Recipe)]
    for row, names in zip(rows, (["red", "green"], ["red"], ["blue"]), strict=True):
        row.tags.add(*names)
    rows[0].tags.set(["green", "blue"])
    rows[1].delete()
    assert sum(bool(event.relations) for event in copy.follow(events)) == 7


def test_tags_of_a_model_under_orm_capture_are_reported_once(use_triggers, events):
    use_triggers(Photo)
    for model in (Photo, Video):
        model.objects.create(pk=1).tags.add("red")
    assert events.names() == ["create photo", "update photo", "create video", "update video"]


@pytest.mark.parametrize("model", [Patient, Client])
@pytest.mark.parametrize("unmask", [[], ["born"]])
def test_encrypted_fields(use_triggers, events, model, unmask):
    use_triggers(model, unmask=unmask)
    model.objects.create(diagnosis="flu", born=dt.date(2000, 1, 2))
    event = events.one()
    assert (event.after("diagnosis"), event.after("born")) == ("[FILTERED]", "2000-01-02" if unmask else "[FILTERED]")


def test_translations_are_masked_and_excluded_with_their_field(use_triggers, events):
    use_triggers(Notice, capture="both", mask=["memo"], exclude=["draft"])
    Notice.objects.create(title_de="Titel", memo_de="hidden", draft_de="hidden")
    first, second = events.take()
    assert first.data == second.data and "hidden" not in str(first.data)


def test_what_other_triggers_make_of_a_write_is_what_is_reported(postgresql, use_triggers, events, request):
    use_triggers(Account, Invoice)
    pgtrigger.install(database=postgresql.alias)
    request.addfinalizer(lambda: pgtrigger.uninstall(database=postgresql.alias))
    Account.objects.create().delete()
    Invoice.objects.create(number="a1")
    _, deleted, invoice = events.take()
    assert (deleted.changes, invoice.after("number")) == ({"active": [True, False]}, "A1")
