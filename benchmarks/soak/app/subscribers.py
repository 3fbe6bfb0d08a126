"""One handler, which some consumers run for single events and the others for batches."""

import os
import time
import zlib

import flu_django as flu
from benchmarks.soak.app.models import Entry
from benchmarks.soak.changes import changes_in

# In turn, each of so many groups of keys fails for so many seconds, whatever else happens meanwhile.
_GROUPS, _FAILING_SECONDS = 5, 6
# And of all events, one in so many fails at its first attempt.
_ONE_IN = 100


def note_all(events: list[flu.Event]) -> None:
    changes = [change for event in events for change in changes_in(event.data)]
    Entry.objects.bulk_create(Entry(kind="handled", **change._asdict()) for change in changes)
    for event in events:  # Afterwards, so that there is something to roll back.
        is_unlucky = flu.current_attempt() == 1 and not zlib.crc32(event.id.encode()) % _ONE_IN
        if is_unlucky or event.entity_id % _GROUPS == time.time() // _FAILING_SECONDS % _GROUPS:
            raise flu.Retry


if os.environ["FLU_SOAK_BATCHES"]:
    flu.subscribe("work", name="update counter", id="note", batch=20)(note_all)
else:
    flu.subscribe("work", name="update counter", id="note")(lambda event: note_all([event]))
