"""`flu forget`."""

import json
from datetime import timedelta

import pytest
from django.core.management import CommandError
from django.db.migrations.recorder import MigrationRecorder
from django.test.utils import CaptureQueriesContext
from django.utils import timezone

import flu_django as flu
from flu_django.capture.build.lookup import fields_by_name
from flu_django.delivery.recording.history import store
from flu_django.models import AbandonedEvent, OutboxEvent, ParkedEvent, RecordedEvent
from flu_django.models.deferred import DeferredEvent
from flu_django.operations import deferred
from flu_django.workers.registry import Worker
from testproject.shop.models import Customer, Product
from tests.app.models import Author, Book, Effect, Remark
from tests.history import rows
from tests.operations import rows as failed
from tests.support.waiting import wait_until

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
    assert "Would erase 7 events" in flu_command("forget", "user:ada ", "--dry-run")
    report = " ".join(flu_command("forget", "user:ada ").split())
    assert "Erased 7 events. TABLE EVENTS history 2 outbox 1 abandoned 1 deferred 1 parked 2" in report
    assert all(words in report for words in ("broker's queues", "Other services"))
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


@pytest.mark.parametrize(
    ("options", "why"),
    [({"mask": ["editor"]}, "it is masked"), ({"exclude": ["editor"]}, "events leave it out")],
)
def test_foreign_key_that_events_do_not_tell_is_named_and_fails(database, events, configure, flu_command, options, why):
    configure(MODELS={"app.Book": options})
    Book.objects.create(editor=Author.objects.create(pk=1))
    with pytest.raises(CommandError, match=f"app.Book.editor, since {why}"):
        flu_command("forget", "author:1", "--related")
    assert keys() == [], "the rows that still point there are found all the same"


def test_foreign_key_that_the_model_has_lost_is_named_if_it_may_lead_here(database, flu_command):
    rows.recorded("update book", "book:1", {"entityName": "book", "associations": {"owner_id": 7}})
    flu_command("forget", "author:1", "--related")
    with pytest.raises(CommandError, match=r"app.Book.owner_id"):
        flu_command("forget", "author:7", "--related")


def test_related_follows_renamed_fields_and_models(renamed, flu_command):
    renamed(
        "RenameField('Volume', 'writer', 'author')", "RenameModel('Volume', 'Book')", "RenameModel('Poet', 'Author')"
    )
    rows.recorded("create poet", "poet:1")
    for number in (1, 2):
        rows.recorded(
            "create volume", f"volume:{number}", {"entityName": "volume", "associations": {"writer_id": number}}
        )
    rows.recorded("book sold", "book:1")
    assert "create poet" in flu_command("history", "author:1")
    flu_command("forget", "author:1", "--related")
    assert keys() == ["volume:2"]


def test_former_name_that_another_model_has_now_is_that_models(renamed, flu_command):
    renamed("RenameModel('Label', 'Author')")
    rows.recorded(key="label:1")
    flu_command("forget", "author:1")
    assert keys() == ["label:1"]


def test_name_stands_for_the_field_that_had_it_then(renamed):
    renamed("RenameField('Book', 'editor', 'author')", "migrations.AddField('Book', 'editor', None)")
    MigrationRecorder.Migration.objects.create(app="app", name="0001_past", applied=timezone.now() - timedelta(days=2))
    try:
        ages = [timezone.now() - timedelta(days=days) for days in (3, 1)]
        assert [fields_by_name(Book, at)["editor_id"][0].name for at in ages] == ["author", "editor"]
    finally:
        MigrationRecorder.Migration.objects.filter(name="0001_past").delete()


def test_related_follows_generic_keys(database, events, configure, flu_command):
    configure(MODELS={"app.Remark": {}})
    author, other, book = Author.objects.create(pk=1), Author.objects.create(pk=2), Book.objects.create(pk=1)
    for number, subject in enumerate([author, other, book], 1):
        Remark.objects.create(pk=number, subject=subject)
    Remark.objects.all().delete()
    flu_command("forget", "author:1", "--related")
    assert keys() == ["author:2", "book:1", "remark:2", "remark:3"]
    RecordedEvent.objects.filter(name="create remark").delete()
    with pytest.raises(CommandError, match=r"app.Remark.object_id, since .* expired"):
        flu_command("forget", "author:2", "--related")


