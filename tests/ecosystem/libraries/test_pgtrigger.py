import pgtrigger
import pytest
from django.db import DatabaseError

from tests.ecosystem.libraries.models import Account, Invoice

TRIGGER = "libraries.Account:keep"
DELETES = pytest.mark.parametrize(
    "delete",
    [lambda: Account.objects.get(pk=1).delete(), lambda: Account.objects.filter(pk=1).delete()],
    ids=["instance", "queryset"],
)


@pytest.fixture(autouse=True)
def rows(postgresql, events):
    pgtrigger.install(database=postgresql.alias)
    Account.objects.bulk_create([Account(pk=1), Account(pk=2)])
    statuses = {1: "draft", 2: "sent", 3: "void"}
    Invoice.objects.bulk_create(Invoice(pk=pk, number=f"A{pk}", status=status) for pk, status in statuses.items())
    events.take()
    yield
    pgtrigger.uninstall(database=postgresql.alias)  # Or the tables could not be emptied.


@DELETES
def test_soft_delete_is_the_update_that_happened(events, delete):
    assert delete()[0] == 0
    assert dict(Account.objects.values_list("pk", "active")) == {1: False, 2: True}
    assert [(event.name, event.entity_id, event.changes) for event in events.take()] == [
        ("update account", 1, {"active": [True, False]})
    ]


@DELETES
def test_soft_delete_of_an_inactive_row_is_no_event(events, delete):
    Account.objects.update(active=False)
    events.take()
    delete()
    assert Account.objects.count() == 2
    assert events.take() == []


@DELETES
def test_delete_that_ignores_the_trigger_is_a_destroy(events, postgresql, delete):
    with pgtrigger.ignore(TRIGGER, databases=[postgresql.alias]):
        assert delete()[0] == 1
    assert [(event.name, event.entity_id) for event in events.take()] == [("destroy account", 1)]


@pytest.mark.parametrize(
    ("write", "message"),
    [
        pytest.param(lambda: Invoice.objects.all().delete(), "Cannot delete", id="Protect"),
        pytest.param(lambda: Invoice(pk=1, number="B1").save(), "Cannot update", id="ReadOnly"),
        pytest.param(lambda: Invoice.objects.update(status="void"), "Invalid transition", id="FSM"),
    ],
)
def test_refused_write_raises_the_triggers_error_and_makes_no_event(events, write, message):
    before = list(Invoice.objects.order_by("pk").values())
    with pytest.raises(DatabaseError, match=f"pgtrigger: {message}"):
        write()
    assert list(Invoice.objects.order_by("pk").values()) == before
    assert events.take() == []


@pytest.mark.parametrize(
    "create", [Invoice.save, lambda invoice: Invoice.objects.bulk_create([invoice])], ids=["save", "bulk_create"]
)
def test_create_shows_what_the_trigger_stored(events, create):
    create(invoice := Invoice(pk=4, number="a4"))
    assert (invoice.number, events.one().after("number")) == ("a4", "A4")


def test_save_shows_what_the_trigger_stored(events):
    Invoice(pk=1, number="A1", status="sent").save()
    assert events.one().changes == {"status": ["draft", "sent"], "version": [0, 1]}


def test_row_that_a_trigger_passes_over_makes_no_event(events):
    assert Invoice.objects.update(status="sent") == 2
    assert Invoice.objects.get(pk=3).status == "void"
    assert [(event.entity_id, event.changes["status"]) for event in events.take()] == [(1, ["draft", "sent"])]
