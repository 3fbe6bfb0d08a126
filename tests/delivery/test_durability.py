"""With default settings and no relay, no kill or outage loses an event or changes the order of a row's events."""

import signal

import pytest
from django.core.management import CommandError
from django.db import connections
from django.test import Client

import flu_django as flu
from flu_django.delivery import lease
from flu_django.delivery.background import BackgroundSender
from flu_django.delivery.sender import Sender
from flu_django.models import AbandonedEvent, OutboxEvent, RecordedEvent
from tests.app.models import Book
from tests.app.tasks import work
from tests.outbox.test_survival import WRITER, active, assert_every_commit_arrived_in_order
from tests.support.private_postgresql import pgbouncer
from tests.support.waiting import wait_until

DIES_WITH_900 = """
    import os
    from tests.app.models import Book

    with flu.scope():
        Book.objects.bulk_create(Book(pk=pk) for pk in range(1, 901))
        os.kill(os.getpid(), {signal})
"""
NEXT_PROCESSES = {
    "commits": lambda processes: processes.script("flu.publish('next', {})"),
    "serves a request": lambda processes: Client().get("/echo/"),
    "runs a task": lambda processes: work.apply(),
    "consumes": lambda processes: processes.script(
        "flu.subscribe(django.conf.settings.FLU['EXCHANGE'] + '.own', name='none')(print)\n"
        "django.core.management.call_command('flu', 'consume')"
    ),
}


@pytest.mark.parametrize(
    ("number", "next_process"),
    [
        (signal.SIGKILL, "commits"),
        pytest.param(signal.SIGTERM, "serves a request", marks=pytest.mark.soak),
        pytest.param(signal.SIGKILL, "runs a task", marks=pytest.mark.soak),
        pytest.param(signal.SIGKILL, "consumes", marks=pytest.mark.soak),
    ],
)
def test_next_process_sends_and_records_what_a_killed_one_committed(
    database, rabbit, configure, processes, number, next_process
):
    configure(HISTORY_DAYS=1)
    rabbit.name("own")
    processes.script(DIES_WITH_900.format(signal=int(number))).finish(-number)
    assert (OutboxEvent.objects.count(), lease.is_any_held("default")) == (900, True)
    NEXT_PROCESSES[next_process](processes)
    assert [event.entity_id for event in rabbit.take(900)[:900]] == list(range(1, 901))
    wait_until(lambda: not OutboxEvent.objects.exists())
    assert RecordedEvent.objects.filter(name="create book").count() == 900


@pytest.mark.soak
def test_request_sends_them_without_the_middleware(database, rabbit, processes, settings, expire_leases):
    settings.MIDDLEWARE = []
    processes.script(DIES_WITH_900.format(signal=9)).finish(-9)
    expire_leases()
    Client().get("/echo/")
    assert len(rabbit.take(900)) == 900


def write_five_books(rabbit, configure):
    Book.objects.bulk_create(Book(pk=pk) for pk in range(1, 6))
    rabbit.take(5)
    configure()  # This process stops sending.


def end(*writers):
    for writer in writers:
        writer.wait_for_output("Writing.")
        writer.terminate()
    for writer in writers:
        writer.finish()


def writing(seed, pause=0):
    """SIGTERM ends it between two writes, since the driver does not survive an exception at every point."""
    start = """
    import signal, time
    signals = []
    signal.signal(signal.SIGTERM, lambda number, frame: signals.append(number))
    print("Writing.", flush=True)"""
    return start + WRITER.format(seed=seed).replace("while True:", f"while not (time.sleep({pause}) or signals):")


@pytest.mark.soak
def test_processes_that_write_the_same_rows_keep_each_rows_order(each_database, rabbit, configure, processes):
    write_five_books(rabbit, configure)
    writers = [processes.script(writing(seed), flu={"TIMEOUT": 10}) for seed in range(3)]
    for writer in writers:  # One of them is the sender at first, and the last one is in the end.
        rabbit.take(200)
        end(writer)
    assert_every_commit_arrived_in_order(rabbit)
    # SQLite's lock has no queue, so these writers can keep a sender from deleting its batch until its lease runs out.
    assert len(rabbit.messages) == len(rabbit.arrived()) or each_database.vendor == "sqlite"


@pytest.mark.parametrize("pooler", ["pgbouncer", "django"])
def test_writers_send_through_a_pool(postgresql, rabbit, configure, processes, pooler):
    write_five_books(rabbit, configure)
    with pgbouncer(postgresql.settings_dict) as pooled:
        if pooler == "django":
            pooled = {**postgresql.settings_dict, "OPTIONS": {"pool": {"min_size": 1, "max_size": 1}}}
        options = {"DATABASES": {"default": pooled}, "flu": {"TIMEOUT": 10}}
        writers = [processes.script(writing(seed), **options) for seed in range(2)]
        rabbit.take(200)
        end(*writers)
        assert_every_commit_arrived_in_order(rabbit)


