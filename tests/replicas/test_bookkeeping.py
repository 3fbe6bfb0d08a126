"""What is remembered of a replica's keys stays small, and expires."""

from django.db.models import F

from flu_django.consumers.handlers import subscriptions
from flu_django.models import ParkedEvent
from flu_django.models.replicas import ReplicaRow
from flu_django.testing import deliver
from tests.replicas.items import create, destroy, export, one_by_one, update
from tests.replicas.test_order import define_item, state


def let_days_pass(days):
    ReplicaRow.objects.update(kept_since=F("kept_since") - days * 86400)
    while any(prune(["copies"]) for prune in subscriptions.pruners):
        pass


def test_a_row_takes_one_short_record_however_often_it_changes(project):
    define_item(project)
    one_by_one(create(1, name="a", stock=1), *(update(number, stock=number) for number in range(2, 30)))
    assert list(ReplicaRow.objects.values_list("sequences", "held", "key")) == [('{"c":1,"f":{"stock":29}}', "", "")]


def test_a_tombstone_holds_for_the_stated_time(each_project, configure):
    configure(TOMBSTONE_DAYS=7)
    item = define_item(each_project)
    deliver(destroy(2), update(4, 2, name="held"), create(5, 3, name="alive", stock=1))
    let_days_pass(6.9)
    deliver(create(1, name="late", stock=1))
    assert (state(item), ReplicaRow.objects.count()) == (None, 3)
    let_days_pass(0.2)
    assert ReplicaRow.objects.count() == 2  # The late create has renewed its tombstone.
    let_days_pass(7)
    deliver(update(4, 3, name="stale"))
    assert (state(item, 3), ReplicaRow.objects.count()) == (("alive", 1, []), 1)


def test_a_tombstone_outlasts_a_parked_event_of_its_key(project):
    item = define_item(project)
    deliver(destroy(2))
    ParkedEvent.objects.create(queue="copies", key="item:1", event_id="1", body=b"{}")
    let_days_pass(31)
    deliver(create(1, name="retried", stock=1))
    assert state(item) is None
    ParkedEvent.objects.all().delete()
    let_days_pass(31)
    assert not ReplicaRow.objects.exists()


def test_the_sequences_of_links_expire_and_no_old_event_undoes_them(project):
    item = define_item(project)
    one_by_one(create(1, name="a", stock=1), update(3, added=range(100)), update(4, removed=range(1, 100)))
    let_days_pass(31)
    let_days_pass(31)
    assert len(ReplicaRow.objects.get().sequences) < 30
    one_by_one(update(3, added=[7]), update(2, removed=[0]), export(2, name="a", stock=1, added=[8]))
    deliver(update(5, added=[9]))
    assert state(item) == ("a", 1, [0, 9])


def test_forget_erases_what_is_held_back_and_keeps_the_tombstone(project, flu_command):
    item = define_item(project)
    deliver(destroy(2), update(4, name="personal"), update(5, 2, name="other"))
    assert "replicas" in flu_command("forget", "item:1", "--dry-run")
    assert ReplicaRow.objects.filter(held__contains="personal").exists()
    flu_command("forget", "item:1")
    assert ["other" in held for held in ReplicaRow.objects.exclude(held="").values_list("held", flat=True)] == [True]
    deliver(create(1, name="personal", stock=1))
    assert state(item) is None
