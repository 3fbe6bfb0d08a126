"""`flu forget`."""

import json

import pytest
from django.core.management import CommandError

import flu_django as flu
from flu_django.models import AbandonedEvent, ParkedEvent, RecordedEvent
from flu_django.models.deferred import DeferredEvent
from flu_django.operations import deferred
from flu_django.workers.registry import Worker
from testproject.shop.models import Customer, Product
from tests.app.models import Author, Book
from tests.history import rows
from tests.operations import rows as failed

TABLES = [RecordedEvent, AbandonedEvent, ParkedEvent, DeferredEvent]


def keys(model=RecordedEvent):
    return sorted(set(model.objects.values_list("key", flat=True)))


def test_key_is_erased_from_every_table_and_no_other_key_is(each_database, configure, flu_command):
    flu.subscribe("billing", id="bill")(print)
    for key in ("user:ada", "user:Ada", "user:adam"):
        rows.recorded(key=key)
        failed.abandoned(key=key)
        failed.parked(key=key)
        failed.deferred(key=key, wait=3600 if key == "user:ada" else None)
    from_rails = {"meta": json.loads(rows.body())["meta"] | {"kind": "entity_change"}}
    failed.parked(body=json.dumps(from_rails | {"data": {"entityName": "user", "entityId": "ada"}}).encode())
    configure(DELIVERY="outbox", BROKER_URL="amqp://127.0.0.1:1//")
    flu.publish("farewell sent", {}, key="user:ada", using=each_database.alias)
    assert "Would erase 6 events" in flu_command("forget", "user:ada ", "--dry-run")
    report = " ".join(flu_command("forget", "user:ada ").split())
    assert "Erased 6 events. TABLE EVENTS history 2 abandoned 1 deferred 1 parked 2" in report
    assert all(words in report for words in ("outbox, which holds 1 event", "broker's queues", "Other services"))
    assert [keys(model) for model in TABLES] == [["user:Ada", "user:adam"]] * len(TABLES)
    assert DeferredEvent.objects.order_by("pk").first().due, "the events that waited behind it go on"
    assert "letter case" in flu_command("forget", "User:adam")


@pytest.mark.parametrize("camelized", [False, True])
def test_related_follows_associations_down_and_never_up(each_database, events, configure, flu_command, camelized):
    configure(CAMELIZE_KEYS=camelized)
    product = Product.objects.create(pk=1, price=1)
    for number in (1, 10):
        order = Customer.objects.create(pk=number, email=str(number)).orders.create(pk=number)
        order.lines.create(pk=number, product=product, unit_price=1)
        flu.publish("invoice sent", {}, key=order)
    Customer.objects.filter(pk=1).delete()
    Book.objects.create(pk=1, editor=Author.objects.create(pk=1))
    Book.objects.update(editor=None)
    flu.flush(30)
    RecordedEvent.objects.filter(name="create book").delete()  # It has expired, and only a former value is left.
    another_services = {"entityName": "ticket", "entityId": 5, "associations": {"customer_id": 1}}
    failed.parked(key="ticket:5", body=rows.body("create ticket", "ticket:5", another_services))
    report = flu_command("forget", "customer:1", "author:1", "--related")
    assert all(f"1 of {entity}" in report for entity in ("order", "order_line", "ticket", "book"))
    assert (keys(), keys(ParkedEvent)) == (["customer:10", "order:10", "order_line:10", "product:1"], [])


def test_listed_keys_let_another_service_erase_what_it_cannot_relate(database, events, flu_command):
    order = Customer.objects.create(pk=8).orders.create(pk=3)
    order.lines.create(pk=5, product=Product.objects.create(price=1), unit_price=1)
    flu.flush(30)
    report = flu_command("forget", "customer:8", "--related", "--dry-run", "--list-keys")
    assert "\n  customer:8\n  order:3\n  order_line:5\n" in report
    assert "order:3" not in flu_command("forget", "customer:8", "--related", "--dry-run")


def test_foreign_key_that_cannot_be_followed_is_named(database, configure, flu_command):
    configure(MODELS={"app.Book": {"mask": ["editor"]}})
    assert "by app.Book.editor" in flu_command("forget", "author:1", "--related")


def test_emitter_spares_another_tenants_key(database, flu_command):
    rows.recorded(key="user:1", emitter="north")
    kept = rows.recorded(key="user:1"), failed.abandoned(key="user:1")
    flu_command("forget", "user:1", "--emitter", "north")
    assert (RecordedEvent.objects.get(), AbandonedEvent.objects.get()) == kept
    assert "Erased 2 events" in flu_command("forget", "user:1", "--emitter", "shop")


def test_event_in_a_workers_hands_is_kept_and_the_command_fails(database, flu_command, monkeypatch):
    monkeypatch.setattr(deferred, "_PATIENCE_SECONDS", 0)
    (worker := Worker("consumer", ["billing"])).beat()
    failed.deferred(key="user:1")
    DeferredEvent.objects.update(holder=worker.id)
    with pytest.raises(CommandError, match="Kept 1 deferred event"):
        flu_command("forget", "user:1")


def test_empty_key_is_refused(database, flu_command):
    rows.recorded()
    with pytest.raises(CommandError, match="cannot be empty"):
        flu_command("forget", " ")


def test_key_that_ends_in_a_space_is_not_taken_for_its_neighbour(each_database, flu_command):
    for key in ("tag:abc", "tag:abc "):
        rows.recorded(key=key)
    flu_command("forget", "tag:abc ")
    assert keys() == ["tag:abc"]
