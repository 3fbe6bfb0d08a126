"""A short soak on one broker node, and proof that its checker can fail. `make faults` is the long one."""

import contextlib

import pytest

from benchmarks.soak import faults, sabotage
from benchmarks.soak.run import soak
from benchmarks.soak.stage import Stage

pytestmark = [pytest.mark.soak, pytest.mark.timeout(600)]


@pytest.fixture(scope="module")
def stage(tmp_path_factory):
    with contextlib.ExitStack() as stack:
        yield Stage(stack, tmp_path_factory.mktemp("soak"), nodes=1)


@pytest.mark.parametrize("delivery", ["outbox", "direct"])
def test_every_promise_holds_through_each_kind_of_fault(stage, delivery):
    verdict = soak(stage, delivery, 1500, faults.ALL, len(faults.ALL))
    assert verdict.is_sound(delivery), verdict


@pytest.mark.parametrize("count", sabotage.KINDS)
def test_checker_catches_a_broken_product(stage, count):
    verdict = soak(stage, "outbox", 1500, [], 0, sabotage=count)
    assert getattr(verdict, count) > 0
    assert not verdict.is_sound("outbox")
