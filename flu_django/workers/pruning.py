"""The one thread of a worker that removes what has expired. Neither its work nor its shutdown waits for it."""

import contextlib
import threading
from collections.abc import Callable, Iterator, Mapping

from django.db import connections

from flu_django.db.outages import RetriedStep
from flu_django.threads import start_thread

# Each step of its iterator removes one batch, which holds no lock for long.
Pruner = Callable[[], Iterator[object]]

PRUNE_SECONDS = 60.0
_REST_SECONDS = 0.02


@contextlib.contextmanager
def in_the_background(pruners: Mapping[str, Pruner]) -> Iterator[None]:
    """`pruners` are by what they prune, as the log is to name it."""
    stopping = threading.Event()
    if pruners:
        start_thread("flu-pruning", _keep_pruning, pruners, stopping)
    try:
        yield
    finally:
        stopping.set()


def _keep_pruning(pruners: Mapping[str, Pruner], stopping: threading.Event) -> None:
    steps = {RetriedStep(f"Pruning {subject}"): prune for subject, prune in pruners.items()}
    while not stopping.is_set():
        unfinished = {step: prune() for step, prune in steps.items()}
        while unfinished and not stopping.wait(_REST_SECONDS):  # In turns, since one may take hours.
            unfinished = {step: batches for step, batches in unfinished.items() if _prune_batch(step, batches)}
        connections.close_all()
        stopping.wait(PRUNE_SECONDS)


def _prune_batch(step: RetriedStep, batches: Iterator[object]) -> bool:
    """Says whether more may be left."""
    with step:
        return any(True for _ in batches)
    return False
