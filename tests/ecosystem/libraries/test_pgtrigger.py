import pgtrigger
import pytest

from tests.ecosystem.libraries.models import Account

TRIGGER = "libraries.Account:keep"
DELETES = pytest.mark.parametrize(
    "delete",
    [lambda: Account.objects.get(pk=1).delete(), lambda: Account.objects.filter(pk=1).delete()],
    ids=["instance", "queryset"],
)


@pytest.fixture(autouse=True)
def accounts(postgresql, each_delivery, events):
    pgtrigger.install(TRIGGER, database=postgresql.alias)
    Account.objects.bulk_create([Account(pk=1), Account(pk=2)])
    events.take()
    yield
    pgtrigger.uninstall(TRIGGER, database=postgresql.alias)  # Or the table could not be emptied.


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