def test_related_follows_a_uuid_without_its_hyphens(database, flu_command):
    rows.recorded("create card", "card:1", {"entityName": "card", "associations": {"member_id": "a" * 32}})
    flu_command("forget", "member:aaaaaaaa-aaaa-aaaa-aaaa-aaaaaaaaaaaa", "--related")
    assert keys() == []


def test_row_whose_events_have_expired_still_leads_on(database, events, flu_command):
    with flu.muted():
        order, product = Customer.objects.create(pk=1).orders.create(), Product.objects.create(price=1)
    order.lines.create(product=product, unit_price=1).delete()
    flu_command("forget", "customer:1", "--related")
    assert keys() == []


def test_long_chain_reads_the_history_once(database, flu_command):
    data = ({"entityName": "node", "associations": {"node_id": number}} for number in range(1000))
    store([rows.body("create node", f"node:{number}", each) for number, each in enumerate(data, 1)])
    with CaptureQueriesContext(database) as queries:
        assert "Erased 1,000 events" in flu_command("forget", "node:0", "--related")
    assert len(queries) < 300


def stored_text():
    tables = [OutboxEvent.objects, RecordedEvent.objects, AbandonedEvent.objects, DeferredEvent.with_queued]
    found = [row for table in (*tables, ParkedEvent.with_retried) for row in table.values()]
    return str([row | {"body": bytes(row["body"])} for row in found])


@pytest.mark.parametrize("waits", ["deferred", "parked"])
@pytest.mark.parametrize("ending", ["destroy", "update"])
def test_event_that_must_still_erase_a_copy_stays_without_the_data(consumers, configure, flu_command, waits, ending):
    configure(MODELS={"shop.Customer": {"snapshot": True}})
    with flu.muted():
        Customer.objects.create(pk=1, email="ada@example.com")
    attempts = {"max_attempts": 1} if waits == "parked" else {"retry_delay": 3600}
    consumers.queue(handlers=["copy_customer"], subscribe={"name": None, "entity": "customer"}, **attempts)
    with flu.scope({"user": "ada@example.com"}):
        Customer.objects.update(email="ada@example.org")
        Customer.objects.all().delete() if ending == "destroy" else Customer.objects.update(email="nobody")
    consumers.start()
    wait_until(lambda: ParkedEvent.objects.count() == 2) if waits == "parked" else consumers.deferred(2)
    assert "ada@" in stored_text()
    assert "1 waiting event" in flu_command("forget", "customer:1")
    assert "ada@" not in stored_text()
    consumers.open("fixed")
    flu_command(*(["parked", "retry"] if waits == "parked" else ["deferred", "run"]), "--all")
    consumers.handled(1)
    assert list(Effect.objects.values_list("handler", "key")) == [(ending, "nobody" if ending == "update" else "")]


def test_queued_rows_are_erased_or_stay_without_the_data(each_database, no_broker, make_consumers, flu_command):
    consumers = make_consumers(no_broker)
    for suffix in ("search", "mail"):
        consumers.queue(suffix, handlers=["copy_customer"], subscribe={"name": None, "entity": "customer"})
    consumers.open("fixed")
    Customer.objects.create(pk=1, email="ada@example.com")
    Customer.objects.update(email="nobody")
    Customer.objects.create(pk=2, email="bob@example.com")
    assert flu.flush(30) == 0
    report = " ".join(flu_command("forget", "customer:1").split())
    assert "abandoned 0 queues 2 parked 0" in report and "broker" not in report
    assert "ada@" not in stored_text()
    assert not DeferredEvent.with_queued.filter(due__isnull=False).exists()
    consumers.start()
    consumers.handled(4)
    handled = sorted(Effect.objects.values_list("handler", "key"))
    assert handled == [("create", "bob@example.com")] * 2 + [("update", "nobody")] * 2


@pytest.mark.soak
def test_queued_row_that_a_worker_took_ahead_is_erased_once_the_queue_is_paused(
    no_broker, consumers, flu_command, monkeypatch
):
    queue = consumers.queue()
    consumers.send(key="user:2", wait_for="gate")
    consumers.send(key="user:1", email="ada@example.com")
    consumers.start()
    wait_until(consumers.attempts)
    with monkeypatch.context() as patch, pytest.raises(CommandError, match=r"Kept 1 event .* pause the queue"):
        patch.setattr(deferred, "_PATIENCE_SECONDS", 0)
        flu_command("forget", "user:1")
    flu_command("pause", queue)
    wait_until(lambda: consumers.ready(queue))
    flu_command("forget", "user:1")
    assert "ada@" not in stored_text()
    consumers.open("gate")
    flu_command("resume", queue)
    consumers.send()
    assert consumers.handled(2) == [0, 2]