@pytest.mark.soak
def test_script_that_exits_in_an_outage_leaves_its_events_in_order(database, proxy, rabbit, processes):
    proxy.refuse()
    processes.script("for number in range(3000): flu.publish('counted', {'number': number}, key='k')").finish()
    assert (OutboxEvent.objects.count(), AbandonedEvent.objects.count()) == (3000, 0)
    proxy.heal()
    processes.script("flu.publish('counted', {'number': 3000}, key='k')", flu={"TIMEOUT": 10}).finish()
    assert [event.data["number"] for event in rabbit.take()] == list(range(3001))


@pytest.mark.parametrize("keys", [{"BROKER_URL": "memory://"}, {"EXCHANGE": "amq.topic"}], ids=["memory", "exchange"])
@pytest.mark.parametrize("capture", ["orm", "triggers"])
def test_process_for_another_destination_leaves_the_rows_and_a_relay_takes_them(
    postgresql, rabbit, configure, use_triggers, processes, flu_command, keys, capture
):
    if capture == "triggers":
        use_triggers(Book)
    configure(DELIVERY="outbox")
    Book.objects.bulk_create(Book() for _ in range(5))
    shell = {**keys, "DELIVERY": "direct", "TIMEOUT": 10}
    processes.script("flu.publish('from a shell', {})", flu=shell).finish()
    if "BROKER_URL" in keys:
        processes.manage("flu", "relay", "--once", flu=keys).finish()
    assert (OutboxEvent.objects.count(), rabbit.take()) == (5, [])

    elsewhere = rabbit.url.replace("5672", "1")
    configure(DELIVERY="direct", BROKER_URL=elsewhere)
    with pytest.raises(CommandError):
        flu_command("status", "--max-backlog-age", "0")
    assert "another broker or exchange" in flu_command.out.getvalue()
    configure(BROKER_URL=f"{elsewhere};{rabbit.url}")
    flu_command("relay", "--once", "--database", "default")
    assert rabbit.names(5) == ["create book"] * 5


def test_another_user_or_spelling_is_the_same_destination(database, rabbit, configure):
    configure(DELIVERY="outbox", BROKER_URL=rabbit.url.replace("guest:guest", "old:password"))
    flu.publish("first", {})
    configure(DELIVERY="direct", BROKER_URL=rabbit.url.replace("127.0.0.1", "LocalHost").removesuffix("/"))
    flu.publish("second", {})
    assert rabbit.names(2) == ["first", "second"]


@pytest.mark.soak
def test_relay_outranks_the_application_which_takes_over_again(postgresql, rabbit, configure, processes):
    write_five_books(rabbit, configure)
    slowly = writing(0, pause=0.005)
    writer = processes.script(slowly, flu={"TIMEOUT": 10})
    rabbit.take(20)
    relay = processes.manage("flu", "relay")
    wait_until(lambda: active() == [relay.pid] and not lease.is_any_held("default"))
    rabbit.take(50)
    assert not lease.is_any_held("default")
    relay.terminate()
    relay.finish()
    rabbit.take(50)
    end(writer)
    assert_every_commit_arrived_in_order(rabbit)
    assert len(rabbit.messages) == len(rabbit.arrived())


def test_each_database_has_its_events_sent(use_database, rabbit, processes):
    aliases = [use_database(kind).alias for kind in ("sqlite", "mariadb", "default")]
    script = f"[flu.publish(alias, {{}}, using=alias) for alias in {aliases}]"
    databases = {alias: connections[alias].settings_dict for alias in aliases}
    processes.script(script, DATABASES=databases, flu={"TIMEOUT": 10}).finish()
    assert sorted(rabbit.names()) == sorted(aliases)


def test_triggers_need_no_relay(postgresql, watched, configure, use_triggers):
    use_triggers(Book)
    configure(DELIVERY="direct")
    with postgresql.cursor() as cursor:
        book = Book.objects.create()
        cursor.execute("BEGIN")
        cursor.execute("UPDATE app_book SET pages = 7")
        cursor.execute("COMMIT")
    assert [(event.entity_id, event.after("pages")) for event in watched.flushed()] == [(book.pk, 0), (book.pk, 7)]


@pytest.mark.soak
def test_sender_goes_on_after_a_turn_that_outlasts_its_lease(postgresql, rabbit, monkeypatch):
    take_turn, slow_turns = Sender.take_turn, []

    def outlast(sender, may_go_on):
        if slow_turns:
            return take_turn(sender, may_go_on)
        slow_turns.append(wait_until(lambda: not may_go_on()))
        return 0.0

    monkeypatch.setattr(Sender, "take_turn", outlast)
    monkeypatch.setattr(BackgroundSender, "_ask", lambda *arguments, **options: False)  # The thread takes the lease.
    flu.publish("left", {})
    assert rabbit.names(1) == ["left"]
