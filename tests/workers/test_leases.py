"""The registry, priority and the lease, on each database. Time passes by moving the rows' instants back."""

import os
import threading
import time
from datetime import timedelta
from types import SimpleNamespace

import pytest
from django.db import OperationalError
from django.db.models import F
from django.test.utils import CaptureQueriesContext

from flu_django.models.workers import LeaseRecord, WorkerRecord
from flu_django.workers import lease as lease_module
from flu_django.workers import priority, registry
from flu_django.workers.lease import Leases
from flu_django.workers.priority import Precedence
from flu_django.workers.registry import Worker, list_workers
from tests.support.waiting import run_in_threads


@pytest.fixture
def pass_time(each_database, monkeypatch):
    now = [time.monotonic()]
    for module in (lease_module, priority, registry):
        monkeypatch.setattr(module, "time", SimpleNamespace(monotonic=lambda: now[0]))

    def pass_time(seconds):
        now[0] += seconds
        WorkerRecord.objects.update(heartbeat_at=F("heartbeat_at") - timedelta(seconds=seconds))
        LeaseRecord.objects.update(expires_at=F("expires_at") - timedelta(seconds=seconds))

    return pass_time


def start(priority=0, name="billing", role="consumer"):
    worker = Worker(role, [name], priority)
    lease = Leases(worker, [name])
    worker.beat()
    return worker, lease


def states():
    return [status.state for status in list_workers()]


def refuse(execute, sql, params, many, context):
    raise OperationalError("the database is down")


def test_entry_says_who_the_worker_is_and_carries_its_report(each_database):
    worker = Worker("consumer", ["billing", "mail"], 7)
    worker.beat(lambda: {"lag": {"billing": 3}})
    (status,) = list_workers()
    assert (status.id, status.pid, status.role, status.priority) == (worker.id, os.getpid(), "consumer", 7)
    assert (status.serves, status.report, status.state) == (["billing", "mail"], {"lag": {"billing": 3}}, "active")
    assert 0 <= status.heartbeat_age < 10


def test_heartbeat_is_written_only_when_due(each_database, pass_time):
    worker, _ = start()
    with CaptureQueriesContext(each_database) as queries:
        worker.beat(lambda: pytest.fail("the report was asked for"))
    assert not queries
    pass_time(2)
    worker.beat(lambda: {"new": True})
    assert list_workers()[0].report == {"new": True}


def test_silent_worker_looks_dead_and_is_later_forgotten(pass_time):
    silent, _ = start()
    pass_time(10)
    assert states() == ["dead"]
    pass_time(3600)
    other, _ = start()
    assert [status.id for status in list_workers()] == [other.id]
    silent.beat()
    assert len(list_workers()) == 2


def test_worker_that_has_left_stays_away(pass_time):
    worker, lease = start()
    assert lease.claim()
    worker.leave()
    pass_time(3)
    worker.beat()
    assert not lease.claim()
    assert not list_workers()
    assert start()[1].claim()


def test_one_of_many_racing_workers_gets_the_lease(each_database):
    leases = [start()[1] for _ in range(6)]
    barrier = threading.Barrier(len(leases))
    run_in_threads(*(lambda lease=lease: (barrier.wait(), lease.claim()) for lease in leases))
    assert sum(lease.holds("billing") for lease in leases) == 1


def test_names_that_differ_in_case_or_are_long_have_leases_of_their_own(each_database):
    assert all(start(name=name)[1].claim() for name in ["billing", "Billing", "billing ", "é" * 255])


def test_renewed_lease_is_kept(pass_time):
    (first, held), (second, wanted) = start(), start()
    for _ in range(4):
        assert held.claim()
        assert not wanted.claim()
        first.beat()
        second.beat()
        pass_time(5)
    assert sorted(states()) == ["active", "standby"]


def test_holder_stops_trusting_its_lease_before_another_can_take_it(pass_time):
    held, wanted = start()[1], start()[1]
    assert held.claim()
    pass_time(9)
    assert not held.holds("billing")
    pass_time(1)
    assert wanted.claim()
    assert not held.claim()
    held.release()
    assert not start()[1].claim()


def test_outranked_holder_keeps_the_lease_until_it_releases(pass_time):
    _, low = start(0)
    assert low.claim()
    preferred, high = start(5)
    for _ in range(3):
        pass_time(5)
        preferred.beat()
        assert (low.claim(), low.holds("billing"), high.claim()) == (set(), True, set())
    low.release()
    pass_time(1)
    assert (low.claim(), high.claim()) == (set(), {"billing"})


def test_standby_does_not_wait_for_its_cached_look_up_after_an_orderly_stop(pass_time):
    (preferred, high), (_, low) = start(5), start(0)
    assert (low.claim(), high.claim()) == (set(), {"billing"})
    preferred.leave()
    pass_time(0.31)
    assert low.claim()


def test_standby_polls_at_three_times_the_base_interval(each_database, pass_time):
    assert start()[1].claim()
    _, lease = start()
    lease.claim()
    for seconds, expected in [(0.29, 0), (0.02, 1)]:
        pass_time(seconds)
        with CaptureQueriesContext(each_database) as queries:
            lease.claim()
        assert len(queries) == expected


@pytest.mark.parametrize("other", [{"priority": 1}, {"priority": 9, "name": "mail"}, {"priority": 9, "role": "relay"}])
def test_only_a_higher_worker_of_the_same_role_and_queue_outranks(database, other):
    worker, _ = start(1)
    start(**other)
    assert not Precedence(worker).outranked() & {"billing"}


def test_look_up_is_cached_can_be_reset_and_ignores_the_dead(pass_time):
    precedence = Precedence(start(0)[0])
    assert not precedence.outranked()
    start(5)
    pass_time(4.9)
    assert not precedence.outranked()
    precedence.reset()
    assert precedence.outranked()
    pass_time(5.2)
    assert not precedence.outranked()


def test_worker_works_if_the_look_up_fails(database):
    start(5)
    precedence = Precedence(start(0)[0])
    assert precedence.outranked()
    precedence.reset()
    with database.execute_wrapper(refuse):
        assert not precedence.outranked()


def test_database_outage_is_logged_once_and_lets_the_lease_lapse(each_database, pass_time, caplog):
    worker, lease = start()
    assert lease.claim()
    for still_held in [True, True, False]:
        pass_time(4)
        with each_database.execute_wrapper(refuse):
            worker.beat()
            assert bool(lease.claim()) is still_held
    assert caplog.text.count("heartbeat failed") == caplog.text.count("lease on 'billing' failed") == 1
    pass_time(1)
    assert lease.claim()


def test_many_leases_are_shared_out_and_renewed_in_one_query(each_database, pass_time):
    names = [f"queue {number}" for number in range(30)]
    assert start(name="queue 7")[1].claim()
    leases = Leases(Worker("consumer", names), names)
    assert (leases.claim(), leases.lacking) == ({*names} - {"queue 7"}, ["queue 7"])
    pass_time(2)
    with CaptureQueriesContext(each_database) as queries:
        leases.claim()
    assert [query["sql"].split()[0] for query in queries] == ["UPDATE", "SELECT"]
    leases.release(["queue 8"])
    assert (bool(start(name="queue 8")[1].claim()), bool(start(name="queue 9")[1].claim())) == (True, False)
