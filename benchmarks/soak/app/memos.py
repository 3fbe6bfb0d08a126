"""Writes that leave a lasting trace in the replica.

Counters are overwritten all the time, which would mend what a fault did to their copy. A memo changes only in its first
moments, so an event of its that is lost or misapplied still shows at the end of the run.
"""

import uuid
from random import Random

from benchmarks.soak.app.models import Memo

# How many of its newest memos a writer may still change.
_RECENT = 3


def write_memo(process: str, tag: int, chance: Random) -> None:
    recent = list(Memo.objects.filter(writer=process).order_by("-pk")[:_RECENT])
    action, stamp = chance.choice(["create", "create", "update", "link", "destroy"]), uuid.uuid4().hex
    if action == "create" or not recent:
        Memo.objects.create(writer=process, title=stamp, text=stamp).tags.add(tag)
        return
    memo = chance.choice(recent)
    if action == "update":
        Memo.objects.filter(pk=memo.pk).update(**{chance.choice(["title", "text"]): stamp})
    elif action == "link":
        memo.tags.set([tag])
    else:
        memo.delete()
