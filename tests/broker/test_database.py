"""Which rows the database broker adds to the queue table, and for whom."""

import pytest
from django.core.management import call_command

import flu_django as flu
from flu_django.consumers.handlers import subscriptions
from flu_django.db import packets
from flu_django.events.wire import decode
from flu_django.models import AbandonedEvent, OutboxEvent, ParkedEvent
from flu_django.models.consumers import QueueBinding
from flu_django.models.deferred import DeferredEvent
from tests.app.models import Book, Effect
from tests.support.databases import Router
from tests.support.marks import first_only
from tests.support.waiting import wait_until

pytestmark = pytest.mark.usefixtures("no_broker")


def publish(name, **data):
    event = flu.publish(name, data, using=Router.alias)
    assert flu.flush(30) == 0
    return event


def queued():
    return list(DeferredEvent.with_queued.order_by("pk").values_list("queue", "name"))


def test_event_gets_a_row_in_each_queue_that_wants_it_and_leaves_no_other(each_database):
    flu.subscribe("billing", name="paid", id="bill")(print)
    flu.subscribe("mail", name=["paid", "sent"], id="mail")(print)
    for name in ("unwanted", "paid", "sent"):
        publish(name)
    assert queued() == [("billing", "paid"), ("mail", "paid"), ("mail", "sent")]
    assert not (OutboxEvent.objects.exists() or AbandonedEvent.objects.exists())


@pytest.mark.parametrize("sender", ["the application", "a relay"])
def test_queue_that_was_never_declared_or_served_gets_its_events(database, configure, flu_command, sender):
    configure(DELIVERY="outbox" if sender == "a relay" else "direct")
    flu.subscribe("billing", name="paid", id="bill")(print)
    flu.publish("paid", {})
    flu_command("relay", "--once", "--database", "default") if sender == "a relay" else flu.flush(30)
    assert queued() == [("billing", "paid")]


def test_migrate_makes_the_queues_known_to_a_sender_that_has_other_code(database, configure, processes):
    """As one of the last deploy has, or one of another application in the same database."""
    configure(DELIVERY="outbox")
    flu.subscribe("billing", name="paid", id="bill")(print)
    call_command("migrate", verbosity=0)
    flu.publish("paid", {})
    processes.manage("flu", "relay", "--once").finish()
    assert queued() == [("billing", "paid")]


def test_migrate_that_leaves_no_table_of_bindings_succeeds(processes, tmp_path):
    script = """
        flu.subscribe("billing", id="bill")(print)
        django.core.management.call_command("migrate", "contenttypes", verbosity=0)
    """
    empty = {"ENGINE": "django.db.backends.sqlite3", "NAME": str(tmp_path / "empty.sqlite3")}
    assert processes.script(script, DATABASES={"default": empty}).finish() == ""


def test_mandatory_abandons_an_event_that_no_queue_takes_until_one_does(database, no_broker, configure, flu_command):
    configure(MANDATORY=True, MAX_ATTEMPTS=1)
    no_broker.bind("billing", "*.*.*.paid")
    event, _ = publish("sent"), publish("paid")
    row = AbandonedEvent.objects.get()
    assert (row.event_id, row.reason, "NO_ROUTE" in row.error) == (event.id, "refused", True)
    mail = no_broker.bind("mail", "*.*.*.sent")
    flu_command("abandoned", "retry", "--all")
    assert flu.flush(30) == 0
    assert [message.body for message in no_broker.drain(mail)] == [bytes(row.body)]
    assert not AbandonedEvent.objects.exists()


@pytest.mark.parametrize("old_sender", ["has ended", "sends once more"])
def test_rows_of_a_queue_that_was_pruned_can_be_removed(database, configure, flu_command, old_sender):
    flu.subscribe("billing", name="paid", id="bill")(print)
    publish("paid")
    subscriptions.registry.clear()
    assert "1 event" in flu_command("declare", "--prune")
    if old_sender == "sends once more":
        publish("paid")
        assert "flu deferred park --queue billing" in flu_command("declare", "--prune")
    configure()
    publish("paid")
    flu_command("deferred", "park", "--queue", "billing")
    assert ParkedEvent.objects.count() == (2 if old_sender == "sends once more" else 1)
    assert (queued(), QueueBinding.objects.count()) == ([], 0)