def parked_update(email, emitter="shop", **fields):
    data = {"entityName": "customer", "entityId": 1, "actionName": "update", "changes": {"email": ["ada@", email]}}
    body = rows.body("update customer", "customer:1", data, emitter=emitter)
    return failed.parked(key="customer:1", body=body, **fields)


@pytest.mark.parametrize("overtaken_by", ["", "a later one"])
@pytest.mark.parametrize("row", ["anonymized", "deleted"])
def test_row_has_the_last_word_where_later_events_have_left_no_trace(each_database, flu_command, row, overtaken_by):
    with flu.muted():
        Customer.objects.create(pk=1 if row == "anonymized" else 2, email="nobody")
    parked_update("ada@example.org", overtaken_by=overtaken_by)
    flu_command("forget", "customer:1")
    kept = [json.loads(bytes(each.body))["data"]["changes"] for each in ParkedEvent.objects.all()]
    assert kept == [{"email": ["[FILTERED]", "nobody"]}] * (row == "anonymized")


def test_another_services_overtaken_update_is_erased_and_named(database, flu_command):
    parked_update("nobody", emitter="bank", overtaken_by="a later one")
    with pytest.raises(CommandError, match="overtaken update of customer:1"):
        flu_command("forget", "customer:1")
    assert keys(ParkedEvent) == []


@pytest.mark.soak
def test_erased_event_whose_retry_is_in_its_queue_is_dropped_in_its_turn(consumers, configure, flu_command):
    configure(TIMEOUT=1)
    with flu.muted():
        Customer.objects.create(pk=1, email="ada@example.com")
    consumers.queue(handlers=["copy_customer"], subscribe={"name": None, "entity": "customer"}, max_attempts=1)
    Customer.objects.update(email="ada@example.org")
    process = consumers.start()
    wait_until(ParkedEvent.objects.exists)
    process.terminate()
    process.finish()
    Customer.objects.all().delete()
    flu.flush(30)
    consumers.open("fixed")
    flu_command("parked", "retry", "--all")
    flu_command("forget", "customer:1")
    assert "ada@" not in stored_text() and "Erased 0 events" in flu_command("forget", "customer:1")
    Customer.objects.create(pk=2, email="last").delete()
    consumers.start()
    wait_until(lambda: Effect.objects.filter(handler="destroy").count() == 2)
    assert not Effect.objects.filter(handler="update").exists()


@pytest.mark.parametrize("capture", ["orm", "triggers"])
def test_event_that_waits_in_the_outbox_does_not_bring_the_data_back(
    watched, use_triggers, configure, flu_command, capture
):
    use_triggers(Customer, capture=capture)
    Customer.objects.create(pk=1, email="ada@example.com")
    Customer.objects.update(email="nobody")
    Customer.objects.create(pk=2, email="bob@example.com")
    configure(HISTORY_DAYS=0)  # So that nothing is recorded before the relay runs.
    flu_command("forget", "customer:1")
    configure(HISTORY_DAYS=30)
    flu_command("relay", "--once", "--database", "default")
    assert (keys(), "ada@" in stored_text()) == (["customer:2"], False)
    anonymized, other = watched.take(2)
    assert (anonymized.changes, anonymized.sequence < other.sequence) == ({"email": ["[FILTERED]", "nobody"]}, True)


def test_event_that_a_sender_has_read_already_does_not_either(database, proxy, configure, processes, flu_command):
    configure(DELIVERY="outbox", TIMEOUT=1, MAX_EVENT_BYTES=1000)
    proxy.hang()
    flu.publish("sound", {})
    flu.publish("too large", {"text": "ada@" * 500}, key="user:1")
    relay = processes.manage("flu", "relay")
    wait_until(lambda: proxy.accepted)
    flu_command("forget", "user:1")
    relay.wait_for_output("Abandoned event")
    assert "ada@" not in stored_text()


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
    with pytest.raises(CommandError, match="Kept 1 event"):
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
