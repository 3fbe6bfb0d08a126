"""Writers and relays that are killed, frozen and cut off."""

import random
import signal
import threading
from collections import Counter, defaultdict

import pytest
from django.db import transaction

from flu_django.broker.publisher import WINDOW_EVENTS
from flu_django.models import OutboxEvent
from flu_django.workers.registry import list_workers
from tests.app.models import Book
from tests.support.private_postgresql import pgbouncer, private_postgresql
from tests.support.waiting import run_in_threads, wait_until

# Each commit adds one page to one book, so a book's events must count up to its row.
WRITER = """
    import random
    from django.db import transaction
    from django.db.models import F
    from tests.app.models import Book

    chance, books = random.Random({seed}), list(Book.objects.values_list("pk", flat=True))
    while True:
        book = Book.objects.filter(pk=chance.choice(books))
        if chance.random() < 0.2:
            with transaction.atomic():
                book.update(pages=-1)
                transaction.set_rollback(True)
        else:
            book.update(pages=F("pages") + 1)
"""


def active():
    return [worker.pid for worker in list_workers() if worker.state == "active"]


def assert_every_commit_arrived_in_order(broker):
    wait_until(lambda: not OutboxEvent.objects.exists(), 60)
    pages, sequences = defaultdict(list), defaultdict(list)
    for event in broker.arrived():
        pages[event.entity_id].append(event.after("pages"))
        sequences[event.key].append(event.sequence)
    assert pages == {book.pk: list(range(book.pages + 1)) for book in Book.objects.all()}
    assert all(numbers == sorted(set(numbers)) for numbers in sequences.values())
    assert len({message.body for message in broker.messages}) == sum(map(len, pages.values()))


@pytest.mark.soak
def test_kills_of_writers_and_relays_lose_nothing(each_database, broker, processes, expire_leases):
    Book.objects.bulk_create(Book(pk=pk) for pk in range(1, 6))
    chance, kills = random.Random(1), 3
    relays = {relay.pid: relay for relay in (processes.manage("flu", "relay") for _ in range(kills + 1))}
    for seed in range(kills):
        writers = [processes.script(WRITER.format(seed=2 * seed + number)) for number in range(2)]
        broker.take(chance.randint(50, 150))
        victim = relays.pop(wait_until(lambda: [pid for pid in active() if pid in relays])[0])
        for process in (victim, *writers):
            process.kill()
            process.wait()
        expire_leases()
    assert_every_commit_arrived_in_order(broker)
    assert len(broker.messages) - len(broker.arrived()) <= kills * WINDOW_EVENTS


@pytest.mark.soak
def test_standby_takes_over_from_a_frozen_relay_and_hands_back(postgresql, broker, processes):
    Book.objects.bulk_create(Book(pk=pk) for pk in range(1, 6))
    preferred, standby = processes.manage("flu", "relay", "--priority", "1"), processes.manage("flu", "relay")
    wait_until(lambda: active() == [preferred.pid] and len(list_workers()) == 2)
    writer = processes.script(WRITER.format(seed=0).replace("while True:", "while not __import__('time').sleep(0.01):"))
    broker.take(50)
    preferred.send_signal(signal.SIGSTOP)
    wait_until(lambda: active() == [standby.pid])
    broker.take(50)
    preferred.send_signal(signal.SIGCONT)
    wait_until(lambda: active() == [preferred.pid])
    broker.take(50)
    preferred.terminate()
    preferred.finish()
    wait_until(lambda: active() == [standby.pid])
    writer.kill()
    writer.wait()
    assert_every_commit_arrived_in_order(broker)


def test_transaction_that_commits_long_after_later_ones_is_not_missed(postgresql, broker, processes):
    processes.manage("flu", "relay")
    written = threading.Event()

    def commit_late():
        with transaction.atomic():
            Book.objects.create(title="late")
            transaction.get_connection().savepoint()  # The event is stored now, and not with the COMMIT.
            written.set()
            broker.take(20)

    run_in_threads(commit_late, lambda: written.wait() and Book.objects.bulk_create(Book() for _ in range(20)))
    late = broker.one()
    assert (late.after("title"), late.sequence) == ("late", min(event.sequence for event in broker.arrived()))


def test_relay_outlives_a_cut_and_a_hung_link(database, broker, proxy, processes):
    relay = processes.manage("flu", "relay", flu={"TIMEOUT": 0.5, "MAX_ATTEMPTS": 1})
    for outages, fault in enumerate([proxy.refuse, proxy.hang], 1):
        fault()
        Book.objects.bulk_create(Book() for _ in range(50))
        wait_until(lambda outages=outages: relay.output.count("Events wait in the outbox") == outages)
        proxy.heal()
        broker.take(50)
    assert_every_commit_arrived_in_order(broker)


@pytest.mark.soak
def test_hung_broker_cannot_stretch_the_shutdown(database, broker, proxy, processes):
    # The shortest deadline that keeps the usual time for giving up leases.
    relay = processes.manage("flu", "relay", flu={"TIMEOUT": 600, "SHUTDOWN_TIMEOUT": 4})
    Book.objects.create()
    wait_until(lambda: not OutboxEvent.objects.exists())
    proxy.hang()
    Book.objects.bulk_create([Book(), Book()])
    wait_until(lambda: proxy.holding)
    relay.terminate()
    assert "Stranded in 'default': 2." in relay.finish(1)
    assert (OutboxEvent.objects.count(), list_workers()) == (2, [])


@pytest.mark.soak
def test_relay_outlives_a_crash_of_its_database(database, broker, processes):
    def publish(name):
        processes.script(f"flu.publish({name!r}, {{}})", DATABASES=databases).finish()

    with private_postgresql() as server:
        databases = {"default": server.settings}
        processes.manage("migrate", "flu_django", DATABASES=databases).finish()
        relay = processes.manage("flu", "relay", DATABASES=databases)
        publish("before")
        assert broker.names(1) == ["before"]
        server.crash()
        relay.wait_for_output("will be tried again")
        server.start()
        publish("after")
        assert broker.names(1) == ["after"]


@pytest.mark.soak
def test_writers_and_relays_work_behind_pgbouncer(postgresql, broker, processes):
    Book.objects.bulk_create(Book(pk=pk) for pk in range(1, 6))
    with pgbouncer(postgresql.settings_dict) as pooled:
        relays = [processes.manage("flu", "relay", DATABASES={"default": pooled}) for _ in range(2)]
        writer = processes.script(WRITER.format(seed=0), DATABASES={"default": pooled})
        broker.take(100)
        wait_until(lambda: Counter(worker.state for worker in list_workers()) == {"active": 1, "standby": 1})
        (first,) = (relay for relay in relays if relay.pid in active())
        first.terminate()
        first.finish()
        broker.take(100)
        writer.kill()
        writer.wait()
        assert_every_commit_arrived_in_order(broker)
    assert len(broker.messages) == len(broker.arrived())