def test_prune_leaves_the_queue_of_another_application(database, no_broker, flu_command):
    queue = no_broker.bind("search")
    publish("paid")
    flu_command("declare", "--prune")
    publish("paid")
    assert no_broker.ready(queue) == 2


@pytest.mark.soak
def test_largest_events_reach_each_queue_whole(each_database, no_broker, make_consumers, configure):
    configure(TIMEOUT=30)
    workers, text = make_consumers(no_broker), "\\é'" * (8 * 1024 * 1024 // 5 - 1000)
    workers.queue()
    other = no_broker.bind("other")
    workers.send(2, text=text)
    workers.start()
    assert workers.handled(2) == [0, 1]
    assert [decode(message.body).data["text"] == text for message in no_broker.drain(other)] == [True, True]


@pytest.mark.soak
def test_event_that_is_too_large_for_the_queues_database_holds_up_no_other(use_database, no_broker, configure):
    source, queues = use_database("postgresql"), use_database("mariadb")
    configure(MAX_EVENT_BYTES=2**30, MAX_ATTEMPTS=1, TIMEOUT=30)
    no_broker.watch()
    flu.publish("large", {"text": "x" * (packets._value_limit(queues) + 2**20)}, using=source.alias)
    flu.publish("small", {}, using=source.alias)
    assert flu.flush(20) == 0
    assert (no_broker.names(), AbandonedEvent.objects.get().name) == (["small"], "large")


class OwnDatabaseRouter:
    """All of the package's tables that are not tied to a write are in a database of their own."""

    def db_for_write(self, model, **hints):
        return "events" if model._meta.app_label == "flu_django" else None

    db_for_read = db_for_write


@pytest.mark.parametrize("routed", first_only(True, False))
def test_events_of_every_database_reach_the_one_queue_table(use_database, make_consumers, no_broker, processes, routed):
    other, default = use_database("sqlite"), use_database("default")
    workers = make_consumers(no_broker)
    Router.alias = (other if routed else default).alias
    workers.queue()
    settings = {
        "DATABASES": {"default": default.settings_dict, "events": other.settings_dict},
        "DATABASE_ROUTERS": [f"{__name__}.OwnDatabaseRouter"] if routed else [],
    }
    script = "flu.publish('work', {'number': 0}); flu.publish('work', {'number': 1}, using='events')"
    assert processes.script(script, flu={"TIMEOUT": 10}, **settings).finish() == ""
    assert len(queued()) == 2
    workers.start(**settings)
    wait_until(lambda: not queued())
    assert sorted(Effect.objects.using(default.alias).values_list("number", flat=True)) == [0, 1]


def test_sender_of_a_second_database_takes_nothing_from_the_pool_of_the_first(use_database, no_broker, processes):
    other, default = use_database("sqlite"), use_database("postgresql")
    no_broker.watch()
    pooled = {**default.settings_dict, "OPTIONS": {"pool": {"min_size": 1, "max_size": 1, "timeout": 3}}}
    script = """
        from tests.app.models import Book
        Book.objects.using("other").create()
        django.db.connection.close()
        assert flu.flush(30) == 0
        Book.objects.count()
    """
    processes.script(script, DATABASES={"default": pooled, "other": other.settings_dict}).finish()
    assert no_broker.names() == ["create book"]


@pytest.mark.soak
@pytest.mark.parametrize("concurrency", [1, 4])
def test_busy_consumer_lets_the_application_write_to_sqlite(
    use_database, no_broker, make_consumers, processes, concurrency
):
    """Its handlers would hold the one write lock for longer than a writer waits, with next to no gap."""
    database = {**use_database("sqlite").settings_dict, "OPTIONS": {}}
    workers = make_consumers(no_broker)
    workers.queue(concurrency=concurrency)
    workers.send(70, key=str, work=0.1)
    consumer = workers.start(DATABASES={"default": database})
    writer = """
        import time
        from django.db import transaction
        from tests.app.models import Book, Effect

        while (handled := Effect.objects.count()) < 70:
            with transaction.atomic():
                Book.objects.create(pages=handled)
                flu.publish("work", {"number": 69 + Book.objects.count()})
            time.sleep(0.3)
    """
    assert processes.script(writer, DATABASES={"default": database}).finish() == ""
    count = 70 + Book.objects.count()
    assert sorted(workers.handled(count)) == list(range(count))
    assert "locked" not in consumer.output
