"""While the history's table hangs or fails, events flow as ever. It has them all afterwards."""

import pytest
from django.core.management import CommandError

import flu_django as flu
from flu_django.models import OutboxEvent
from flu_django.models.workers import ActivityCount
from tests.history import rows
from tests.support.waiting import wait_until

FAULTS = [("postgresql", rows.locked), ("mariadb", rows.locked), ("postgresql", rows.missing), ("sqlite", rows.missing)]


def publish(count, using="default"):
    return [flu.publish("tick", {"number": number}, key="clock:1", using=using).id for number in range(count)]


@pytest.mark.parametrize(("kind", "fault"), FAULTS)
def test_delivery_goes_on_and_the_history_catches_up(use_database, rabbit, configure, kind, fault):
    configure(TIMEOUT=1)
    with fault(database := use_database(kind)):
        sent = publish(20, database.alias)
        assert flu.flush(3600) == 0
        assert [event.id for event in rabbit.take(20)] == sent
    wait_until(lambda: not OutboxEvent.objects.exists())
    assert (rows.ids(), len(rabbit.arrived()), len(rabbit.messages)) == (sent, 20, 20)


@pytest.mark.parametrize(("kind", "fault"), FAULTS)
def test_relay_that_stops_leaves_sent_events_for_the_next_to_record(
    use_database, rabbit, configure, flu_command, kind, fault
):
    configure(DELIVERY="outbox", TIMEOUT=2)
    with fault(database := use_database(kind)):
        sent = publish(20, database.alias)
        flu_command("relay", "--once", "--database", database.alias)
        assert [event.id for event in rabbit.take(20)] == sent
        assert OutboxEvent.objects.filter(state=OutboxEvent.State.SETTLED).count() == 20
        with pytest.raises(CommandError):
            flu_command("status", "--max-backlog-age", "0")
        assert "The history lacks events" in flu_command.out.getvalue()
    configure(TIMEOUT=10)
    flu_command("relay", "--once", "--database", database.alias)
    assert (OutboxEvent.objects.count(), rows.ids(), len(rabbit.arrived()), len(rabbit.messages)) == (0, sent, 20, 20)


def test_running_relay_catches_up_by_itself(postgresql, rabbit, configure, processes):
    configure(DELIVERY="outbox")
    with rows.locked(postgresql):
        processes.manage("flu", "relay")
        sent = []
        for _ in range(3):
            sent += publish(5)
            rabbit.take(5)
    wait_until(lambda: not OutboxEvent.objects.exists())
    assert rows.ids() == sent
    assert [message.event.id for message in rabbit.messages] == sent


@pytest.mark.soak
def test_exit_is_not_held_up_for_good_and_the_next_process_records(postgresql, rabbit, processes):
    with rows.locked(postgresql):
        output = processes.script("flu.publish('job done', {})", flu={"TIMEOUT": 3}).finish()
    assert "ends with events in the outbox" in output and rabbit.names(1) == ["job done"]
    processes.script("flu.publish('job done', {})").finish()
    assert ([event.id for event in rabbit.arrived()], len(rabbit.messages)) == (rows.ids(), 2)


def test_event_that_the_table_can_never_hold_costs_no_other(postgresql, events, caplog):
    with postgresql.cursor() as cursor:
        cursor.execute(f"ALTER TABLE {rows.TABLE} ADD CONSTRAINT small CHECK (1 / (length(name) - 3) IS NOT NULL)")
        try:
            with flu.scope():
                sent = [flu.publish(name, {}).id for name in ("first", "bad", "last")]
            wait_until(lambda: rows.ids() == sent[::2])
        finally:
            cursor.execute(f"ALTER TABLE {rows.TABLE} DROP CONSTRAINT small")
    assert f"Event {sent[1]} is missing from the history" in caplog.text


@pytest.mark.soak
def test_locked_counts_hold_up_neither_the_relay_nor_the_history(postgresql, rabbit, configure, processes):
    configure(DELIVERY="outbox")
    with rows.locked(postgresql, ActivityCount._meta.db_table):
        relay, sent = processes.manage("flu", "relay"), publish(1)
        wait_until(lambda: rows.sessions(postgresql, "wait_event_type = 'Lock'"))
        sent += publish(1)
        wait_until(lambda: rows.ids() == sent)
        relay.terminate()
        relay.finish()


def test_background_threads_take_nothing_from_a_pool(postgresql, rabbit, processes):
    pooled = {**postgresql.settings_dict, "OPTIONS": {"pool": {"min_size": 1, "max_size": 1, "timeout": 5}}}
    with rows.locked(postgresql), rows.locked(postgresql, ActivityCount._meta.db_table):
        script = """
            from tests.history.rows import sessions
            from tests.support.waiting import wait_until
            from django.db import connection
            flu.publish("job done", {})
            connection.close()
            wait_until(lambda: (sessions(connection, "wait_event_type = 'Lock'"), connection.close())[0] == 2)
        """
        processes.script(script, DATABASES={"default": pooled}, flu={"TIMEOUT": 1}).finish()


def test_forked_children_can_write_to_sqlite_and_record_their_events(use_database, processes):
    use_database("sqlite")
    processes.script("""
        import multiprocessing
        from django.db import connections
        from tests.app.models import Book

        for _ in range(10):
            flu.publish("round begun", {})
            connections.close_all()
            child = multiprocessing.get_context("fork").Process(target=Book.objects.create)
            child.start()
            child.join(30)
            assert child.exitcode == 0
    """).finish()
    assert len(rows.ids()) == 20
