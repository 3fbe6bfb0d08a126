"""A parked row stands for one handler."""

import pytest

from flu_django.models import ParkedEvent
from tests.support.waiting import wait_until


@pytest.mark.parametrize("atomic", [True, False])
@pytest.mark.parametrize("discarded", [True, False])
def test_retry_runs_that_rows_handler_alone(consumers, flu_command, atomic, discarded):
    consumers.queue(handlers=["record", "refund"], subscribe={"atomic": atomic}, max_attempts=1)
    consumers.send(fail_until="fixed")
    consumers.start()
    wait_until(lambda: ParkedEvent.objects.count() == 2)
    consumers.open("fixed")
    if discarded:
        flu_command("parked", "purge", "--handler", "tests.consumers.handlers.refund")
    flu_command("parked", "retry", "--handler", "tests.consumers.handlers.record")
    consumers.send()
    wait_until(lambda: 1 in consumers.attempts("refund"))
    assert (consumers.attempts(), consumers.attempts("refund")) == ([0, 0, 1], [0, 1])
    assert [row.handler[-6:] for row in ParkedEvent.objects.all()] == ([] if discarded else ["refund"])
