"""A short soak on one broker node, and proof that its checker can fail. `make faults` is the long one."""

import contextlib

import pytest

from benchmarks.soak import faults, sabotage
from benchmarks.soak.run import soak
from benchmarks.soak.stage import Stage

pytestmark = [pytest.mark.soak, pytest.mark.timeout(600)]

TESTED_APART = ("overtaken", "stalled", "unreplicated")


@pytest.fixture(scope="module")
def stage(tmp_path_factory):
    with contextlib.ExitStack() as stack:
        yield Stage(stack, tmp_path_factory.mktemp("soak"), nodes=1)


@pytest.mark.parametrize(
    ("database", "delivery", "capture"),
    [
        ("postgresql", "outbox", "orm"),
        ("postgresql", "outbox", "triggers"),
        ("postgresql", "direct", "orm"),
        ("mariadb", "outbox", "orm"),
    ],
)
def test_every_promise_holds_through_each_kind_of_fault(stage, database, delivery, capture):
    verdict = soak(stage, database, delivery, 1500, faults.ALL, len(faults.ALL), capture=capture)
    print(verdict)
    assert verdict.is_sound(delivery) and verdict.retries, verdict


@pytest.mark.parametrize("count", [kind for kind in sabotage.KINDS if kind not in TESTED_APART])
def test_checker_catches_a_broken_product_in_counters_and_in_links(stage, count):
    verdict = soak(stage, "postgresql", "outbox", 750, [], 0, sabotage=count)
    print(verdict)
    for tally in (verdict.counters, verdict.links):
        assert getattr(tally, count) > 0, verdict
        assert tally.miscopied or count != "misnumbered", verdict
        assert not tally.is_sound("outbox")
    assert not verdict.is_sound("outbox")


def test_checker_catches_events_that_pass_a_deferred_one(stage):
    verdict = soak(stage, "postgresql", "outbox", 750, [], 0, sabotage="overtaken")
    assert verdict.counters.reordered > 0 and not verdict.is_sound("outbox"), verdict


@pytest.mark.parametrize("delivery", ["outbox", "direct"])
def test_checker_catches_each_way_in_which_a_replica_can_differ(stage, delivery):
    verdict = soak(stage, "postgresql", delivery, 750, [], 0, sabotage="unreplicated")
    print(verdict)
    counters, memos = verdict.copied_counters, verdict.copied_memos
    assert memos.missing and memos.left_over and memos.different and memos.wrong_links, verdict
    assert counters.missing and (counters.excused if delivery == "direct" else counters.different), verdict
    assert verdict.counters.is_sound(delivery) and verdict.links.is_sound(delivery), verdict
    assert not verdict.is_sound(delivery)


def test_long_transaction_shows_a_relay_that_waits_for_it(stage):
    verdict = soak(stage, "postgresql", "outbox", 750, [faults.hold_transaction_open], 1, sabotage="stalled")
    assert verdict.stalled == 1
    assert not verdict.is_sound("outbox")
