"""The one drain, with loops that misbehave."""

import signal
import threading

import pytest

from flu_django.workers import drain
from flu_django.workers.registry import Worker
from tests.support.waiting import wait_until

pytestmark = pytest.mark.usefixtures("database")


class Loop:
    def __init__(self, name, calls, *, fails_in=None, hangs_in=None):
        self.worker = Worker("consumer", [name])
        self._name, self._calls, self._fails_in, self._hangs_in = name, calls, fails_in, hangs_in
        self._stopping = threading.Event()
        self.freed = threading.Event()

    def _step(self, step):
        self._calls.append((step, self._name))
        if step == self._fails_in:
            raise RuntimeError(f"{self._name} failed in {step}")
        if step == self._hangs_in:
            self.freed.wait()

    def run(self):
        self._step("run")
        self._stopping.wait()

    def stop(self):
        self._stopping.set()
        self._step("stop")

    def stranded(self):
        self._step("stranded")
        return {self._name: int(self._hangs_in == "run")}

    def release(self):
        self._step("release")


def test_failure_stops_every_loop_and_the_failed_one_is_released_but_not_asked():
    calls = []
    report = drain.serve([Loop("a", calls), Loop("b", calls, fails_in="run"), Loop("c", calls, fails_in="stop")], 30)
    assert (str(report.failure), report.stranded) == ("b failed in run", {})
    assert [step for step, _ in calls if step != "run"] == ["stop"] * 3 + ["stranded"] + ["release"] * 3
    assert ("stranded", "a") in calls


@pytest.mark.parametrize("step", ["run", "stop", "stranded", "release"])
def test_loop_that_hangs_keeps_no_other_from_being_released(step):
    calls = []
    loops = [Loop("hung", calls, hangs_in=step), Loop("sound", calls), Loop("failing", calls, fails_in="run")]
    report = drain.serve(loops, 1)
    wait_until(lambda: {name for called, name in calls if called == "release"} == {"hung", "sound", "failing"})
    assert report.stranded == ({"hung": 1} if step == "run" else {})
    loops[0].freed.set()


def test_second_signal_exits_at_once(processes):
    process = processes.script("""
        from flu_django.workers import drain
        from tests.workers.test_drain import Loop

        class Announcing(list):
            append = print

        drain.serve([Loop("hung", Announcing(), hangs_in="run")], 600)
    """)
    process.wait_for_output("run")
    process.terminate()
    process.wait_for_output("stop")
    process.send_signal(signal.SIGINT)
    process.finish(128 + signal.SIGINT)
