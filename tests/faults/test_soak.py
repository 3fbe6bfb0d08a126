"""Short soaks on one broker node, and proof that their checker can fail. `make faults` is the long one."""

import contextlib

import pytest

from benchmarks.soak import faults, sabotage
from benchmarks.soak.run import soak
from benchmarks.soak.stage import Stage

pytestmark = pytest.mark.timeout(900)

TESTED_APART = ("overtaken", "left_behind", "stalled", "unreplayed", "unreplicated")


@pytest.fixture(scope="module")
def stage(tmp_path_factory):
    with contextlib.ExitStack() as stack:
        yield Stage(stack, tmp_path_factory.mktemp("soak"), nodes=1)


def sabotaged(stage, kind, *struck_by, delivery="direct", **options):
    verdict = soak(stage, "postgresql", delivery, 750, struck_by, len(struck_by), sabotage=kind, **options)
    print(verdict)
    assert not verdict.is_sound
    return verdict


@pytest.mark.soak
@pytest.mark.parametrize(
    ("database", "delivery", "capture"),
    [("postgresql", "direct", "orm"), ("postgresql", "outbox", "triggers"), ("mariadb", "direct", "orm")],
)
def test_every_promise_holds_through_each_kind_of_fault(stage, database, delivery, capture):
    verdict = soak(stage, database, delivery, 1500, faults.ALL, len(faults.ALL), capture=capture, longest_pause=0.5)
    print(verdict)
    assert verdict.is_sound
    assert verdict.retries and verdict.counters.delivered_by_replay + verdict.links.delivered_by_replay


@pytest.mark.soak
@pytest.mark.parametrize(("database", "switch"), [("postgresql", "rolling"), ("mariadb", "restart")])
def test_every_promise_holds_on_the_database_broker_and_through_a_switch(stage, database, switch):
    kills = [faults.kill_writer]
    verdict = soak(stage, database, "direct", 1500, kills, 2, longest_pause=0.5, broker="database", switch=switch)
    print(verdict)
    assert verdict.is_sound
    assert verdict.retries and 0 < verdict.through_database < verdict.events
    assert verdict.queued_at_switch and (verdict.unsent_at_switch or switch == "rolling")


@pytest.mark.sabotage
@pytest.mark.parametrize("count", ["lost", "reordered", "twice_handled"])
def test_checker_catches_a_broken_product_on_the_database_broker(stage, count):
    assert getattr(sabotaged(stage, count, broker="database").counters, count) > 0


@pytest.mark.sabotage
def test_checker_catches_new_events_that_pass_the_old_ones_in_a_switch(stage):
    verdict = sabotaged(stage, "left_behind", broker="database", switch="restart")
    assert verdict.counters.reordered + verdict.links.reordered > 0


@pytest.mark.sabotage
@pytest.mark.parametrize("count", [kind for kind in sabotage.KINDS if kind not in TESTED_APART])
def test_checker_catches_a_broken_product_in_counters_and_in_links(stage, count):
    verdict = sabotaged(stage, count)
    for tally in (verdict.counters, verdict.links):
        assert getattr(tally, count) > 0
        assert tally.miscopied or count != "misnumbered"
        assert not tally.is_sound
    assert verdict.misrecorded_memos or count != "unrecorded"


@pytest.mark.sabotage
def test_checker_catches_events_that_pass_a_deferred_one(stage):
    assert sabotaged(stage, "overtaken").counters.reordered > 0


@pytest.mark.sabotage
def test_checker_catches_each_way_in_which_a_replica_can_differ(stage):
    verdict = sabotaged(stage, "unreplicated")
    counters, memos = verdict.copied_counters, verdict.copied_memos
    assert memos.missing and memos.left_over and memos.different and memos.wrong_links
    assert counters.missing and counters.different
    assert verdict.counters.is_sound and verdict.links.is_sound


@pytest.mark.sabotage
@pytest.mark.parametrize("delivery", ["direct", "outbox"])
def test_long_transaction_shows_a_sender_that_waits_for_it(stage, delivery):
    assert sabotaged(stage, "stalled", faults.hold_transaction_open, delivery=delivery).stalled == 1


@pytest.mark.sabotage
def test_lost_exchange_shows_a_replay_that_leaves_the_gap_open(stage):
    verdict = sabotaged(stage, "unreplayed", faults.lose_exchange)
    assert verdict.counters.lost + verdict.links.lost > 0
