"""What the package announces. Metrics and traces listen; delivery and consumers know nothing of them."""

from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack, nullcontext

from django.db.backends.signals import connection_created
from django.db.models.signals import ModelSignal, post_init, post_save, pre_init, pre_save
from django.dispatch import Signal

from flu_django.forks import ForkLock

# For the application.
rows_changed = ModelSignal(use_caching=True)  # using, changes
event_abandoned = Signal()  # event, error
event_parked = Signal()  # event, error
replica_changed = ModelSignal(use_caching=True)  # pks, using

# The rest is private. This one comes before a delete's first statement, with the changes that it is about to make.
rows_deleting = ModelSignal(use_caching=True)  # using, changes

# These are sent through `notify` or `around`.
batch_published = Signal()  # messages, outcomes, seconds
message_abandoned = Signal()  # reason
message_parked = Signal()  # queue, reason
handler_running = Signal()  # queue, handler, events, bodies
migration_running = Signal()  # executor, migration

# Django takes a signal's lock to send it, and background threads send these.
_DJANGOS = (connection_created, pre_init, post_init, pre_save, post_save)
for _signal in (event_abandoned, batch_published, message_abandoned, *_DJANGOS):
    _signal.lock = ForkLock()  # type: ignore[assignment]

_UNOBSERVED = nullcontext()


def connect_first(signal: Signal, receiver: Callable[..., object]) -> None:
    """Ahead of the receivers that it has already."""
    signal.connect(receiver)
    with signal.lock:
        signal.receivers.insert(0, signal.receivers.pop())


def notify(signal: Signal, **details: object) -> None:
    """Say what happened. A listener that fails is logged, and harms nobody."""
    signal.send_robust(None, **details)


def around(signal: Signal, **details: object) -> AbstractContextManager[object]:
    """Say what is about to happen. Each listener answers with a context manager, which the block runs in."""
    if not signal.receivers:
        return _UNOBSERVED
    with ExitStack() as stack:
        for _, answer in signal.send_robust(None, **details):
            if isinstance(answer, AbstractContextManager):
                stack.enter_context(answer)
        return stack.pop_all()
