"""An inbox drops an event whose id it has seen, so no two processes may make the same id."""

import json
import subprocess
import sys

from tests.support.processes import ROOT

CHILDREN, IDS_EACH = 4, 200

# In a process of its own, since the test runner has threads, and a fork beside them is unsafe.
FORKING = f"""
import json, os
from flu_django.events.ids import new_id

new_id()  # As a server that preloads the application may do. Its children inherit the generator's state.
for _ in range({CHILDREN}):
    if os.fork() == 0:
        print(json.dumps([new_id() for _ in range({IDS_EACH})]), flush=True)
        os._exit(0)
    os.wait()
print(json.dumps([new_id() for _ in range({IDS_EACH})]))
"""


def test_forked_children_make_distinct_ids():
    output = subprocess.check_output([sys.executable, "-c", FORKING], cwd=ROOT, text=True)
    batches = [json.loads(line) for line in output.splitlines()]
    assert [len(batch) for batch in batches] == [IDS_EACH] * (CHILDREN + 1)
    # Whole ids collide only within one millisecond. Equal random ends show the shared state whatever the timing.
    ends = [{event_id[-8:] for event_id in batch} for batch in batches]
    repeats = sum(map(len, ends)) - len(set().union(*ends))
    assert repeats < 3  # Two of a thousand 32-bit ends match by chance in one run of 10,000.
